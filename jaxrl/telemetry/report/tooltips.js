// A chart's values at one place, for a mouse or a finger. A span is [first step, last step, how many].

const overlapping = (spans, from, to) => (spans ?? []).filter(([first, last]) => first <= to && last >= from);

function describeSpans(chart, spans) {
  const first = spans[0][0], last = spans.at(-1)[1];
  if (first === last) return `at ${chart.x} ${number(first)}`;
  const count = spans.reduce((sum, span) => sum + span[2], 0);
  return `at ${number(count)} of ${describeStretch(chart, first, last)}`;
}

const describeStretch = (chart, first, last) => `${chart.x.replace(/s?$/, "s")} ${number(first)} to ${number(last)}`;

// A line's points at exactly `x`. A thinned line's point stands for a stretch, from `start` on.
const pointsAt = (line, x) =>
  line.points.map((point, i) => ({ point, start: line.starts?.[i] ?? point[0] })).filter(({ point, start }) => start <= x && x <= point[0]);

function readLine(chart, line, x) {
  const value = (y) => number(y, chart.unit);
  const row = (...children) => html("div", {}, key(line), `${line.label} `, ...children);
  const aside = (words) => words && html("span", { class: "quiet" }, ` ${words}`);
  const rows = pointsAt(line, x).map(({ point: [end, y, low, high], start }) => {
    const missing = overlapping(line.missing, start, end);
    return row(
      html("b", {}, value(y)),
      low !== high && ` (${value(low)} to ${value(high)})`,
      aside(start < end && `${line.statistic} of ${describeStretch(chart, start, end)}`),
      start < end && missing.length && html("span", { class: "warning" }, ` no value ${describeSpans(chart, missing)}`),
    );
  });
  if (rows.length || !chart.by_step) return rows;
  if (!overlapping(line.missing, x, x).length) return [row(aside("not logged here"))];
  return [row(html("b", { class: "warning" }, "no value"), aside("not finite, or not measured"))];
}

function readSkips(chart, lines, x) {
  return skippingRuns(chart, lines).map((index) => {
    const found = lines.filter((line) => line.run === index).flatMap((line) => pointsAt(line, x));
    const from = Math.min(x, ...found.map(({ start }) => start)), to = Math.max(x, ...found.map(({ point }) => point[0]));
    const spans = overlapping(RUNS[index].skipped, from, to);
    const name = RUNS.length > 1 && `${RUNS[index].name}: `;
    return spans.length && html("div", { class: "warning" }, name, `update skipped ${describeSpans(chart, spans)}: the gradient was not finite`);
  });
}

// Beside the plot's `box` and never over it: below, but above where a hand would cover it or the window ends.
function placeTooltip(tip, box, byHand) {
  const height = tip.offsetHeight, fitsAbove = box.top >= height, fitsBelow = box.bottom + height <= innerHeight;
  const top = fitsAbove && (byHand || !fitsBelow) ? box.top - height : box.bottom;
  tip.style.top = `${top - tip.offsetParent.getBoundingClientRect().top}px`;
}

let closeTooltip = () => {};

function addTooltip(plot, tip, chart, lines, toX) {
  const spans = [...lines.flatMap((line) => line.missing ?? []), ...skippingRuns(chart, lines).flatMap((index) => RUNS[index].skipped)];
  const places = [...lines.flatMap((line) => line.points), ...spans].map(([x]) => x);
  const cursor = plot.appendChild(svg("path", { class: "cursor" }));

  function close() {
    tip.hidden = true;
    cursor.removeAttribute("d");
  }

  function open(event) {
    const box = plot.getBoundingClientRect(), pointer = ((event.clientX - box.left) / box.width) * WIDTH;
    const x = places.reduce((a, b) => (Math.abs(toX(b) - pointer) < Math.abs(toX(a) - pointer) ? b : a));
    const rows = [...lines.flatMap((line) => readLine(chart, line, x)), ...readSkips(chart, lines, x)];
    closeTooltip();
    closeTooltip = close;
    tip.replaceChildren(html("small", {}, `${chart.x} ${number(x)}`), ...rows.filter(Boolean));
    tip.hidden = false;
    placeTooltip(tip, box, event.pointerType !== "mouse");
    cursor.setAttribute("d", `M${toX(x)} ${TOP}V${BOTTOM}`);
  }

  plot.addEventListener("pointerdown", open);
  plot.addEventListener("pointermove", open);
  plot.addEventListener("pointercancel", close); // the finger is scrolling the page
  // A finger leaves as soon as it lifts, and only then can the values be read.
  plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && close());
}

addEventListener("pointerdown", () => closeTooltip(), { capture: true });

// Draws each chart from the JSON in its figure. A point is [x, y] or [x, y, low, high].

const WIDTH = 410, HEIGHT = 220, LEFT = 50, RIGHT = WIDTH - 14, TOP = 8, BOTTOM = HEIGHT - 34;
const DASHES = ["none", "5 3", "1.5 3"];
const SHAPES = [
  "m-2.6 0a2.6 2.6 0 1 0 5.2 0a2.6 2.6 0 1 0 -5.2 0",
  "m0 -5l5 5l-5 5l-5 -5z",
  "m-3.6 -3.6h7.2v7.2h-7.2z",
  "m0 -5l4.6 8h-9.2z",
  "m0 5l4.6 -8h-9.2z",
];

function tickLabel(value, unit, largest) {
  if (largest < 1e4) return number(value, unit, 6);
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 6 });
}

// Round values that cover [low, high], at least `least` apart.
function ticks(low, high, least = 0) {
  if (low === high) [low, high] = low === 0 ? [0, 1] : [Math.min(0, 2 * low), Math.max(0, 2 * low)];
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999));
  const first = Math.floor(low / gap + 1e-9), last = Math.ceil(high / gap - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * gap + 0);
}

function mark(line, x, y) {
  const shape = line.shape ? SHAPES[1 + ((line.shape - 1) % (SHAPES.length - 1))] : SHAPES[0];
  return svg("path", { class: line.shape ? "mark open" : "mark", d: `M${x} ${y}${shape}` });
}

const stroke = (line, d) => svg("path", { class: "line", d, "stroke-dasharray": DASHES[(line.dash ?? 0) % DASHES.length] });
const ink = (line) => `colour${line.colour % 10}${line.faint ? " faint" : ""}`;
const key = (line) =>
  svg("svg", { class: `key ${ink(line)}` }, line.shape ? mark(line, 10, 6) : stroke(line, "M0 6h20"));

const cross = (x, y) => `M${x - 3} ${y - 3}l6 6m0 -6l-6 6`;
const skip = (x, top, bottom) => svg("path", { class: "skipped", d: `M${x} ${bottom}V${top + 5}l-3 -5h6l-3 5` });

// The runs whose skipped updates this plot marks.
const skippingRuns = (chart, lines) =>
  chart.runs.filter((index) => chart.by_step && RUNS[index].skipped.length && lines.some((line) => line.run === index));

function drawLine(line, toX, toY) {
  const { points } = line, at = (point, i) => `${toX(point[0]).toFixed(1)} ${toY(point[i]).toFixed(1)}`;
  const pieces = [0, ...(line.breaks ?? [])].map((start, i, starts) => points.slice(start, starts[i + 1]));
  const group = svg("g", { class: ink(line) });
  if (line.intervals) {
    const d = points.map((point) => `M${at(point, 2)}m-3 0h6m-3 0L${at(point, 3)}m-3 0h6`).join("");
    group.append(svg("path", { class: "interval", d }));
  } else if (points[0].length > 2) {
    const outline = (piece) => [...piece.map((point) => at(point, 2)), ...piece.map((point) => at(point, 3)).reverse()];
    group.append(svg("path", { class: "band", d: pieces.map((piece) => `M${outline(piece).join("L")}z`).join("") }));
  }
  group.append(stroke(line, pieces.map((piece) => "M" + piece.map((point) => at(point, 1)).join("L")).join("")));
  const marked = points.length <= 12 ? points : pieces.filter((piece) => piece.length === 1).flat();
  group.append(...marked.map((point) => mark(line, toX(point[0]), toY(point[1]))));
  if (line.missing) group.append(svg("path", { class: "missing", d: line.missing.map(([x]) => cross(toX(x), BOTTOM)).join("") }));
  return group;
}

function drawPlot(chart, lines, tip) {
  const points = lines.flatMap((line) => line.points);
  const xs = points.map((point) => point[0]), ys = points.flatMap((point) => point.slice(1));
  // Every axis runs to the last step, so that a metric that turned null is seen to stop.
  const peers = RUNS.filter((run) => chart.by_step && run.kind === RUNS[lines[0].run].kind && isShown(run.name));
  const xMost = Math.max(1, ...peers.map((run) => run.end ?? 0), ...xs), xTicks = ticks(0, xMost, 1).filter((x) => x <= xMost);
  const yTicks = ticks(Math.min(...ys), Math.max(...ys)), yLeast = yTicks[0], yMost = yTicks.at(-1);
  const toX = (x) => LEFT + 6 + ((RIGHT - LEFT - 12) * x) / xMost;
  const toY = (y) => BOTTOM - ((BOTTOM - TOP) * (y - yLeast)) / (yMost - yLeast);
  const drawSkips = (index) =>
    svg("g", { class: chart.runs.length > 1 ? ink({ colour: index }) : "warning" }, ...RUNS[index].skipped.map(([x]) => skip(toX(x), TOP - 7, BOTTOM)));
  const plot = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": chart.title },
    ...yTicks.flatMap((y) => [
      svg("path", { class: "rule", d: `M${LEFT} ${toY(y)}H${RIGHT}` }),
      svg("text", { x: LEFT - 6, y: toY(y) + 4, "text-anchor": "end" }, tickLabel(y, chart.unit, Math.max(yMost, -yLeast))),
    ]),
    ...xTicks.map((x) => svg("text", { x: toX(x), y: BOTTOM + 16, "text-anchor": "middle" }, tickLabel(x, "", xMost))),
    svg("text", { x: (LEFT + RIGHT) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, chart.x),
    ...skippingRuns(chart, lines).map(drawSkips),
    ...lines.map((line) => drawLine(line, toX, toY)).reverse(), // the first on top
  );
  addTooltip(plot, tip, chart, lines, toX);
  return plot;
}

// Says what the marks of those lines mean.
function explainMarks(chart, lines) {
  const entry = (shape, words) => html("span", {}, svg("svg", { class: "key" }, shape), words);
  return [
    skippingRuns(chart, lines).length && entry(skip(10, 0, 12), "update skipped"),
    lines.some((line) => line.missing) && entry(svg("path", { class: "missing", d: cross(10, 6) }), "no value"),
  ].filter(Boolean);
}

function drawChart(source) {
  const chart = JSON.parse(source.textContent), off = new Set();
  const tip = html("div", { class: "tip", hidden: "" }), frame = html("div", {}), legend = html("div", { class: "legend" });
  const named = chart.lines.some((line) => line.label !== chart.title);
  const available = () => chart.lines.filter((line) => isShown(RUNS[line.run].name));
  const drawn = () => available().filter((line) => !off.has(line));
  const buttons = new Map(chart.lines.map((line) => [line, html("button", {}, key(line), line.label)]));

  function draw() {
    if (!drawn().length) off.clear(); // the last line went with its run
    const lines = drawn();
    frame.replaceChildren(lines.length ? drawPlot(chart, lines, tip) : "");
    for (const [line, button] of buttons) {
      button.hidden = !available().includes(line);
      button.setAttribute("aria-pressed", !off.has(line));
    }
    all(":scope > span", legend).forEach((entry) => entry.remove());
    legend.append(...explainMarks(chart, lines));
  }

  for (const [line, button] of buttons) {
    button.addEventListener("click", () => {
      if (!off.delete(line) && drawn().length > 1) off.add(line);
      draw();
    });
  }
  if (named) legend.append(...buttons.values());
  source.after(frame, legend, tip);
  watch(["hidden"], draw);
}

all("script.chart").forEach(drawChart);

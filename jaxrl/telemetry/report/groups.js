// The browser of groups. A text is [whole] or [start, characters left out, end].

const text = ([start, missing, end]) =>
  html("pre", {}, start, missing && html("mark", {}, `${number(missing)} characters left out`), end);

// A message of an episode, or one of its tool calls.
function drawPassage(passage) {
  if (passage.missing) return html("p", {}, `${number(passage.missing)} messages and calls left out`);
  const reward = passage.reward !== undefined && html("b", {}, `reward ${number(passage.reward)}`);
  const title = html("small", {}, html("span", {}, passage.title), reward);
  return html("div", { class: `passage ${passage.kind}` }, title, text(passage.text));
}

function drawBody({ response, passages }) {
  if (!passages) return [response && text(response)];
  return [
    html("div", { class: "turns" }, ...passages.map(drawPassage)),
    response && html("details", {}, html("summary", {}, "As one text, which the reward saw"), text(response)),
  ];
}

function drawResponse(response) {
  const { reward, length, versions, sequences } = response;
  const verdict = reward === undefined ? "failed" : response.correct ? "correct" : "wrong";
  const facts = [
    `sample ${response.sample}`,
    length !== undefined && `${number(length)} tokens`,
    versions && `weights of step ${[...new Set(versions)].join(" to ")}`,
    ...Object.entries(response.parts).map(([name, value]) => `${name} ${number(value)}`),
    response.turn_rewards && `rewards by turn: ${response.turn_rewards.map((each) => number(each)).join("; ")}`,
  ];
  const header = html(
    "header",
    {},
    html("b", {}, reward === undefined ? "no reward" : `reward ${number(reward)} · ${verdict}`),
    response.finish_reason === "length" && html("span", { class: "cut" }, "cut off"),
    ...facts.map((fact) => fact && html("span", {}, fact)),
  );
  const summary = html("summary", {}, `All ${sequences.length} sequences`, !response.passages && " (above is what the reward saw)");
  return html(
    "article",
    { class: verdict },
    header,
    response.error && text(response.error),
    ...drawBody(response),
    sequences.length && html("details", {}, summary, ...sequences.flatMap((each, i) => [html("h3", {}, `Sequence ${i + 1}`), text(each)])),
  );
}

function drawGroup(group) {
  const best = (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE);
  const count = group.responses.length < group.size ? `The first ${group.responses.length} of ${group.size}` : group.size;
  return [
    html("h3", {}, `Prompt, from row ${group.row}`),
    text(group.prompt),
    ...(group.answer[0] ? [html("h3", {}, "Answer"), text(group.answer)] : []),
    html("h3", {}, `${count} responses, highest reward first`),
    html("div", { class: "responses" }, ...[...group.responses].sort(best).map(drawResponse)),
  ];
}

function groupTitle(group) {
  const reward = group.reward !== null && `mean reward ${number(group.reward, "", 3)}`;
  const task = group.task !== group.label && group.task; // a task's held-out set has its name
  return [group.label, task, `row ${group.row}`, `${group.correct} of ${group.size} correct`, reward].filter(Boolean).join(" · ");
}

function browse(runs) {
  const chosen = {};
  // Fills a menu and returns its item: the one chosen last if it is still there, so that other menus can change under it.
  function choose(id, items, title, identity = title, fallback = 0) {
    const menu = document.getElementById(id), found = items.findIndex((item) => identity(item) === chosen[id]);
    menu.replaceChildren(...items.map((item) => html("option", {}, title(item))));
    menu.selectedIndex = found < 0 ? fallback : found;
    menu.onchange = () => {
      chosen[id] = identity(items[menu.selectedIndex]);
      show();
    };
    return items[menu.selectedIndex];
  }

  function show() {
    const run = choose("run", runs, (each) => each.name);
    const source = choose("source", run.sources, (each) => each.title);
    const tasks = [...new Set(source.steps.flatMap((each) => each.tasks.map(([name]) => name)))].sort();
    const task = choose("task", ["", ...tasks], (each) => each || "All", (each) => each);
    document.getElementById("task").parentNode.hidden = !tasks.length;
    const step = choose("step", source.steps, (each) => number(each.step), undefined, source.steps.length - 1);
    const groups = step.groups.filter((each) => !task || each.task === task);
    const total = task ? (new Map(step.tasks).get(task) ?? 0) : step.total;
    const group = choose("group", groups, groupTitle, (each) => `${each.label} ${each.task} ${each.draw}`);
    document.getElementById("coverage").textContent =
      `The page holds ${source.steps.length} of ${number(source.total)} steps, ` +
      `and ${groups.length} of this step's ${number(total)} groups${task && ` of ${task}`}.`;
    document.getElementById("shown").replaceChildren(...(group ? drawGroup(group) : []));
  }
  show();
}

const sampled = document.getElementById("sampled");
if (sampled) browse(JSON.parse(sampled.textContent));

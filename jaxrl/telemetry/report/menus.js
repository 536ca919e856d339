// The menus that choose a group. A held-out problem is followed from step to step and from run to run.

const SAMPLED = JSON.parse(byId("sampled")?.textContent ?? "[]");

const isSameRow = (a, b) => a.label === b.label && a.task === b.task && a.row === b.row;
const problemOf = ({ label, task, row, digest }) => ({ label, task, row, digest });
const problemKey = (group) => JSON.stringify(problemOf(group));
const drawKey = ({ label, task, draw }) => JSON.stringify([label, task, draw]);
// The change to the view that chooses a group.
const choosing = (source, group) => (source.held_out ? { problem: problemOf(group) } : { draw: drawKey(group) });

// Every held-out problem of a source, by its key, as a group without responses.
function listedProblems(source) {
  const unfold = ({ label, task, start, end }, problem) => {
    const [first, missing, last] = problem.prompt;
    const prompt = missing ? [start + first, missing, last + end] : [start + first + end];
    return { ...problem, label, task, prompt, reward: null, responses: [] };
  };
  const byRow = (a, b) => a.row - b.row;
  source.listed ??= new Map(
    source.sets.flatMap((set) => set.problems.sort(byRow).map((each) => unfold(set, each))).map((each) => [problemKey(each), each]),
  );
  return source.listed;
}

// A step's groups, and then the problems whose responses the page had no room for.
function groupsOf(source, step) {
  const held = new Set(step.groups.map(problemKey)), index = source.steps.indexOf(step);
  const others = [...listedProblems(source)].filter(([key, { results }]) => results[index] !== null && !held.has(key));
  return [...step.groups, ...others.map(([, each]) => ({ ...each, result: each.results[index] }))];
}

function progressOf(source, group) {
  const results = listedProblems(source).get(problemKey(group))?.results ?? [];
  return results.flatMap((result, i) => (result === null ? [] : [[source.steps[i].step, result]]));
}

// `changesFor` gives the change to the view that choosing an item makes.
function fillMenu(id, items, chosen, title, changesFor) {
  const menu = byId(id);
  menu.replaceChildren(...items.map((item) => html("option", {}, title(item))));
  menu.selectedIndex = items.indexOf(chosen);
  menu.onchange = () => change(changesFor(items[menu.selectedIndex]));
  return chosen;
}

const shownRuns = () => SAMPLED.filter((run) => isShown(run.name));
const chosenRun = () => shownRuns().find((run) => run.name === view.run) ?? shownRuns()[0];

function chooseSource(run) {
  const chosen = run.sources.find((source) => source.title === view.source) ?? run.sources[0];
  return fillMenu("source", run.sources, chosen, (source) => source.title, (source) => {
    // `jaxrl eval` may have run on other problems altogether.
    const has = (group) => isSameRow(group, view.problem);
    const lacks = source.held_out && view.problem && !source.steps.some((step) => groupsOf(source, step).some(has));
    return { source: source.title, problem: lacks ? undefined : view.problem };
  });
}

function chooseTask(source) {
  const tasks = [...new Set(source.steps.flatMap((step) => step.tasks.map(([name]) => name)))].sort();
  byId("task").parentNode.hidden = !tasks.length;
  const changesFor = (task) => ({ task, problem: task && task !== view.problem?.task ? undefined : view.problem });
  return fillMenu("task", ["", ...tasks], tasks.includes(view.task) ? view.task : "", (task) => task || "All", changesFor);
}

function chooseStep(source) {
  const distance = ({ step }) => Math.abs(step - view.step);
  const chosen = view.step === undefined ? source.steps.at(-1) : source.steps.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  return fillMenu("step", source.steps, chosen, ({ step }) => number(step), ({ step }) => ({ step }));
}

// Returns no group, and never another, where the problem that is followed is absent.
function chooseGroup(source, groups) {
  if (source.held_out && groups.length) view.problem ??= problemOf(groups[0]);
  const sameRow = groups.filter((group) => source.held_out && isSameRow(group, view.problem));
  const chosen = source.held_out
    ? (sameRow.find((group) => group.digest === view.problem.digest) ?? sameRow[0])
    : (groups.find((group) => drawKey(group) === view.draw) ?? groups[0]);
  const isAbsent = source.held_out && view.problem && !chosen;
  const title = (group) => {
    if (!group.responses) return `${problemName(group)} · absent`;
    return groupTitle(group) + (group.responses.length ? "" : " · prompt only");
  };
  const items = isAbsent ? [view.problem, ...groups] : groups;
  fillMenu("group", items, chosen ?? items[0], title, (group) => choosing(source, group));
  return chosen;
}

// Says where what is shown is not what was chosen.
function notices(source, step, group) {
  const problem = source.held_out && view.problem;
  return [
    view.step !== undefined && view.step !== step.step && `The page has nothing of step ${number(view.step)} here. Step ${number(step.step)} is the nearest.`,
    problem && !group && `The problem that you were following, ${problemName(problem)}, is not in the page at this step.`,
    problem && group && group.digest !== problem.digest && `Row ${group.row} has another prompt here than the one that you were following.`,
  ].filter(Boolean);
}

function showGroup() {
  byId("browser").hidden = byId("to-groups").hidden = !chosenRun();
  if (!chosenRun()) return;
  const run = fillMenu("run", shownRuns(), chosenRun(), ({ name }) => name, ({ name }) => ({ run: name }));
  const source = chooseSource(run), task = chooseTask(source), step = chooseStep(source);
  const groups = groupsOf(source, step).filter((group) => !task || group.task === task);
  const group = chooseGroup(source, groups);
  const held = groups.filter((each) => each.responses.length).length;
  const total = task ? (new Map(step.tasks).get(task) ?? 0) : step.total;
  byId("unit").textContent = run.kind === "supervised" ? "Example" : "Group";
  byId("coverage").textContent =
    `The page holds ${source.steps.length} of ${counted(source.total, "step")}, ` +
    `and ${number(held)} of this step's ${counted(total, run.kind === "supervised" ? "saved example" : "group")}${task && ` of ${task}`}.`;
  byId("notice").textContent = notices(source, step, group).join(" ");
  byId("shown").replaceChildren(...(group ? drawGroup(group, progressOf(source, group), step.file) : []));
}

if (SAMPLED.length) watch(["hidden", "run", "source", "task", "step", "problem", "draw"], showGroup);

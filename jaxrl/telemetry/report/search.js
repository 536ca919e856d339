// Finds a problem by its text, among all the sources and steps of the chosen run.

const MOST_MATCHES = 50;
const AROUND_A_MATCH = 70; // characters

const evenSpaces = (words) => words.replace(/\s+/g, " ");

// A held-out problem once, with the steps that have it; each of training's groups by itself, the latest first.
function searchable(run) {
  const entry = (source, group) => {
    const [start, , end] = group.prompt;
    return { source, group, steps: [], words: evenSpaces(end === undefined ? start : `${start} … ${end}`) };
  };
  const heldOut = (source) => {
    const entries = new Map();
    for (const [key, problem] of listedProblems(source)) {
      entries.set(key, { ...entry(source, problem), steps: progressOf(source, problem).map(([step]) => step) });
    }
    // A group's own prompt may be less shortened than the list's.
    for (const { step, groups } of source.steps) {
      for (const group of groups) {
        const key = problemKey(group), own = entry(source, group), known = entries.get(key) ?? own;
        entries.set(key, { ...(own.words.length > known.words.length ? own : known), steps: [...known.steps, step] });
      }
    }
    return [...entries.values()];
  };
  const training = (source) =>
    [...source.steps].reverse().flatMap(({ step, groups }) => groups.map((group) => ({ ...entry(source, group), steps: [step] })));
  run.searchable ??= [
    ...run.sources.filter((source) => source.held_out).flatMap(heldOut),
    ...run.sources.filter((source) => !source.held_out).flatMap(training),
  ].filter(({ words }) => words);
  return run.searchable;
}

function drawMatch({ source, group, steps, words }, pattern) {
  const { 0: found, index } = pattern.exec(words), end = index + found.length;
  const before = (index > AROUND_A_MATCH ? "…" : "") + words.slice(Math.max(0, index - AROUND_A_MATCH), index);
  const after = words.slice(end, end + AROUND_A_MATCH) + (words.length > end + AROUND_A_MATCH ? "…" : "");
  const place = [source.title, !source.held_out && `step ${number(steps[0])}`, problemName(group)].filter(Boolean).join(" · ");
  const button = html("button", {}, html("small", {}, place), before, html("mark", {}, found), after);
  button.addEventListener("click", () => {
    const step = steps.includes(view.step) ? view.step : Math.max(...steps);
    change({ source: source.title, task: view.task === group.task ? view.task : "", step, ...choosing(source, group) });
    byId("menus").scrollIntoView({ block: "nearest" });
  });
  return button;
}

function showMatches() {
  const run = chosenRun(), query = evenSpaces(view.query).trim();
  if (byId("find").value !== view.query) byId("find").value = view.query;
  byId("found").replaceChildren();
  byId("searched").textContent = "";
  if (!run || !query) return;
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  const entries = searchable(run), matches = entries.filter(({ words }) => pattern.test(words));
  byId("found").append(...matches.slice(0, MOST_MATCHES).map((match) => drawMatch(match, pattern)));
  byId("searched").textContent =
    `${counted(matches.length, "match", "matches")} in the ${counted(entries.length, "prompt")} of ${run.name} that the page holds.` +
    (matches.length > MOST_MATCHES ? ` These are the first ${MOST_MATCHES}.` : "");
}

if (SAMPLED.length) {
  byId("find").addEventListener("input", (event) => change({ query: event.target.value }));
  byId("find").addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && byId("found").firstChild?.click());
  watch(["hidden", "run", "query"], showMatches);
}

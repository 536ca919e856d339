// Draws a group. A text is [whole] or [start, characters left out, end].

const text = ([start, missing, end]) =>
  html("pre", {}, start, missing && html("mark", {}, `${counted(missing, "character")} left out`), end);

// A message of an episode, or one of its tool calls.
function drawPassage(passage) {
  if (passage.missing) return html("p", {}, `${counted(passage.missing, "message or call", "messages and calls")} left out`);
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
    length !== undefined && counted(length, "token"),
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

// A result is [correct responses, all responses], or a supervised example's loss.
const describeResult = (result) => (Array.isArray(result) ? `${result[0]} of ${result[1]} correct` : `loss ${number(result)}`);

// A held-out problem's results at each of the page's steps.
function drawProgress(progress) {
  const entries = progress.map(([step, result]) => html("span", {}, `step ${number(step)}: `, html("b", {}, describeResult(result))));
  return [html("h3", {}, "By step"), html("div", { class: "progress" }, ...entries)];
}

function drawExample({ place, length, trained_tokens: trained, error, passages }) {
  const tokens = length !== undefined && `${number(trained)} of ${counted(length, "token")} in the loss`;
  return [
    html("h3", {}, [place, tokens].filter(Boolean).join(" · ")),
    html("div", { class: "example turns" }, error && text(error), ...passages.map(drawPassage)),
  ];
}

function drawResponses(group, file) {
  const { responses, size } = group;
  if (!responses.length) return [html("p", { class: "warning" }, `The page had no room for more than the prompt. The rest is in ${file}, with row ${group.row}.`)];
  if ("place" in responses[0]) return drawExample(responses[0]);
  const best = (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE);
  const count = responses.length < size ? `The first ${responses.length} of ${size} responses` : counted(size, "response");
  return [
    html("h3", {}, count, size > 1 && ", highest reward first"),
    html("div", { class: "responses" }, ...[...responses].sort(best).map(drawResponse)),
  ];
}

function drawGroup(group, progress, file) {
  return [
    // A supervised run saves no text of an example that it dropped.
    ...(group.prompt[0] || Array.isArray(group.result) ? [html("h3", {}, `Prompt, from row ${group.row}`), text(group.prompt)] : []),
    ...(group.answer[0] ? [html("h3", {}, "Answer"), text(group.answer)] : []),
    ...(progress.length > 1 ? drawProgress(progress) : []),
    ...drawResponses(group, file),
  ];
}

function problemName({ label, task, row }) {
  const ownTask = task !== label && task; // a task's held-out set has its name
  return [label, ownTask, `row ${row}`].filter(Boolean).join(" · ");
}

function groupTitle(group) {
  const reward = group.reward !== null && `mean reward ${number(group.reward, "", 3)}`;
  return [problemName(group), group.result !== null && describeResult(group.result), reward].filter(Boolean).join(" · ");
}

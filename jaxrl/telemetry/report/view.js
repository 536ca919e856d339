// What the reader has chosen. Every control is set from this, and none is read back, so the two cannot disagree.
// The controls have autocomplete="off", or the browser would set them after Back without telling the script.

const RUNS = JSON.parse(byId("runs").textContent);
const view = { hidden: [], query: "", ...history.state };
const watchers = [];

const isShown = (name) => !view.hidden.includes(name);

// Calls `draw` now, and again after a change to any of those keys of the view.
function watch(keys, draw) {
  watchers.push({ keys, draw });
  draw();
}

function change(changes) {
  Object.assign(view, changes);
  for (const { keys, draw } of watchers) if (keys.some((key) => key in changes)) draw();
  remember();
}

// Back and Reload find the view in the history's entry.
function remember() {
  try {
    history.replaceState(view, "");
  } catch {
    // Safari limits these calls, and a sandboxed frame refuses them. The page works without.
  }
}

// A link within the page makes an entry of its own, and only scrolls.
addEventListener("hashchange", remember);
// A browser that kept the whole page may still have cleared its controls.
addEventListener("pageshow", (event) => event.persisted && change(view));

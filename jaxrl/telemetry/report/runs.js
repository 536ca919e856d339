// Hides a run on the whole page, and keeps the tables within the window.

const isAnyShown = (node) => node.dataset.runs.split(" ").some((index) => isShown(RUNS[index].name));

function fitWindow() {
  document.documentElement.style.setProperty("--nav-height", `${document.querySelector("nav").offsetHeight}px`);
  for (const table of all(".listing")) {
    table.classList.add("fits");
    table.classList.toggle("fits", table.parentNode.scrollWidth <= table.parentNode.clientWidth);
  }
}

function rescaleBars(table) {
  const shares = all("div:not([hidden]) > i", table).map((bar) => Number(bar.style.getPropertyValue("--share")));
  table.style.setProperty("--longest", Math.max(0, ...shares) || 1);
}

// A setting in which only hidden runs differ joins those that are the same.
function sortSettings(table) {
  const section = table.closest("section"), twins = all(".shared .twin", section), rows = all("tbody tr", table);
  rows.forEach((row, i) => {
    const cells = all("td[data-value]:not([hidden])", row);
    row.hidden = cells.every((cell) => cell.dataset.value === cells[0].dataset.value);
    twins[i].hidden = !row.hidden;
    twins[i].lastChild.textContent = cells[0]?.textContent;
  });
  table.parentNode.hidden = rows.every((row) => row.hidden);
  section.querySelector(".shared-count").textContent = counted(all(".shared div:not([hidden])", section).length, "setting");
}

for (const box of all("input[data-run]")) {
  const { name } = RUNS[box.dataset.run];
  box.addEventListener("change", () => change({ hidden: box.checked ? view.hidden.filter((each) => each !== name) : [...view.hidden, name] }));
  watch(["hidden"], () => {
    box.checked = isShown(name);
    box.closest("tr").classList.toggle("off", !box.checked);
  });
}

watch(["hidden"], () => {
  for (const node of all("[data-runs]")) node.hidden = !isAnyShown(node);
  all(".bars").forEach(rescaleBars);
  all(".differing").forEach(sortSettings);
  fitWindow();
});
addEventListener("resize", fitWindow);

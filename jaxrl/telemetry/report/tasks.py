"""A mixture's tasks, side by side."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from jaxrl.telemetry.report.cells import Cell, accuracy_cell, change_cell
from jaxrl.telemetry.report.charts import Chart, Charts
from jaxrl.telemetry.report.run import Run, Series, is_number

# By the last part of the key: the chart's title and its unit.
_FIGURES = {
    "reward": ("Reward by task", ""),
    "accuracy": ("Training accuracy by task", "%"),
    "eval_accuracy": ("Evaluation accuracy by task", "%"),
    "length": ("Length by task", "tokens"),
}
_SHARES = {"drawn": "Share of the problems drawn", "groups": "Share of the groups trained on"}
_KEY = re.compile(f"task/(.+)/(?:{'|'.join([*_FIGURES, *_SHARES])})")


class TaskRow(TypedDict):
    run: Run
    task: str
    cells: dict[str, Cell]  # by the column's title


def task_names(runs: Sequence[Run]) -> list[str]:
    matches = (_KEY.fullmatch(key) for run in runs for key, series in run.series.items() if series)
    return sorted({match[1] for match in matches if match})


def task_charts(charts: Charts) -> list[Chart | None]:
    """Draws each figure of each run, with a line for each task. A task has the same colour in all."""
    names = task_names(charts.runs)
    charts.shown |= set(filter(_KEY.fullmatch, charts.logged()))
    figures = [
        charts.by_part(title, run, _by_task(run, names, figure), unit)
        for figure, (title, unit) in _FIGURES.items()
        for run in charts.runs
    ]
    shares = [
        charts.by_part(title, run, _shares(_by_task(run, names, figure)), "%")
        for figure, title in _SHARES.items()
        for run in charts.runs
    ]
    return [*figures, *shares]


def task_table(runs: Sequence[Run]) -> list[TaskRow]:
    """Returns a row for each task of each run: its shares of the whole run, and its first and latest figures."""
    rows = []
    for run in runs:
        names = task_names([run])
        weights = _percentages(_weights(run))
        drawn = _percentages(_totals(run, names, "drawn"))
        trained = _percentages(_totals(run, names, "groups"))
        for name in names:
            cells = {
                "Weight": Cell(weights.get(name, "")),
                "Drawn": Cell(drawn.get(name, "")),
                "Trained on": Cell(trained.get(name, "")),
                "Reward": change_cell(run, f"task/{name}/reward", ".3g"),
                "Training accuracy": change_cell(run, f"task/{name}/accuracy", ".1%"),
                "Evaluation accuracy": accuracy_cell(run, f"task/{name}/eval_accuracy", name),
            }
            rows.append(TaskRow(run=run, task=name, cells=cells))
    return sorted(rows, key=lambda row: row["task"])


def _by_task(run: Run, names: Sequence[str], figure: str) -> dict[str, Series]:
    return {name: run.series[f"task/{name}/{figure}"] for name in names}


def _shares(counts: dict[str, Series]) -> dict[str, Series]:
    """Divides each task's count by all tasks' at that step. A task that logged none at a step had none."""
    totals: dict[float, float] = defaultdict(float)
    for series in counts.values():
        for step, count in series:
            totals[step] += count
    steps = sorted(step for step, total in totals.items() if total)
    shares = {name: Series() for name in counts}
    for name, series in counts.items():
        own = dict(series)
        for step in steps if own else ():
            shares[name].add(step, own.get(step, 0) / totals[step])
    return shares


def _totals(run: Run, names: Sequence[str], figure: str) -> dict[str, float]:
    return {name: sum(series.values) for name, series in _by_task(run, names, figure).items()}


def _weights(run: Run) -> dict[str, float]:
    tasks = run.settings.get("tasks")
    if not isinstance(tasks, dict):
        return {}
    weights = {name: entry.get("weight", 1) if isinstance(entry, dict) else 1 for name, entry in tasks.items()}
    return weights if all(map(is_number, weights.values())) else {}


def _percentages(amounts: dict[str, float]) -> dict[str, str]:
    total = sum(amounts.values())
    return {name: f"{amount / total:.1%}" for name, amount in amounts.items()} if total else {}

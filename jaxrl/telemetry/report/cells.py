"""Figures in the page's tables, each with the steps and the problems that it is from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxrl.telemetry.report.run import Run
from jaxrl.telemetry.report.texts import counted


@dataclass(frozen=True)
class Cell:
    text: str
    basis: tuple[str, ...] = ()  # lines in small print
    warning: str = ""


def change_cell(run: Run, key: str, form: str) -> Cell:
    """Shows a metric's first value and its latest, each in the format `form`."""
    series = run.series[key]
    ends = series.ends()
    warning = ""
    if series.missing and (not ends or series.missing[-1] > ends[-1][0]):
        warning = f"no value at {position(run, series.missing[-1:])}"
    if not ends:
        return Cell("", warning=warning)
    steps, values = zip(*ends, strict=True)
    return Cell(" → ".join(format(value, form) for value in values), (position(run, steps),), warning)


def accuracy_cell(run: Run, key: str, set_name: str) -> Cell:
    """Shows the accuracy on a held-out set. With no name, that is `data.eval`, or the mean of a mixture's tasks."""
    cell = change_cell(run, key, ".1%")
    steps = [step for step, _ in run.series[key].ends()]
    tasks = run.settings.get("tasks")
    averaged = []
    if not set_name and isinstance(tasks, dict):
        averaged = [task for task in tasks if run.series[f"task/{task}/eval_accuracy"]]
    counts = [[_problems(run, name, step) for name in averaged or [set_name]] for step in steps]
    if not (counts and all(counts[-1])):
        return cell
    basis = [*cell.basis, sized([sum(each) for each in counts if all(each)], "problem")]
    samples = run.settings.get("eval.samples_per_prompt")
    if isinstance(samples, int) and samples > 1:
        basis.append(f"{samples} samples each")
    if len(averaged) > 1:
        basis.append(f"mean of {len(averaged)} tasks, by weight")
    return replace(cell, basis=tuple(basis))


def sized(counts: Sequence[float], noun: str) -> str:
    """Gives the latest count, and the first too if that was another."""
    earlier = f"{counts[0]:,.0f} → " if counts[0] != counts[-1] else ""
    return earlier + counted(counts[-1], noun)


def position(run: Run, steps: Sequence[float], joint: str = " → ") -> str:
    noun = "decision" if run.kind == "control" else "step"
    return f"{noun}{'s' * (len(steps) > 1)} {joint.join(f'{step:,.0f}' for step in steps)}"


def _problems(run: Run, set_name: str, step: float) -> float:
    """Returns a set's size at a step, or 0 if it is unknown. An older run has it only in its evaluations' files."""
    logged = dict(run.series[f"eval/{set_name}/problems" if set_name else "eval/problems"])
    return logged.get(step) or run.problem_counts.get(step, Counter())[set_name]

"""The table at the top of the page."""

from dataclasses import replace

from jaxrl.telemetry.report.cells import Cell, accuracy_cell, change_cell, position, sized
from jaxrl.telemetry.report.panels import evaluation_sets
from jaxrl.telemetry.report.phases import duration, time_by_phase
from jaxrl.telemetry.report.run import Run

_MOST_SKIPS_NAMED = 3


def summary(runs: list[Run]) -> dict[str, list[Cell]]:
    """Returns a column for each figure of some runs of one kind, with a cell for each run."""
    columns = {"language": _language, "supervised": _supervised, "control": _control}[runs[0].kind](runs)
    return {title: column for title, column in columns.items() if any(cell != Cell("") for cell in column)}


def _language(runs: list[Run]) -> dict[str, list[Cell]]:
    accuracies = {
        f"Accuracy on {name or 'evaluation'}": [accuracy_cell(run, key, name) for run in runs]
        for name, key in evaluation_sets(runs).items()
    }
    return {
        **accuracies,
        "Reward": [change_cell(run, "reward/mean", ".3g") for run in runs],
        "Steps": [_progress(run) for run in runs],
        "Time": [_time(run) for run in runs],
        "Model": [_setting(run, "model.path") for run in runs],
    }


def _supervised(runs: list[Run]) -> dict[str, list[Cell]]:
    losses = {
        f"Loss on {name}" if name else "Held-out loss": [
            _held_out(run, key, ".3g", key.removesuffix("loss") + "examples", "example") for run in runs
        ]
        for name, key in evaluation_sets(runs, "loss").items()
    }
    return {
        **losses,
        "Training loss": [change_cell(run, "loss", ".3g") for run in runs],
        "Examples": [_examples(run) for run in runs],
        "Steps": [_progress(run) for run in runs],
        "Time": [_time(run) for run in runs],
        "Model": [_setting(run, "model.path") for run in runs],
    }


def _control(runs: list[Run]) -> dict[str, list[Cell]]:
    return {
        "Game": [_setting(run, "env.game") for run in runs],
        "Evaluation score": [_held_out(run, "eval/score", ",.1f", "eval/train/games", "game") for run in runs],
        "Training score": [change_cell(run, "score/recent", ",.1f") for run in runs],
        "Decisions": [_progress(run) for run in runs],
        "Time": [_time(run) for run in runs],
    }


def _held_out(run: Run, key: str, form: str, size_key: str, noun: str) -> Cell:
    """Shows a metric, with the size of the evaluation that it is from."""
    cell = change_cell(run, key, form)
    sizes = [size for _, size in run.series[size_key].ends()]
    return replace(cell, basis=(*cell.basis, sized(sizes, noun))) if sizes else cell


def _examples(run: Run) -> Cell:
    trained, dropped, epochs = (run.series[key].values for key in ("examples/trained", "examples/dropped", "epoch"))
    if not trained:
        return Cell("")
    basis = (f"up to epoch {epochs[-1]:.3g}",) if epochs else ()
    return Cell(f"{sum(trained):,.0f}", basis, f"{sum(dropped):,.0f} dropped" if any(dropped) else "")


def _setting(run: Run, key: str) -> Cell:
    return Cell(str(run.settings.get(key, "")))


def _progress(run: Run) -> Cell:
    done = "none" if run.last_step is None else f"{run.last_step:,}"
    planned = run.settings.get("steps")
    text = f"{done} of {planned:,}" if isinstance(planned, int) else done
    skipped = run.skipped_steps()
    if not skipped:
        return Cell(text)
    more = len(skipped) - _MOST_SKIPS_NAMED
    where = position(run, skipped[:_MOST_SKIPS_NAMED], "; ") + (f" and {more:,} more" if more > 0 else "")
    return Cell(text, warning=f"update skipped at {where}")


def _time(run: Run) -> Cell:
    seconds = sum(sum(series.values) for series in time_by_phase(run).values())
    return Cell(duration(seconds) if seconds else "")

"""Puts the page together and writes it."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources

import jinja2
from etils import epath

from jaxrl.errors import UserError
from jaxrl.telemetry.report.panels import duration, evaluation_sets, panels, time_by_phase
from jaxrl.telemetry.report.responses import sample_responses, script_json
from jaxrl.telemetry.report.run import Run, explaining, locate, open_run, read_metrics
from jaxrl.telemetry.report.tasks import task_table

PAGE_BYTES = 12 * 2**20  # for the responses of all runs together

_KINDS = {"language": "Language models", "control": "Atari"}
_LONGEST_SETTING = 4000  # characters


def write_report(run_dirs: list[str], out: str | None = None) -> str:
    """Writes one page about these runs, and returns where it is."""
    runs = list({run.path: run for run in map(open_run, run_dirs)}.values())
    target = _target(runs, out)
    for colour, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
        run.name = name
        run.colour = colour
    sampled: list[dict[str, object]] = []
    language_runs = sum(run.kind == "language" for run in runs)
    for run in runs:
        with explaining(f"Cannot read {run.path}"):
            read_metrics(run)
            sources = sample_responses(run, PAGE_BYTES // language_runs) if run.kind == "language" else []
            if sources:
                sampled.append({"name": run.name, "sources": sources})
    page = _render(runs, sampled)
    with explaining(f"Cannot write {target}", "Choose another place with --out."):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page.encode(errors="replace"))
    return str(target)


def _target(runs: Sequence[Run], out: str | None) -> epath.Path:
    if out:
        target = locate(out)
    elif len(runs) == 1:
        target = runs[0].path
    else:
        target = locate(".")
    with explaining(f"Cannot write {target}"):
        if target.is_dir() or (out or "").endswith("/"):
            return target / "report.html"
        if target.suffix.lower() not in (".html", ".htm") and target.exists():
            raise UserError(f"--out would overwrite {target}, which is not a page. Give a name that ends in .html.")
    return target


def _names(runs: Sequence[Run]) -> list[str]:
    """Names the runs by the ends of their paths, as short as those can be and still differ."""
    paths = [str(run.path).split("/") for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-length:]) for path in paths]
        if len(set(names)) == len(runs):
            break
    return names


def _render(runs: list[Run], sampled: list[dict[str, object]]) -> str:
    by_kind = {kind: [run for run in runs if run.kind == kind] for kind in _KINDS}
    sections = [
        {
            "kind": kind,
            "title": _KINDS[kind],
            "runs": own,
            "summary": _summary(own),
            "panels": panels(own),
            "tasks": task_table(own),
            **_settings(own),
        }
        for kind, own in by_kind.items()
        if own
    ]
    files = resources.files(__package__)
    style, template, *scripts = (
        (files / name).read_text("utf-8") for name in ("page.css", "page.html", "charts.js", "groups.js")
    )
    script = "\n".join(scripts)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["script_json"] = script_json
    return environment.from_string(template).render(
        runs=runs,
        sections=sections,
        sampled=sampled,
        style=style,
        script=script,
        # The page's policy lets this script run, and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _summary(runs: list[Run]) -> dict[str, list[str]]:
    """Returns the table at the top of the page: a column for each figure, with an entry for each run."""

    def progress(run: Run) -> str:
        done = "none" if run.last_step is None else f"{run.last_step:,}"
        planned = run.settings.get("steps")
        return f"{done} of {planned:,}" if isinstance(planned, int) else done

    if runs[0].kind == "control":
        subject, subject_key = "Game", "env.game"
        steps = "Decisions"
        figures = {"Training score": ("score/recent", ",.1f"), "Evaluation score": ("eval/score", ",.1f")}
    else:
        subject, subject_key = "Model", "model.path"
        steps = "Steps"
        figures = {"Reward": ("reward/mean", ".3g")}
        figures |= {f"Accuracy on {name or 'evaluation'}": (key, ".1%") for name, key in evaluation_sets(runs).items()}
    seconds = [sum(sum(series.values) for series in time_by_phase(run).values()) for run in runs]
    columns = {
        subject: [str(run.settings.get(subject_key, "")) for run in runs],
        steps: [progress(run) for run in runs],
        "Time": [duration(total) if total else "" for total in seconds],
        **{title: [run.series[key].change(form) for run in runs] for title, (key, form) in figures.items()},
    }
    return {title: column for title, column in columns.items() if any(column)}


def _settings(runs: list[Run]) -> dict[str, dict[str, list[str]]]:
    """Sorts the settings into those that differ between the runs and those that they share."""

    def text(value: object) -> str:
        whole = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
        extra = len(whole) - _LONGEST_SETTING
        return whole if extra <= 0 else f"{whole[:_LONGEST_SETTING]} … {extra:,} characters left out"

    differing = {}
    shared = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        texts = [text(run.settings[key]) if key in run.settings else "—" for run in runs]
        if all(key in run.settings and run.settings[key] == runs[0].settings[key] for run in runs):
            shared[key] = texts[:1]
        else:
            differing[key] = texts
    return {"differing": differing, "shared": shared}

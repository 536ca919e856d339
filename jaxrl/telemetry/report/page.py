"""Puts the page together and writes it."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources

import jinja2
from etils import epath

from jaxrl.errors import UserError
from jaxrl.telemetry.report.charts import spans
from jaxrl.telemetry.report.panels import MOST_POINTS, panels
from jaxrl.telemetry.report.responses import sample_responses
from jaxrl.telemetry.report.run import Run, explaining, locate, open_run, read_metrics
from jaxrl.telemetry.report.summary import summary
from jaxrl.telemetry.report.tasks import task_table
from jaxrl.telemetry.report.texts import counted, script_json

PAGE_BYTES = 12 * 2**20  # for the responses of all runs together

_KINDS = {"language": "Reinforcement learning", "supervised": "Supervised fine-tuning", "control": "Atari"}
_BROWSERS = {"language": "groups", "supervised": "examples"}
_LONGEST_SETTING = 4000  # characters
# They run as one script, in this order.
_SCRIPTS = ("nodes.js", "view.js", "tooltips.js", "charts.js", "runs.js", "groups.js", "menus.js", "search.js")


def write_report(run_dirs: list[str], out: str | None = None) -> str:
    """Writes one page about these runs, and returns where it is."""
    runs = list({run.path: run for run in map(open_run, run_dirs)}.values())
    target = _target(runs, out)
    for index, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
        run.name = name
        run.index = index
    sampled: list[dict[str, object]] = []
    language_runs = sum(run.kind != "control" for run in runs)
    for run in runs:
        with explaining(f"Cannot read {run.path}"):
            read_metrics(run)
            sources = sample_responses(run, PAGE_BYTES // language_runs) if run.kind != "control" else []
            if sources:
                sampled.append({"name": run.name, "kind": run.kind, "sources": sources})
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
    # The groups and examples of all runs share one set of menus, in the last section that has any.
    browsed = [kind for kind in _BROWSERS if any(each["kind"] == kind for each in sampled)]
    browser = " and ".join(_BROWSERS[kind] for kind in browsed).capitalize()
    sections = [
        {
            "kind": kind,
            "title": _KINDS[kind],
            "runs": own,
            "browser": browser if kind in browsed[-1:] else "",
            "summary": summary(own),
            "panels": panels(own),
            "tasks": task_table(own),
            **_settings(own),
        }
        for kind, own in by_kind.items()
        if own
    ]
    files = resources.files(__package__)
    style, template, *scripts = ((files / name).read_text("utf-8") for name in ("page.css", "page.html", *_SCRIPTS))
    progress = [
        {"name": run.name, "kind": run.kind, "end": run.last_step, "skipped": spans(run.skipped_steps(), MOST_POINTS)}
        for run in runs
    ]
    script = "\n".join(scripts)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"script_json": script_json, "counted": counted}
    return environment.from_string(template).render(
        runs=runs,
        progress=progress,
        sections=sections,
        sampled=sampled,
        style=style,
        script=script,
        # The page's policy lets this script run, and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _settings(runs: list[Run]) -> dict[str, object]:
    """Sorts the settings into those that differ between the runs and those that they share.

    A setting that differs has each run's text, and a number that the runs with the same value share.
    """

    def text(value: object) -> str:
        whole = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
        extra = len(whole) - _LONGEST_SETTING
        return whole if extra <= 0 else f"{whole[:_LONGEST_SETTING]} … {counted(extra, 'character')} left out"

    absent = object()
    differing = {}
    shared = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key, absent) for run in runs]
        if all(value == values[0] for value in values):
            shared[key] = text(values[0])
        else:
            differing[key] = [("—" if value is absent else text(value), values.index(value)) for value in values]
    return {"differing": differing, "shared": shared}

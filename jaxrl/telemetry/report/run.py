"""Reads a run folder's settings and metrics, whether the run is finished, live or dead."""

import contextlib
import io
import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from etils import epath

from jaxrl.errors import UserError
from jaxrl.telemetry.report.texts import counted

FORMAT = 1  # the newest `jaxrl_format` whose keys the page knows
# These are null at any step that draws none of a task's problems, or in which no game ends.
_OFTEN_NULL = re.compile(r"task/.+/(reward|accuracy|length)|score/.+|episode/frames")


@dataclass
class Series:
    """One metric's values by step."""

    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))
    missing: array = field(default_factory=lambda: array("d"))  # the steps at which it was null, or not finite

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.steps, self.values, strict=True)

    def add(self, step: float, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    def ends(self) -> list[tuple[float, float]]:
        """Returns the first step with its value, and the latest if that is another."""
        return [(self.steps[index], self.values[index]) for index in (0, -1)[: len(self)]]


@dataclass
class Run:
    """A run as the page shows it."""

    path: epath.Path
    kind: str  # "language", "supervised" or "control"
    settings: dict[str, object]
    name: str = ""
    index: int = 0  # its place among the page's runs, which is also its colour
    last_step: float | None = None
    # By metric. A key that was never logged, or was always null, gives an empty series.
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    notes: list[str] = field(default_factory=list)  # what the page leaves out
    problem_counts: dict[float, Counter[str]] = field(default_factory=dict)  # by step and set, from the files read

    def skipped_steps(self) -> list[float]:
        """Returns the steps that left out an update, because its gradient was not finite."""
        return [step for step, count in self.series["skipped_updates"] if count]


def open_run(run_dir: str) -> Run:
    """Reads the settings only, so that a wrong folder is refused before any long read."""
    path = locate(run_dir)
    with explaining(f"Cannot read {path}"):
        if not path.is_dir():
            raise UserError(f"{path} is {'a file, not a run folder' if path.exists() else 'not there'}.")
        file = path / "config.json"
        description = parse(file.read_bytes()) if file.exists() else {}
    version = description.get("jaxrl_format")
    kind = description.get("kind", "language")
    if isinstance(version, int) and version > FORMAT:
        raise UserError(f"{path} has format {version}; this jaxrl reads up to {FORMAT}. Upgrade jaxrl.")
    if not isinstance(version, int) or not isinstance(description.get("settings"), dict):
        raise UserError(f"{path} is not a jaxrl run: it has no config.json that jaxrl wrote. Give a run's run_dir.")
    if kind not in ("language", "control"):
        raise UserError(f"{path} is a run of the kind {kind!r}, which this jaxrl does not know. Upgrade jaxrl.")
    settings = description["settings"]
    return Run(path, "supervised" if settings.get("sft.enabled") else kind, settings)


def read_metrics(run: Run) -> None:
    """Fills in the run's series. The score of each Atari game goes under `game/score`."""
    for step, line in _lines(run, "metrics.jsonl"):
        run.last_step = step
        for key, value in line.items():
            if is_number(value):
                run.series[key].add(step, value)
            elif (value is None or isinstance(value, float)) and not _OFTEN_NULL.fullmatch(key):
                run.series[key].missing.append(step)
    for step, line in _lines(run, "episode_metrics.jsonl"):
        score = line.get("score")
        if is_number(score):
            run.series["game/score"].add(step, score)


def _lines(run: Run, name: str) -> Iterator[tuple[float, dict[str, object]]]:
    """Yields the step and the other fields of each whole line of a log, and notes the lines that it skips."""
    file = run.path / name
    damaged = 0
    # In one read: a live run in a bucket replaces the whole file at each step.
    for text in io.BytesIO(file.read_bytes() if file.exists() else b""):
        line = parse(text)
        step = line.pop("step", None)
        if is_number(step):
            yield step, line
        elif not text.endswith(b"\n"):
            run.notes.append(f"The last line of {name} is unfinished: the run is live, or was killed.")
        elif text.strip():
            damaged += 1
    if damaged:
        run.notes.append(f"Skipped {counted(damaged, 'damaged line')} of {name}.")


def parse(text: bytes) -> dict[str, Any]:
    """Parses a JSON object. Anything else gives an empty one."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a finite number."""
    return isinstance(value, int | float) and math.isfinite(value)


def locate(path: str) -> epath.Path:
    if "://" in path and not path.startswith("gs://"):
        raise UserError(f"{path} is neither a local path nor gs://BUCKET/....")
    return epath.Path(path) if "://" in path else epath.Path(path).expanduser().resolve()


@contextlib.contextmanager
def explaining(what: str, advice: str = "") -> Iterator[None]:
    """Raises a failure inside the block as a `UserError` that starts with `what`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # gcsfs and google-auth have errors of their own
        raise UserError(f"{what}: {' '.join(str(error).split())[:300].rstrip('.')}. {advice}".strip()) from error

"""The files of a run: who may write them, and how they roll back. See docs/formats.md."""

import fcntl
import fnmatch
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from etils import epath

from jaxrl.errors import UserError
from jaxrl.files import write_atomically
from jaxrl.models.checkpoints.files import SMALL_FILES
from jaxrl.runs.checkpoints import absolute
from jaxrl.runs.lease import Lease
from jaxrl.runs.records import Description, StoredDescription
from jaxrl.runs.storage_errors import writing
from jaxrl.telemetry.metrics import Line

Value = TypeVar("Value")

FORMAT = 1
_LOCK = ".lock"
_KINDS = {"language": "a language model's", "control": "an Atari"}
_BY_STEP = ("trajectories", "evaluations")  # folders with a file for each step
_OWN_NAMES = {"config.json", "metrics.jsonl", "checkpoints", "model", *_BY_STEP}


class RunFolder:
    """A `run_dir`, on a disk or in a bucket. `description` is its `config.json`, or None if the run is new.

    `started` is the local time of the run's first start, which chat templates see as the present.
    """

    def __init__(self, path: str, kind: str = "language") -> None:
        """Checks that `path` is new or a run of this kind, and changes nothing."""
        if "://" in path and not re.fullmatch(r"gs://[\w.-]+/[^/#?*\[][^#?*\[]*", path):
            raise UserError(f"run_dir must be a local folder or gs://BUCKET/FOLDER, with none of #?*[; got {path!r}.")
        self.path = absolute(path)
        self._local = "://" not in path
        self._lock: int | None = None
        self._lease: Lease | None = None
        names = self._names()
        self.description = self._read_description() if "config.json" in names else None
        if self.description is None and names & _OWN_NAMES:
            raise UserError(f"run_dir {self.path} holds files that are not a jaxrl run's. Choose another folder.")
        if self.description and (found := self.description.get("kind", "language")) != kind:
            raise UserError(f"run_dir {self.path} holds {_KINDS[found]} run, which this config or command is not for.")
        self.started = self._read_start()
        self.is_of_first_release = self.description is not None and _is_of_first_release(self.description)

    def lock(self) -> None:
        """Takes the folder for this job. A dead job loses it: the system frees its lock, or its lease lapses."""
        # Orbax finds each host's files with a pattern that starts with the path. It then writes no index of them.
        if not fnmatch.fnmatchcase(str(self.path), str(self.path)):
            raise UserError(f"run_dir {self.path} has [ and ] in its path, so Orbax could not read its checkpoints.")
        locked = self._lock_file() if self._local else self._take_lease()
        if not locked:
            self.unlock()
            raise UserError(f"run_dir {self.path} is in use by a running job. Stop that, or choose another folder.")

    def unlock(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough if the user's code has forked
            os.close(self._lock)
            self._lock = None

    def describe(self, description: Description, wandb_id: str | None, model_folder: Path | None = None) -> None:
        """Writes `config.json`, and copies the model's config and tokenizer so that an export needs nothing else."""
        self.description = {"jaxrl_format": FORMAT, **description, "wandb_id": wandb_id}
        self.description["started"] = self.started.isoformat(timespec="seconds")
        if self.is_of_first_release:
            self.description["first_release"] = True
        self._replace(self.path / "config.json", json.dumps(self.description, indent=2).encode() + b"\n")
        if model_folder is None:
            return
        for file in model_folder.iterdir():
            if file.is_file() and any(fnmatch.fnmatch(file.name, pattern) for pattern in SMALL_FILES):
                self._replace(self.path / "model" / file.name, file.read_bytes())

    def roll_back(self, step: int) -> bool:
        """Forgets what was logged after `step`. Returns whether that step's own line had been written."""
        self._keep_until(step, "episode_metrics")
        for name in _BY_STEP:
            if not (self.path / name).exists():
                continue
            for file in (self.path / name).glob("step_*"):
                numbered = re.match(r"step_(\d+)\.", file.name)
                if numbered and int(numbered[1]) > step:
                    file.unlink()
        return self._keep_until(step, "metrics") == step

    def append(self, name: str, lines: Iterable[Mapping[str, object]]) -> None:
        """Adds lines to the log `name`, which is `metrics` or `episode_metrics`."""
        file = self.path / f"{name}.jsonl"
        content = json_lines(map(with_nulls, lines))
        if self._local:
            with writing(file), file.open("ab") as stream:
                stream.write(content)
        elif content:  # objects cannot be appended to
            with writing(file):
                before = file.read_bytes() if file.exists() else b""
                self._replace(file, before + content)

    def metrics(self) -> Iterator[Line]:
        """Reads the lines of `metrics.jsonl`."""
        return iter(self._read_log("metrics"))

    def write_responses(self, kind: str, step: int, records: Iterable[Mapping[str, object]]) -> None:
        """Writes a step's file in the folder `kind`, which is `trajectories` or `evaluations`."""
        self._replace(self.path / kind / f"step_{step:06d}.jsonl", json_lines(records))

    def first_prompt(self) -> str:
        """The prompt of the earliest response that the folder still has. Empty if it has none."""
        for name in _BY_STEP:
            for file in sorted((self.path / name).glob("step_*.jsonl"))[:1] if (self.path / name).exists() else ():
                with file.open("rb") as lines, suppress(ValueError, KeyError):
                    return str(json.loads(lines.readline())["prompt"])
        return ""

    def _read_start(self) -> datetime:
        if not self.description or "started" not in self.description:
            return datetime.now().replace(microsecond=0)
        try:
            return datetime.fromisoformat(self.description["started"])
        except (TypeError, ValueError):
            raise UserError(f"`started` in {self.path / 'config.json'} is no time like 2025-01-31T09:00:00.") from None

    def _keep_until(self, step: int, name: str) -> int | None:
        """Drops a log's lines after `step`, and any that is damaged. Returns the step of the last line kept."""
        file = self.path / f"{name}.jsonl"
        if not file.exists():
            return None
        kept = [line for line in self._read_log(name) if line["step"] <= step]
        self._replace(file, json_lines(kept))
        return kept[-1]["step"] if kept else None

    def _read_log(self, name: str) -> list[dict[str, Any]]:
        """Reads a log's whole lines. A host that crashes can leave a torn one, or NUL bytes in place of several."""
        file = self.path / f"{name}.jsonl"
        lines = []
        for text in file.read_bytes().splitlines(keepends=True) if file.exists() else ():
            with suppress(ValueError):
                line = json.loads(text.rpartition(b"\0")[2])
                if text.endswith(b"\n") and isinstance(line, dict) and "step" in line:
                    lines.append(line)
        return lines

    def _names(self) -> set[str]:
        try:
            if not self.path.exists():
                return set()
            names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else None
        except Exception as error:  # gcsfs and google-auth have errors of their own
            raise UserError(f"Cannot read run_dir {self.path}: {' '.join(str(error).split())[:300]}") from error
        if names is None:
            raise UserError(f"run_dir {self.path} is a file.")
        return names

    def _lock_file(self) -> bool:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / _LOCK, os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise UserError(f"Cannot write to run_dir {self.path}: {error.strerror}.") from error
        return True

    def _take_lease(self) -> bool:
        lease = Lease(str(self.path), _LOCK)
        if not lease.acquire():
            return False
        self._lease = lease
        return True

    def _read_description(self) -> StoredDescription | None:
        """Returns None for a `config.json` that jaxrl did not write."""
        try:
            description = json.loads((self.path / "config.json").read_bytes())
            version = description["jaxrl_format"]
        except (ValueError, KeyError, TypeError):
            return None
        if version > FORMAT:
            raise UserError(f"{self.path} has format {version}; this jaxrl reads up to {FORMAT}. Upgrade jaxrl.")
        return description

    def _replace(self, file: epath.Path, content: bytes) -> None:
        if self._lease:
            self._lease.check()  # a job that has lost the folder must not write again
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)


def _is_of_first_release(description: StoredDescription) -> bool:
    """Whether jaxrl's first release began this language run. It had no `started`, and no setting `tasks`."""
    if "started" in description:
        return description.get("first_release", False)
    return "data_fingerprint" in description and "tasks" not in description.get("settings", {})


def with_nulls(line: Mapping[str, Value]) -> dict[str, Value | None]:
    """Replaces NaN and the infinities, which JSON does not have."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }


def json_lines(records: Iterable[Mapping[str, object]]) -> bytes:
    """A lone surrogate, which a user's error text may hold, is written as JSON's own escape for it."""
    lines = (json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") for record in records)
    return b"\n".join([*lines, b""])

"""One side of a comparison: a process that runs only in its turns, and a clock that runs only then too.

Between its turns the process and all its descendants are stopped, so no side can do work off its clock. A step lasts
from one line of the side's file of steps to the next, and so includes whatever the side does between its own steps.
"""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from benchmarks.environments import Failed

_POLL_SECONDS = 0.005
_FIRST_STEP = b"Step 1/"
_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024
_CORES = os.cpu_count() or 1

Result = dict[str, Any]


@dataclass(frozen=True)
class Side:
    name: str
    command: list[str]
    folder: Path  # to run in
    variables: Mapping[str, str]
    about: Result  # kept with its results
    steps_file: Path
    result_file: Path | None  # None for jaxrl's own command, which is killed after its last step

    @property
    def is_trainer(self) -> bool:
        return self.result_file is None


class RunningSide:
    """Starts its process in its first turn. Call `close` in the end, or a stopped process is left behind."""

    def __init__(self, side: Side, log: Path, verbose: bool) -> None:
        self.side = side
        self._log = log
        self._verbose = verbose
        self._output = b""
        self._first_step_seconds = math.inf  # when it printed _FIRST_STEP
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped: list[psutil.Process] = []
        self._usage: Result = {}  # known once the process has ended
        self._lines: list[Result] = []
        self._bytes_read = 0
        self._lines_answered = 0
        self._lines_before_steps = int(side.is_trainer)  # line 0 of metrics.jsonl
        self._seconds = 0.0  # of all its turns that are over
        self._stolen_seconds = 0.0
        self._busy_seconds = 0.0  # of the average core in its turns, whoever used it, the harness apart
        self._family_cpu_seconds = 0.0  # when it was last stopped
        self._turn_began = 0.0
        self._turn_ended = 0.0
        self._paused_seconds = 0.0  # since its last line

    def run_to(self, step: int) -> None:
        """Gives it a turn that lasts until it has finished `step`."""
        wanted = self._lines_before_steps + step
        if len(self._lines) >= wanted:
            return
        with self._turn():
            while len(self._lines) < wanted:
                ended = self._has_ended()
                self._read_output()
                self._read_lines()
                if ended and len(self._lines) < wanted:
                    raise self._failure(f"before step {step}")
                if len(self._lines) < wanted:
                    time.sleep(_POLL_SECONDS)

    def finish(self, steps: int) -> Result:
        """Lets a function return, or kills a trainer before any last checkpoint. Returns all that was measured."""
        returned = {}
        if self.side.result_file:
            with self._turn():
                while not self._has_ended():
                    self._read_output()
                    self._read_lines()
                    self._answer_lines()
                    time.sleep(_POLL_SECONDS)
                self._read_output()
            if not self.side.result_file.exists() or (self._process and self._process.returncode):
                raise self._failure("without a result")
            returned = json.loads(self.side.result_file.read_text())
        self.close()
        own_cpu_seconds = max(self._family_cpu_seconds, self._usage["process_cpu_seconds"])
        found = {
            **self.side.about,
            **self._usage,
            "process_seconds": self._seconds,
            "stolen_share": self._stolen_seconds / self._seconds,
            "others_share": max(0, self._busy_seconds - own_cpu_seconds / _CORES) / self._seconds,
        }
        if self.side.is_trainer:
            # Its line of metrics may come later, since that waits for the first evaluation.
            found["first_step_seconds"] = min(self._first_step_seconds, self._lines[1]["since_launch"])
            return found | {"start": self._lines[0], "steps": list(map(_without_pause, self._lines[1 : steps + 1]))}
        return found | ({"steps": self._lines} if self._lines else {}) | returned

    def close(self) -> None:
        if self._process is None:
            return
        for process in self._stopped or self._stop():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._stopped = []
        self._has_ended(wait=True)
        if self._process.stdin:
            self._process.stdin.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        stolen_before = _stolen_seconds()
        busy_before = _busy_seconds()
        self._turn_began = time.monotonic()
        if self._process is None:
            self._start()
        else:
            self._paused_seconds += self._turn_began - self._turn_ended
            self._answer_lines()
            for process in reversed(self._stopped):
                with suppress(psutil.NoSuchProcess):
                    process.resume()
            self._stopped = []
        yield
        self._stopped = self._stop()
        self._turn_ended = time.monotonic()
        self._seconds += self._turn_ended - self._turn_began
        self._stolen_seconds += _stolen_seconds() - stolen_before
        self._busy_seconds += _busy_seconds() - busy_before
        self._family_cpu_seconds = max(self._family_cpu_seconds, sum(map(_cpu_seconds, self._stopped)))

    def _start(self) -> None:
        with self._log.open("w") as file:
            self._process = subprocess.Popen(
                self.side.command,
                bufsize=0,
                cwd=self.side.folder,
                env=self.side.variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
            )

    def _stop(self) -> list[psutil.Process]:
        """Stops parents before their children, so that none can start another unseen."""
        if self._process is None or self._usage:
            return []
        family = [psutil.Process(self._process.pid)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP)
                family.extend(process.children())
        return family

    def _answer_lines(self) -> None:
        """Lets each `turns.end_step` return."""
        if self._process and self._process.stdin and not self.side.is_trainer:
            with suppress(BrokenPipeError):
                self._process.stdin.write(b"." * (len(self._lines) - self._lines_answered))
            self._lines_answered = len(self._lines)

    def _now(self) -> float:
        """By its own clock, during a turn."""
        return self._seconds + time.monotonic() - self._turn_began

    def _read_output(self) -> None:
        if self._log.stat().st_size == len(self._output):
            return
        with self._log.open("rb") as file:
            file.seek(len(self._output))
            new = file.read()
        self._output += new
        if self._verbose:
            print(new.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        if _FIRST_STEP in self._output:
            self._first_step_seconds = min(self._first_step_seconds, self._now())

    def _read_lines(self) -> None:
        path = self.side.steps_file
        if not path.exists() or path.stat().st_size == self._bytes_read:
            return
        now = self._now()
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            whole = [text for text in file if text.endswith(b"\n")]
        before = self._lines[-1]["since_launch"] if self._lines else 0.0
        for text in whole:
            self._bytes_read += len(text)
            seen = {
                "since_launch": now,
                "seconds": (now - before) / len(whole),
                "paused_seconds": self._paused_seconds,
                "resident_mib": self._resident_bytes() / 2**20,
            }
            self._lines.append(seen | json.loads(text))
            self._paused_seconds = 0.0

    def _resident_bytes(self) -> int:
        if self._process is None or self._usage:
            return 0
        return psutil.Process(self._process.pid).memory_info().rss

    def _has_ended(self, wait: bool = False) -> bool:
        """Collects the process itself, since `Popen.poll` would lose its peak."""
        if self._process and not self._usage:
            pid, status, usage = os.wait4(self._process.pid, 0 if wait else os.WNOHANG)
            if pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self._usage = {
                    "peak_gib": usage.ru_maxrss * _RUSAGE_UNIT / 2**30,
                    "process_cpu_seconds": usage.ru_utime + usage.ru_stime,
                }
        return bool(self._usage)

    def _failure(self, when: str) -> Failed:
        code = self._process and self._process.returncode
        hint = " All sides are in memory at once, which may have run out." if code == -signal.SIGKILL else ""
        output = self._output[-4000:].decode(errors="replace")
        return Failed(f"{self.side.name} ended {when}, with code {code}.{hint}\n{output}")


def _without_pause(line: Result) -> Result:
    """jaxrl is stopped just after it logs a step, when it may have started the next step's timers or not.

    If it had, `time/step` is nearer to the step's seconds with the pause than to those without.
    """
    paused = line["paused_seconds"]
    if line["time/step"] < line["seconds"] + paused / 2:
        return line
    kept = {key: value for key, value in line.items() if key not in ("time/trainer_idle", "time/tokens_per_second")}
    return kept | {key: line[key] - paused for key in ("time/step", "time/sample") if key in line}


def _stolen_seconds() -> float:
    """Of the average core, since boot."""
    return fmean(getattr(core, "steal", 0.0) for core in psutil.cpu_times(percpu=True))


def _busy_seconds() -> float:
    """Of the average core, since boot, less this process's own."""
    times = psutil.cpu_times()
    return (times.user + times.nice + times.system - time.process_time()) / _CORES


def _cpu_seconds(process: psutil.Process) -> float:
    """With those of its children that have ended."""
    with suppress(psutil.NoSuchProcess):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0.0

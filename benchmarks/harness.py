"""Runs each measurement in a process of its own, and keeps its results.

A row is a function from a `Bench` to lines of the table, named in `__main__.py`. A peer is a module with a function
`measure`, and an entry in `environments.py`. This process stays small: a child's peak memory starts from its size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from benchmarks.environments import ROOT, Failed, python_of

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# glibc keeps freed memory. Every peer is much slower without that; `jaxrl.main` asks for it itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
PLAIN_ALLOCATOR: dict[str, str | None] = dict.fromkeys(ALLOCATOR)
_MOST_STOLEN = 0.05
_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024

Result = dict[str, Any]
Variables = Mapping[str, str | None] | None  # of a process's environment; a value of None removes one


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.smoke: bool = options.smoke
        self.steps: int = options.steps
        self.peers: bool = options.only is None
        self.results: dict[str, Result] = {}

    def python(self, environment: str | None) -> str:
        if environment is None:
            return sys.executable
        return dict(self.options.environment).get(environment) or python_of(environment, self.options.python)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def call(
        self, name: str, module: str, arguments: Result, *, environment: str | None = None, variables: Variables = None
    ) -> Result:
        """What `module.measure(**arguments)` returns, and its process's `peak_gib`. Each `name` is measured once."""
        if name not in self.results:
            file = self.folder() / "result.json"
            command = [self.python(environment), "-m", "benchmarks.child", module, json.dumps(arguments), str(file)]
            usage = self._run(name, command, variables)
            self.results[name] = {"arguments": arguments, **usage, **json.loads(file.read_text())}
        return self.results[name]

    def train(
        self,
        name: str,
        settings: Result,
        steps: int,
        *,
        recipe: str = "dapo",
        variables: Variables = None,
        root: Path = ROOT,
    ) -> Result:
        """Runs a recipe with `settings`, and ends it after step `steps`, before any last checkpoint.

        `root` is the checkout to run. The result's `steps` are its lines of metrics, with `since_launch` in seconds and
        `resident_mib` added.
        """
        if name in self.results:
            return self.results[name]
        run_dir, lines = self.folder(), list[Result]()
        flags = [*(f"--config.{key}={value}" for key, value in settings.items()), *self.options.overrides]
        command = [sys.executable, "-m", "jaxrl.main", f"--config=configs/{recipe}.py", f"--config.run_dir={run_dir}"]
        metrics, read = run_dir / "metrics.jsonl", 0

        def finished(pid: int, seconds: float) -> bool:
            nonlocal read
            if metrics.exists() and metrics.stat().st_size > read:
                seen = {"since_launch": seconds, "resident_mib": psutil.Process(pid).memory_info().rss / 2**20}
                with metrics.open("rb") as file:
                    file.seek(read)
                    whole = [text for text in file if text.endswith(b"\n")]
                read += sum(map(len, whole))
                lines.extend(json.loads(text) | seen for text in whole)
            return len(lines) > steps

        usage = self._run(name, [*command, *flags], {**PLAIN_ALLOCATOR, **(variables or {})}, finished, root)
        if len(lines) <= steps:
            raise Failed(f"{name} ended before step {steps}.")
        self.results[name] = {"flags": flags, **usage, "start": lines[0], "steps": lines[1 : steps + 1]}
        return self.results[name]

    def _run(
        self,
        name: str,
        command: list[str],
        variables: Variables,
        finished: Callable[[int, float], bool] | None = None,
        root: Path = ROOT,
    ) -> Result:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        # Without cached bytecode, every launch would compile its imports from source.
        own = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": None, "WANDB_MODE": "offline"}
        merged = {**os.environ, **ALLOCATOR, **own, **(variables or {})}
        env, log = {key: value for key, value in merged.items() if value is not None}, self.folder() / "log"
        stolen_before = _stolen_seconds()
        with log.open("w") as file:
            output, started, ended_it = sys.stderr if self.options.verbose else file, time.monotonic(), False
            process = subprocess.Popen(command, cwd=root, env=env, stdout=output, stderr=output)
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG if finished and not ended_it else 0))[0]:
                if finished and (ended_it := finished(process.pid, time.monotonic() - started)):
                    os.kill(process.pid, 9)  # `process.kill` could collect it first, and its peak with it
                time.sleep(0.05)
        except BaseException:
            process.kill()
            raise
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode and not ended_it:
            raise Failed(f"{name} ended with code {process.returncode}.\n{log.read_text(errors='replace')[-4000:]}")
        seconds = time.monotonic() - started
        stolen = (_stolen_seconds() - stolen_before) / seconds
        if stolen > _MOST_STOLEN:
            print(f"Warning: other virtual machines took {stolen:.0%} of the cores during {name}.", file=sys.stderr)
        return {
            "peak_gib": usage.ru_maxrss * _RUSAGE_UNIT / 2**30,
            "process_seconds": seconds,
            "process_cpu_seconds": usage.ru_utime + usage.ru_stime,
            "stolen_share": stolen,
        }


def _stolen_seconds() -> float:
    """Of the average core, since boot."""
    return fmean(getattr(core, "steal", 0.0) for core in psutil.cpu_times(percpu=True))

"""Runs each measurement in a process of its own, lets the sides of a comparison take turns, and keeps the results.

A row is a function from a `Bench` to lines of the table, named in `__main__.py`. A peer is a module with a function
`measure`, and an entry in `environments.py`. This process stays small: a child's peak memory starts from its size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from benchmarks import turns
from benchmarks.cpu import this_cpu
from benchmarks.environments import ROOT, Failed, python_of
from benchmarks.sides import Result, RunningSide, Side

__all__ = ["ALLOCATOR", "FIRST_RELEASE", "PLAIN_ALLOCATOR", "SMOLLM", "Bench", "Result", "Side", "Variables"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_RELEASE = "e60d441"
# glibc keeps freed memory. Every peer is much slower without that; `jaxrl.main` asks for it itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
PLAIN_ALLOCATOR: dict[str, str | None] = dict.fromkeys(ALLOCATOR)
_MOST_TAKEN = 0.05  # of the cores, by others. On 2 cores, torch has run ten times slower beside a busy process.

Variables = Mapping[str, str | None] | None  # of a process's environment; a value of None removes one


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.smoke: bool = options.smoke
        self.steps: int = options.steps
        self.peers: bool = options.only is None
        self.cpu = this_cpu()
        self.results: dict[str, Result] = {}

    def python(self, environment: str | None) -> str:
        if environment is None:
            return sys.executable
        return dict(self.options.environment).get(environment) or python_of(environment, self.options.python)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def first_release(self) -> Path:
        """A checkout of it, for a side's `root`."""
        folder = self.folder()
        clone = ["clone", "--shared", "--no-checkout", str(ROOT), str(folder)]
        for command in (clone, ["-C", str(folder), "checkout", FIRST_RELEASE]):
            done = subprocess.run(["git", *command], capture_output=True, text=True)
            if done.returncode:
                raise Failed(f"Cannot check out {FIRST_RELEASE}: {done.stderr}")
        return folder

    def function(
        self,
        name: str,
        module: str,
        arguments: Result,
        *,
        environment: str | None = None,
        variables: Variables = None,
        root: Path = ROOT,
    ) -> Side:
        """A side that runs `module.measure(**arguments)`, which calls `turns.end_step` after each step.

        `benchmarks` always comes from this checkout, and all else from `root`.
        """
        folder = self.folder()
        steps_file = folder / "steps.jsonl"
        result_file = folder / "result.json"
        child = ["-m", "benchmarks.child", str(root), module, json.dumps(arguments), str(result_file)]
        own = _variables(root, {turns.STEPS_FILE: str(steps_file), **(variables or {})})
        return Side(
            name, [self.python(environment), *child], ROOT, own, {"arguments": arguments}, steps_file, result_file
        )

    def trainer(
        self, name: str, settings: Result, *, recipe: str = "dapo", variables: Variables = None, root: Path = ROOT
    ) -> Side:
        """A side that is jaxrl's own command, from the checkout `root`. Each line of its metrics ends a step."""
        run_dir = self.folder()
        flags = [*(f"--config.{key}={value}" for key, value in settings.items()), *self.options.overrides]
        command = [sys.executable, "-m", "jaxrl.main", f"--config=configs/{recipe}.py", f"--config.run_dir={run_dir}"]
        own = _variables(root, {**PLAIN_ALLOCATOR, **(variables or {})})
        return Side(name, [*command, *flags], root, own, {"flags": flags}, run_dir / "metrics.jsonl", None)

    def take_turns(self, sides: Sequence[Side], steps: int) -> list[Result]:
        """Runs step 1 of each side, then step 2 of each, and so on. Each `name` is measured once.

        A result has `peak_gib` and `steps`: the side's records or lines of metrics, with `seconds`, `since_launch` and
        `resident_mib` added. It also has what a function returned, or a trainer's `first_step_seconds` and its line 0
        as `start`. No time counts another side's turns.
        """
        with ExitStack() as stack:
            running = [
                stack.enter_context(closing(RunningSide(side, self.folder() / "log", self.options.verbose)))
                for side in sides
                if side.name not in self.results
            ]
            if running:
                print(f"Measuring {'; '.join(each.side.name for each in running)}", file=sys.stderr, flush=True)
            for step in range(1, steps + 1):
                for each in running:
                    each.run_to(step)
            for each in running:
                self._keep(each.side.name, each.finish(steps))
        return [self.results[side.name] for side in sides]

    def call(
        self,
        name: str,
        module: str,
        arguments: Result,
        *,
        environment: str | None = None,
        variables: Variables = None,
        root: Path = ROOT,
    ) -> Result:
        """Runs a `function` alone, to its end."""
        side = self.function(name, module, arguments, environment=environment, variables=variables, root=root)
        return self.take_turns([side], 0)[0]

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
        """Runs a `trainer` alone, and ends it after step `steps`."""
        side = self.trainer(name, settings, recipe=recipe, variables=variables, root=root)
        return self.take_turns([side], steps)[0]

    def _keep(self, name: str, result: Result) -> None:
        self.results[name] = result
        for key, others in (("stolen_share", "virtual machines"), ("others_share", "processes")):
            if result[key] > _MOST_TAKEN:
                print(f"Warning: other {others} took {result[key]:.0%} of the cores during {name}.", file=sys.stderr)


def _variables(root: Path, changes: Mapping[str, str | None]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    # Without cached bytecode, every launch would compile its imports from source.
    own = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": None, "WANDB_MODE": "offline"}
    merged = {**os.environ, **ALLOCATOR, **own, **changes}
    return {key: value for key, value in merged.items() if value is not None}

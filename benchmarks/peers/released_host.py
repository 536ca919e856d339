"""The first release's host work, as its own `benchmarks/host.py` does and times it."""

import runpy
import tempfile
from contextlib import closing
from pathlib import Path

import jaxrl
from benchmarks import turns


def measure(prompts: int, length: int, steps: int) -> None:
    """Run it with that release as the root, from which `jaxrl` then comes."""
    own = runpy.run_path(str(Path(jaxrl.__file__).parents[1] / "benchmarks" / "host.py"))
    with closing(own["Scorer"](own["Config"]().reward)) as scorer, tempfile.TemporaryDirectory() as folder:
        bench = own["Bench"](scorer, own["RunFolder"](folder), length)
        for _ in range(steps):
            parts = bench.step(prompts)
            turns.end_step(parts | {"total": sum(parts.values())})

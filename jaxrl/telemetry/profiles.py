"""Traces chosen steps with JAX's profiler."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax
from etils import epath


class Profiler:
    """Traces this host's devices into `profiles/step_00000N/host_K`. Every host holds one."""

    def __init__(self, run_dir: epath.Path, steps: Iterable[str]) -> None:
        self._folder = run_dir / "profiles"
        self._steps = set(map(int, steps))
        self._running: tuple[int, tempfile.TemporaryDirectory] | None = None

    def start(self, step: int) -> None:
        """Ends any trace, and starts one if `step` is among those chosen."""
        self.stop()
        if step in self._steps:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # a step's Python calls would swamp the trace, and slow the step
            # The profiler writes to a scratch folder, since it cannot reach every store that a run can.
            scratch = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(scratch.name, profiler_options=options)
            self._running = step, scratch

    def stop(self) -> None:
        """Ends any trace, and copies it to the run folder."""
        if not self._running:
            return
        step, scratch = self._running
        self._running = None
        with scratch:
            jax.profiler.stop_trace()
            for file in filter(Path.is_file, Path(scratch.name).rglob("*")):
                target = self._folder / f"step_{step:06d}/host_{jax.process_index()}" / file.relative_to(scratch.name)
                target.parent.mkdir(parents=True, exist_ok=True)
                epath.Path(file).copy(target, overwrite=True)

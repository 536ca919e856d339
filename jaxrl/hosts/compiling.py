"""Traces and compiles programs in threads, while the devices load weights or sample."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.stages import Compiled, Lowered, Traced


class BackgroundCompiler:
    """Starts on programs in the order that they are given. A jitted function later finds its own in JAX's caches."""

    def __init__(self, platform: str, spare_cores: int = 0) -> None:
        # A GPU's compiler tunes kernels by running them, which takes device memory, and several hosts do it together.
        self.can_run_beside_devices = platform != "gpu"
        in_one_order = platform == "gpu" and jax.process_count() > 1
        self._tracing = ThreadPoolExecutor(1, "jaxrl-tracing")  # It holds the interpreter's lock, so one is enough.
        threads = 1 if in_one_order else max(1, (os.cpu_count() or 1) - spare_cores)
        self._compiling = ThreadPoolExecutor(threads, "jaxrl-compiling")
        self._unfinished: list[Future] = []

    def lower(self, trace: Callable[[], Traced]) -> Future[Lowered]:
        self._unfinished.append(self._tracing.submit(lambda: trace().lower()))
        return self._unfinished[-1]

    def compile(self, trace: Callable[[], Traced]) -> Future[Compiled]:
        lowered = self.lower(trace)
        self._unfinished.append(self._compiling.submit(lambda: lowered.result().compile()))
        return self._unfinished[-1]

    def wait(self) -> None:
        """Returns when all programs are ready. Raises the first error."""
        while self._unfinished:
            self._unfinished.pop(0).result()

    def close(self) -> None:
        """Drops the programs that it has not started on."""
        self._compiling.shutdown(wait=False, cancel_futures=True)
        self._tracing.shutdown(cancel_futures=True)
        self._compiling.shutdown()

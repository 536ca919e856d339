"""The worker processes of the `math` reward."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from asyncio.subprocess import PIPE, Process

from jaxrl.rewards.types import Response

_MAX_WORKERS = 8
_START_SECONDS = 300


class MathPool:
    """Starts workers as they are needed. Use it from one event loop, whose thread the workers do not outlive."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._free = asyncio.Semaphore(max(1, min(cores // 2, _MAX_WORKERS)))
        self._idle: list[Process] = []

    async def call(self, response: Response, timeout: float) -> float:
        """Neither waiting for a worker nor starting one counts against `timeout`."""
        async with self._free:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            fresh = not self._idle
            worker = await _start() if fresh else self._idle.pop()
            try:
                if fresh:
                    await _reply(worker, _START_SECONDS)
                assert worker.stdin
                worker.stdin.write(json.dumps([response.text, response.answer, timeout]).encode() + b"\n")
                verdict = json.loads(await _reply(worker, timeout))
            except BaseException:  # Also when cancelled: its late reply would go to the next caller.
                await _kill(worker)
                raise
            self._idle.append(worker)
            return float(verdict)

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())


class ThinkMathPool(MathPool):
    """Grades only what follows the first `</think>`."""

    async def call(self, response: Response, timeout: float) -> float:
        _, finished, answer = response.text.partition("</think>")
        return await super().call(dataclasses.replace(response, text=answer), timeout) if finished else 0.0


async def _start() -> Process:
    # A new interpreter shares nothing with JAX's process, and in its own session it gets no Ctrl-C.
    # The fixed hash seed fixes the order of SymPy's sets.
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root]))
    env = {**os.environ, "PYTHONHASHSEED": "0", "PYTHONPATH": path}
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        "jaxrl.rewards.math_worker",
        stdin=PIPE,
        stdout=PIPE,
        env=env,
        start_new_session=True,
    )


async def _reply(worker: Process, timeout: float) -> bytes:
    assert worker.stdout
    async with asyncio.timeout(timeout):
        line = await worker.stdout.readline()
    if not line:
        raise RuntimeError(f"the math worker exited with status {await worker.wait()}")
    return line


async def _kill(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.wait()

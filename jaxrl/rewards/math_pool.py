"""The worker processes of the `math` reward."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from jaxrl.rewards.types import Response

_MAX_WORKERS = 8
_START_SECONDS = 300


class MathPool:
    """Grades responses in worker processes, which start as they are needed and are killed at a time-out.

    Use it from one event loop. The workers do not outlive that loop's thread.
    """

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._slots = asyncio.Semaphore(max(1, min(cores // 2, _MAX_WORKERS)))
        self._idle: list[Process] = []

    async def call(self, response: Response, timeout: float) -> float:
        """1 if the response is correct, else 0. Waiting for a worker or starting one does not count as time."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            is_new = not self._idle
            worker = await _start_worker() if is_new else self._idle.pop()
            try:
                if is_new:
                    await _read_reply(worker, _START_SECONDS)  # It says when it is ready.
                assert worker.stdin
                worker.stdin.write(json.dumps([response.text, response.answer, timeout]).encode() + b"\n")
                verdict = json.loads(await _read_reply(worker, timeout))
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


async def _start_worker() -> Process:
    # A new interpreter shares nothing with JAX's process, and in its own session it gets no Ctrl-C.
    # The fixed hash seed fixes the order of SymPy's sets.
    package_root = str(Path(__file__).absolute().parents[2])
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


async def _read_reply(worker: Process, timeout: float) -> bytes:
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

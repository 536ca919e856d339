"""Starts the program of `inside/` for one response, and has it run tests."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

_MODULES = ("isolation", "solution", "supervisor")  # in the order of their imports
_SOURCES = [(name, (Path(__file__).parent / "inside" / f"{name}.py").read_text()) for name in _MODULES]
_BOOTSTRAP = """
import json, sys, types
sys.modules["inside"] = types.ModuleType("inside")
for name, source in json.loads(sys.stdin.buffer.readline()):
    module = sys.modules["inside." + name] = types.ModuleType("inside." + name)
    module.__package__ = "inside"
    exec(compile(source, name + ".py", "exec"), vars(module))
module.main()
"""
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Each thread of these would count against the limits on processes and memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
}
_FOR_A_COMMAND = ("PATH", "HOME", "XDG_RUNTIME_DIR", "DOCKER_HOST")
_SECONDS_TO_EXIT = 2
_JSON_BYTES_PER_BYTE = 6


class SandboxBroken(Exception):
    """The sandbox did not run a test. That says nothing about the solution."""


class Outcome(NamedTuple):
    outcome: Literal["ended", "failed", "timed out"]  # "ended" with status 0, within every limit
    output: str


@dataclass(frozen=True)
class Limits:
    """For each test."""

    seconds: float  # of the processor, so that a busy host fails no solution
    memory_bytes: int
    output_bytes: int
    processes: int

    @property
    def wall_seconds(self) -> float:
        """Stops a solution that sleeps."""
        return 3 * self.seconds + 1


@dataclass(frozen=True)
class Sandbox:
    command: Sequence[str]  # that starts Python; empty for this one
    limits: Limits
    level: int  # of isolation
    timeout: float  # for its own work on a test, beyond the solution's time

    @contextlib.asynccontextmanager
    async def open(self, code: Sequence[str]) -> AsyncIterator["Session"]:
        """`code` is the solution, as sources to run in turn. Raises SandboxBroken."""
        with contextlib.ExitStack() as cleanup:
            try:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory("-jaxrl", ignore_cleanup_errors=True))
                process = await self._start(folder)
            except OSError as error:
                raise SandboxBroken(f"could not start: {error}") from None
            session = Session(process, self.limits.wall_seconds + self.timeout)
            try:
                session.send(_SOURCES)
                session.send(self._job(code, folder))
                yield session
            finally:
                await session.close()

    async def _start(self, folder: str) -> Process:
        passed_on = _FOR_A_COMMAND if self.command else ["LD_LIBRARY_PATH"]
        return await asyncio.create_subprocess_exec(
            *(self.command or [sys.executable]),
            *("-c", _BOOTSTRAP),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=None if self.command else folder,
            env=_ENVIRONMENT | {name: os.environ[name] for name in passed_on if name in os.environ},
            start_new_session=True,
            limit=_JSON_BYTES_PER_BYTE * self.limits.output_bytes + 1024,
        )

    def _job(self, code: Sequence[str], folder: str) -> dict[str, object]:
        return vars(self.limits) | {
            "wall_seconds": self.limits.wall_seconds,
            "level": self.level,
            "code": code,
            "environment": _ENVIRONMENT,
            "folder": None if self.command else folder,  # A container has a /tmp of its own.
        }


class Session:
    def __init__(self, process: Process, timeout: float) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._requests = process.stdin
        self._answers = process.stdout
        self._errors = asyncio.create_task(_last_line(process.stderr))
        self._timeout = timeout
        self._is_idle = True

    def send(self, message: object) -> None:
        if not self._requests.is_closing():
            self._requests.write(json.dumps(message).encode() + b"\n")

    async def run(self, test: Mapping[str, object]) -> Outcome:
        """Raises SandboxBroken."""
        self._is_idle = False
        self.send(test)
        line = b""
        try:
            async with asyncio.timeout(self._timeout):
                line = await self._answers.readline()
                if not line:
                    raise SandboxBroken(f"ended with status {await self._process.wait()}: {await self._errors}")
            outcome = Outcome(**json.loads(line))
        except TimeoutError:
            raise SandboxBroken(f"did not answer in {self._timeout:g} s (reward.timeout, and the test's)") from None
        except (ValueError, TypeError):
            raise SandboxBroken(f"printed something other than an answer: {line!r:.100}") from None
        self._is_idle = True
        return outcome

    async def close(self) -> None:
        """An idle sandbox gets time to exit by itself, so that a container is removed."""
        self._requests.close()
        try:
            if self._is_idle:
                await self._wait()
        finally:
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                await self._wait()
            self._errors.cancel()

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _SECONDS_TO_EXIT)


async def _last_line(stream: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await stream.read(4096):
        tail = (tail + chunk)[-4096:]
    return tail.decode(errors="replace").strip().rpartition("\n")[2][:300]

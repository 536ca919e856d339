"""Scores a response by the tests that its code passes."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxrl.config import RewardConfig
from jaxrl.config.fields import setting
from jaxrl.data.types import Row
from jaxrl.errors import UserError
from jaxrl.rewards.arguments import read_arguments
from jaxrl.rewards.code.cases import Case, Program
from jaxrl.rewards.code.columns import read_cases, read_preamble
from jaxrl.rewards.code.extraction import extract_code
from jaxrl.rewards.code.inside.isolation import LIMITS, NAMESPACES, READ_ONLY
from jaxrl.rewards.code.sandbox import Limits, Sandbox, SandboxBroken
from jaxrl.rewards.grader import Grader, RewardFailed
from jaxrl.rewards.types import Response, Score
from jaxrl.rewards.workers.pool import count_cores

log = logging.getLogger("jaxrl")

_MEGABYTE = 1 << 20
_EXPOSED = {
    NAMESPACES: "can write to your files",
    LIMITS: "can use the network, write to your files and signal your processes",
}
# It needs a module from disk, some memory, a thread, and both streams.
_TRIAL = "import fractions, threading; bytes(1 << 22); threading.Thread(target=print, args=[input()]).start()"


@dataclass(frozen=True)
class _Arguments:
    column: str = setting("", "The column of tests; empty looks for the usual ones.")
    partial: bool = setting(False, "Whether the reward is the share of tests passed.")
    seconds: float = setting(6.0, "Processor time for each test.", above=0, high=86400)
    memory_mb: int = setting(1024, "Address space for each process.", low=1, high=1 << 24)
    output_mb: float = setting(16.0, "What a test may print, or write to files.", low=0.001, high=1024)
    processes: int = setting(16, "Most processes and threads in a test.", low=2, high=1 << 20)
    command: tuple[str, ...] = setting((), "Starts Python in a sandbox of your own.")


class Code(Grader):
    checks_rows = True

    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        arguments = read_arguments(_Arguments, config)
        if not all(isinstance(word, str) for word in arguments.command):
            raise UserError(f"code's command must be a list of words; got {arguments.command!r:.80}.")
        self._arguments = arguments
        self._attempts = config.retries + 1
        self._slots = asyncio.Semaphore(min(config.concurrency, config.workers or count_cores()))
        output_bytes = int(arguments.output_mb * _MEGABYTE)
        limits = Limits(arguments.seconds, arguments.memory_mb * _MEGABYTE, output_bytes, arguments.processes)
        self._sandbox = Sandbox(arguments.command, limits, READ_ONLY, config.timeout)

    async def start(self) -> None:
        """Finds the most isolation under which a right program passes. Later, less is a failure."""
        causes = []
        # A sandbox of the user's does its own isolating.
        for level in (LIMITS,) if self._arguments.command else (READ_ONLY, NAMESPACES, LIMITS):
            self._sandbox = dataclasses.replace(self._sandbox, level=level)
            try:
                if (await self._run([_TRIAL], [Program("ok", "ok")])).correct:
                    break
                causes.append("failed a trivial program. Raise `seconds` or `memory_mb`")
            except SandboxBroken as error:
                causes.append(str(error))
        else:
            raise UserError(f"The reward `code` cannot run here: its sandbox {causes[-1]}.")
        if causes:
            log.warning(
                "Code that the reward `code` runs %s, because a stricter sandbox %s. See its `command`.",
                _EXPOSED[level],
                causes[-1],
            )

    def check_row(self, row: Row) -> None:
        read_cases(row, self._arguments.column)

    async def score(self, response: Response) -> Score:
        async with self._slots:
            try:
                cases = read_cases(response.row, self._arguments.column)
            except UserError as error:
                raise RewardFailed(f"code: {error}") from None
            code = extract_code(
                response.graded_text, read_preamble(response.row), is_program=isinstance(cases[0], Program)
            )
            if not code:
                return Score(0.0, False, {"timed_out": 0.0})
            for _ in range(self._attempts):
                try:
                    return await self._run(code, cases)
                except SandboxBroken as error:
                    cause = str(error)
        raise RewardFailed(f"code: the sandbox {cause}")

    async def _run(self, code: Sequence[str], cases: Sequence[Case]) -> Score:
        """A time-out ends the tests even for partial credit, or one endless loop would cost the time of them all."""
        partial = self._arguments.partial
        passed = 0
        async with self._sandbox.open(code) as session:
            for case in cases:
                outcome, output = await session.run(case.request())
                if outcome == "ended" and case.accepts(output):
                    passed += 1
                elif outcome == "timed out" or not partial:
                    break
        correct = passed == len(cases)
        reward = passed / len(cases) if partial else float(correct)
        return Score(reward, correct, {"timed_out": float(outcome == "timed out")})

"""The common form of all rewards. Some hold others, so a run's reward is a tree of graders."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from typing import TypeVar

from jaxrl.config import RewardConfig
from jaxrl.data.types import Row
from jaxrl.rewards.types import Response, Score

T = TypeVar("T")


class RewardFailed(Exception):
    """No attempt gave a score. This is not a wrong answer."""


class Grader:
    """One reward. Its coroutines all run on one event loop. A subclass has `score`, or else `score_all`."""

    needs_answer = False  # It compares with a label.
    needs_group = False  # It must be given a whole group at once.
    uses_episode_score = False
    checks_rows = False  # `check_row` may raise.

    def __init__(self, config: RewardConfig, inner: Mapping[str, "Grader"]) -> None:
        """Raises UserError for bad arguments. `inner` has a grader for each of `inner_rewards`."""

    @staticmethod
    def inner_rewards(config: RewardConfig) -> dict[str, RewardConfig]:
        """The rewards that this one holds, by their places in its arguments."""
        return {}

    async def start(self) -> None:
        """Raises UserError if the reward cannot work here."""

    async def warm_up(self) -> None:
        """Begins, in the background, whatever the first responses would otherwise wait for."""

    def check_row(self, row: Row) -> None:
        """Raises UserError if no response to this row could be scored."""

    async def score(self, response: Response) -> Score:
        """Raises RewardFailed."""
        (score,) = await self.score_all([response])
        return score

    async def score_all(self, responses: Sequence[Response]) -> list[Score]:
        """Raises RewardFailed if any has no score."""
        return await gather_or_cancel(map(self.score, responses))

    async def close(self) -> None:
        """Frees what this grader holds, but not its inner ones."""


async def gather_or_cancel(jobs: Iterable[Coroutine[object, None, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other jobs, and waits for them to clean up."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return [await jobs[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]

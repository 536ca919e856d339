"""Runs a reward on an event loop of its own."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Sequence
from pathlib import Path
from typing import TypeVar

from jaxrl.config import RewardConfig
from jaxrl.config.values import function_name
from jaxrl.data.types import Row
from jaxrl.rewards.building import Builder
from jaxrl.rewards.grader import RewardFailed
from jaxrl.rewards.threads import start_loop
from jaxrl.rewards.types import Response, Score

Result = TypeVar("Result")


class Scorer:
    """Scores responses with the reward that a RewardConfig names or holds. Close it to end its workers.

    It has an event loop of its own, so callers may come from any thread, and a busy caller causes no time-out.
    `other_files` are the `user_files` of the run's other rewards, which may share state with this one.
    """

    def __init__(self, config: RewardConfig, other_files: Collection[Path] = ()) -> None:
        self._builder = Builder(config, self._run, other_files)
        self._loop, _ = start_loop()
        self._scoring: weakref.WeakSet[asyncio.Task] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._grader = self._builder.build(config)
        except BaseException:
            self.close()
            raise
        self.name = function_name(config.name)
        self.needs_answer = self._grader.needs_answer
        self.needs_group = self._grader.needs_group  # If so, call `score_group`, and not `score`.
        self.uses_episode_score = self._grader.uses_episode_score
        # Raises UserError for a row that can have no score. The message does not say which row it is.
        self.check_row: Callable[[Row], None] | None = self._grader.check_row if self._grader.checks_rows else None

    def warm_up(self) -> None:
        """Starts workers in the background, so that the first responses need not wait for them."""
        for _, grader in self._builder.built:
            self._run(grader.warm_up())

    async def score(self, response: Response) -> Score:
        """Raises RewardFailed if every attempt fails."""
        (score,) = await self.score_group([response])
        return score

    async def score_group(self, responses: Sequence[Response]) -> list[Score]:
        """Scores a whole group's responses. Raises RewardFailed if any has no score."""
        with self._lock:
            if self._closed:
                raise RewardFailed("the scorer is closed")
            future = asyncio.run_coroutine_threadsafe(self._score(responses), self._loop)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Cancels the scoring in progress and ends the workers."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, coroutine: Coroutine[object, None, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _score(self, responses: Sequence[Response]) -> list[Score]:
        task = asyncio.current_task()
        assert task
        self._scoring.add(task)
        return await self._grader.score_all(responses)

    async def _shut_down(self) -> None:
        tasks = list(self._scoring)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(grader.close() for _, grader in self._builder.built))

"""Runs a reward with bounded concurrency, a time-out and retries."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Sequence
from pathlib import Path
from typing import TypeVar

from jaxrl.config import RewardConfig
from jaxrl.config.values import function_name, is_user_function
from jaxrl.errors import UserError
from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.function_runner import BlockedLoop, LocalRunner
from jaxrl.rewards.math_reward import MathRunner, ThinkMathRunner
from jaxrl.rewards.threads import start_loop
from jaxrl.rewards.types import Response, Reward, Runner, Score
from jaxrl.rewards.user_reward import start_user_reward

Result = TypeVar("Result")

BUILT_IN: dict[str, Callable[[RewardConfig], Runner]] = {
    "math": MathRunner,
    "think_math": ThinkMathRunner,
    "dapo_math": lambda _: LocalRunner(Reward(dapo_math)),  # quicker than sending it the response
}


class RewardFailed(Exception):
    """No attempt gave a score. This is not a wrong answer."""


class Scorer:
    """Scores responses with the reward that a RewardConfig names or holds. Close it to end its workers.

    It has an event loop of its own, so callers may come from any thread, and a busy caller causes no time-out.
    `other_files` are those of the run's other rewards, which may share state with this one.
    """

    def __init__(self, config: RewardConfig, other_files: Collection[Path] = ()) -> None:
        self.needs_answer = not is_user_function(config.name)  # The built-in rewards compare with a label.
        self.needs_group = False
        self.uses_episode_score = False
        self._config = config
        self._slots = asyncio.Semaphore(config.concurrency)
        self._loop, _ = start_loop()
        self._scoring: weakref.WeakSet[asyncio.Task] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._runner = _built_in(config) if self.needs_answer else start_user_reward(config, self._run, other_files)
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    async def score(self, response: Response) -> Score:
        """Raises RewardFailed if every attempt fails."""
        with self._lock:
            if self._closed:
                raise RewardFailed("the scorer is closed")
            future = asyncio.run_coroutine_threadsafe(self._score(response), self._loop)
        return await asyncio.wrap_future(future)

    async def score_group(self, responses: Sequence[Response]) -> list[Score]:
        """Scores a whole group's responses. Raises RewardFailed if any has no score."""
        return [await self.score(response) for response in responses]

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

    async def _score(self, response: Response) -> Score:
        config = self._config
        task = asyncio.current_task()
        assert task
        self._scoring.add(task)
        async with self._slots:
            for _ in range(config.retries + 1):
                try:
                    return await self._runner.call(response, config.timeout)
                except TimeoutError:
                    cause = f"timed out after {config.timeout:g} s (reward.timeout)"
                except BlockedLoop:  # Another attempt would hold up the other responses again.
                    cause = "blocked the event loop until a call ran past reward.timeout. Use `def`, not `async def`"
                    break
                except Exception as error:
                    cause = str(error)
        raise RewardFailed(f"{function_name(config.name)}: {cause}")

    async def _shut_down(self) -> None:
        tasks = list(self._scoring)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._runner.close()


def _built_in(config: RewardConfig) -> Runner:
    name = function_name(config.name)
    if name not in BUILT_IN:
        raise UserError(f"Unknown reward `{name}`. Use {', '.join(BUILT_IN)} or file.py:function.")
    if config.args:
        raise UserError(f"The reward `{name}` takes no arguments; got {', '.join(config.args)}.")
    return BUILT_IN[name](config)

"""Running a reward with bounded concurrency, a time-out and retries."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsFloat

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.function_runner import BlockedLoop, FunctionRunner
from jaxrl.rewards.math_pool import MathPool, ThinkMathPool
from jaxrl.rewards.threads import start_loop
from jaxrl.rewards.types import Response, Score
from jaxrl.user_code import file_of, load_function

BUILT_IN: dict[str, Callable[[], MathPool | FunctionRunner]] = {
    "math": MathPool,
    "think_math": ThinkMathPool,
    "dapo_math": partial(FunctionRunner, dapo_math),
}


class RewardFailed(Exception):
    """No attempt gave a score. This is not a wrong answer."""


class Scorer:
    """Scores on an event loop of its own, so callers may come from any thread and a busy one causes no time-out."""

    def __init__(self, config: RewardConfig) -> None:
        self.needs_answer = config.name in BUILT_IN
        self._config = config
        self._runner = _make_runner(config)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._loop, _ = start_loop()
        self._lock = threading.Lock()
        self._closed = False

    async def score(self, response: Response) -> Score:
        with self._lock:
            if self._closed:
                raise RewardFailed("the scorer is closed")
            future = asyncio.run_coroutine_threadsafe(self._score(response), self._loop)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Cancels the scoring in progress and ends the workers."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _score(self, response: Response) -> Score:
        config = self._config
        async with self._slots:
            for _ in range(config.retries + 1):
                try:
                    return _to_score(await self._runner.call(response, config.timeout))
                except TimeoutError:
                    cause = f"timed out after {config.timeout:g} s (reward.timeout)"
                except BlockedLoop:  # Another attempt would hold up the other responses again.
                    cause = "blocked the event loop until a call ran past reward.timeout. Use `def`, not `async def`"
                    break
                except Exception as error:
                    cause = str(error)
        raise RewardFailed(f"{config.name}: {cause}")

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._runner.close()


def _make_runner(config: RewardConfig) -> MathPool | FunctionRunner:
    name = config.name
    if name in BUILT_IN:
        if config.args:
            raise UserError(f"The reward `{name}` takes no arguments; got {', '.join(config.args)}.")
        return BUILT_IN[name]()
    if ".py" not in name:
        raise UserError(f"Unknown reward `{name}`. Use {', '.join(BUILT_IN)} or file.py:function.")
    function = load_function(name)
    signature = inspect.signature(function)
    try:
        signature.bind(None, **config.args)
    except TypeError as error:
        raise UserError(
            f"Cannot call {name}{signature} with a response and the reward's arguments {config.args}: {error}."
        ) from None
    return FunctionRunner(partial(function, **config.args), file_of(name))


def _to_score(result: Any) -> Score:
    fields = result if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in fields:
        raise ValueError(f"the result has no `reward` key: {result!r:.100}")
    numbers = {}
    for key, value in fields.items():
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"`{key}` must be a finite number; got {value!r:.100}")
        numbers[str(key)] = float(value)
    reward = numbers.pop("reward")
    correct = numbers.pop("correct", reward > 0)
    if correct not in (0, 1):
        raise ValueError(f"`correct` must be true or false; got {correct}")
    return Score(reward, bool(correct), numbers)

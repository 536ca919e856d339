"""Runs a reward with bounded concurrency, a time-out and retries."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import SupportsFloat

from jaxrl.config import RewardConfig
from jaxrl.config.values import function_name, is_user_function
from jaxrl.errors import UserError
from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.function_runner import BlockedLoop, FunctionRunner
from jaxrl.rewards.math_pool import MathPool, ThinkMathPool
from jaxrl.rewards.threads import start_loop
from jaxrl.rewards.types import Response, Score
from jaxrl.user_code import load_function

BUILT_IN: dict[str, Callable[[], MathPool | FunctionRunner]] = {
    "math": MathPool,
    "think_math": ThinkMathPool,
    "dapo_math": partial(FunctionRunner, dapo_math),
}


class RewardFailed(Exception):
    """No attempt gave a score. This is not a wrong answer."""


class Scorer:
    """Scores responses with the reward that a RewardConfig names or holds. Close it to end its workers.

    It has an event loop of its own, so callers may come from any thread, and a busy caller causes no time-out.
    """

    def __init__(self, config: RewardConfig) -> None:
        self.needs_answer = not is_user_function(config.name)  # The built-in rewards compare with a label.
        self._config = config
        self._runner = _make_runner(config)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._loop, _ = start_loop()
        self._lock = threading.Lock()
        self._closed = False

    async def score(self, response: Response) -> Score:
        """Raises RewardFailed if every attempt fails."""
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
        raise RewardFailed(f"{function_name(config.name)}: {cause}")

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._runner.close()


def _make_runner(config: RewardConfig) -> MathPool | FunctionRunner:
    if is_user_function(config.name):
        function = load_function(config.name)
        _check_signature(function, function_name(config.name), config.args)
        return FunctionRunner(partial(function, **config.args), config.name)
    name = function_name(config.name)
    if name not in BUILT_IN:
        raise UserError(f"Unknown reward `{name}`. Use {', '.join(BUILT_IN)} or file.py:function.")
    if config.args:
        raise UserError(f"The reward `{name}` takes no arguments; got {', '.join(config.args)}.")
    return BUILT_IN[name]()


def _check_signature(function: Callable[..., object], name: str, args: dict[str, object]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        if isinstance(function, partial) and error.__cause__:  # Its own arguments do not fit its function.
            raise UserError(f"Cannot call {name}: {error.__cause__}.") from None
        return  # A function that is written in C may have no signature.
    try:
        signature.bind(None, **args)
    except TypeError as error:
        raise UserError(
            f"Cannot call {name}{signature} with a response and the reward's arguments {args}: {error}."
        ) from None


def _to_score(result: object) -> Score:
    """Checks what a reward function returned: a number, or a dict with `reward`."""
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

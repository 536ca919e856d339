"""The `math` and `think_math` rewards. They always run in workers, since SymPy can take for ever."""

import logging
import pickle
import resource
import sys
from collections.abc import Callable
from functools import partial
from typing import cast

from jaxrl.config import RewardConfig
from jaxrl.data.thinking import after_first_thinking
from jaxrl.rewards.encoded import still_encoded
from jaxrl.rewards.types import Response, Reward, Score, Scored, Subject
from jaxrl.rewards.workers.batching import Batcher
from jaxrl.rewards.workers.pool import WorkerPool, count_cores

_MEMORY_BYTES = 4 << 30

Grade = Callable[[str, str], bool]  # of a response's text and its label


def grade(text: str, label: str) -> bool:
    # Here, because SymPy is slow to import and the trainer has no use for it.
    import sympy.core.random

    from jaxrl.rewards.math.verdict import is_correct

    sympy.core.random.seed(0)  # SymPy tests some equalities at random points.
    return is_correct(text, label)


def grade_after_thinking(text: str, label: str) -> bool:
    """Grades only what follows the first end of thinking, such as `</think>`."""
    answer = after_first_thinking(text)
    return answer is not None and grade(answer, label)


class MathRunner:
    def __init__(self, config: RewardConfig, grade: Grade) -> None:
        loader = pickle.dumps(partial(_load_in_worker, grade))
        workers = config.workers or count_cores()
        self._pool = WorkerPool(lambda: loader, workers, one_call_each=True)
        self._batcher = Batcher(self._score_batch, workers)

    def warm_up(self) -> None:
        self._pool.warm_up()

    async def call(self, response: Subject, timeout: float) -> Scored:
        assert isinstance(response, Response)
        return await self._batcher.score(response, timeout)

    async def close(self) -> None:
        await self._batcher.close()
        await self._pool.close()

    async def _score_batch(self, responses: list[Response], timeout: float) -> list[Score]:
        encoded = still_encoded(responses)
        slim = [Response("" if encoded else each.graded_text, [], "stop", each.answer, {}) for each in responses]
        return cast(list[Score], await self._pool.call(pickle.dumps(slim), timeout, encoded))


def _load_in_worker(own_grade: Grade) -> Reward:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    logging.disable()  # math-verify warns that its own time-outs are off.
    grade(r"\boxed{\frac{x}{2}}", "x + 1")  # The first parse is slow; no call should pay.
    return Reward(partial(_grade_all, own_grade), reads_only_text=True)


def _grade_all(own_grade: Grade, responses: list[Response]) -> list[float]:
    return [float(own_grade(response.text, response.answer)) for response in responses]

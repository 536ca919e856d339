"""The `math` and `think_math` rewards. They always run in workers, since SymPy can take for ever."""

import dataclasses
import logging
import pickle
import resource
import sys

from jaxrl.config import RewardConfig
from jaxrl.data.thinking import after_first_thinking
from jaxrl.rewards.types import Response, Reward, Score, Scored, Subject
from jaxrl.rewards.workers.pool import WorkerPool, count_cores

_MEMORY_BYTES = 4 << 30


class MathRunner:
    def __init__(self, config: RewardConfig) -> None:
        loader = pickle.dumps(_load_in_worker)
        self._pool = WorkerPool(lambda: loader, config.workers or count_cores(), one_call_each=True)

    async def call(self, response: Subject, timeout: float) -> Scored:
        assert isinstance(response, Response)
        return await self._pool.call(
            pickle.dumps(Response(response.graded_text, [], "stop", response.answer, {})), timeout
        )

    async def close(self) -> None:
        await self._pool.close()


class ThinkMathRunner(MathRunner):
    """Grades only what follows the first end of thinking, such as `</think>`."""

    async def call(self, response: Subject, timeout: float) -> Scored:
        assert isinstance(response, Response)
        answer = after_first_thinking(response.graded_text)
        if answer is None:
            return Score(0.0, False, {})
        return await super().call(dataclasses.replace(response, text=answer, text_without_tools=None), timeout)


def _load_in_worker() -> Reward:
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    logging.disable()  # math-verify warns that its own time-outs are off.
    _grade(Response(r"\boxed{\frac{x}{2}}", [], "stop", "x + 1", {}))  # The first parse is slow; no call should pay.
    return Reward(_grade)


def _grade(response: Response) -> float:
    # Here, because SymPy is slow to import and the trainer has no use for it.
    import sympy.core.random

    from jaxrl.rewards.math.verdict import is_correct

    sympy.core.random.seed(0)  # SymPy tests some equalities at random points.
    return float(is_correct(response.text, response.answer))

"""The rewards that are a function, each call of which gets a time-out and retries."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import cast

from jaxrl.config import RewardConfig
from jaxrl.config.values import function_name
from jaxrl.rewards.arguments import refuse_arguments
from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.function_runner import BlockedLoop, LocalRunner
from jaxrl.rewards.grader import Grader, RewardFailed
from jaxrl.rewards.math.reward import MathRunner, grade, grade_after_thinking
from jaxrl.rewards.types import Response, Reward, Runner, Score, Scored, Subject


class Function(Grader):
    """A function of one response."""

    def __init__(self, config: RewardConfig, runner: Runner) -> None:
        self._config = config
        self._runner = runner
        self._slots = asyncio.Semaphore(config.concurrency)

    async def score(self, response: Response) -> Score:
        return cast(Score, await self._call(response))

    async def close(self) -> None:
        await self._runner.close()

    async def _call(self, subject: Subject) -> Scored:
        config = self._config
        async with self._slots:
            for _ in range(config.retries + 1):
                try:
                    return await self._runner.call(subject, config.timeout)
                except TimeoutError:
                    cause = f"timed out after {config.timeout:g} s (reward.timeout)"
                except BlockedLoop:  # Another attempt would hold up the other responses again.
                    cause = "blocked the event loop until a call ran past reward.timeout. Use `def`, not `async def`"
                    break
                except Exception as error:
                    cause = str(error)
        raise RewardFailed(f"{function_name(config.name)}: {cause}")


class GroupFunction(Function):
    """A function from a group's responses to a list of results."""

    needs_group = True

    async def score(self, response: Response) -> Score:
        return await Grader.score(self, response)

    async def score_all(self, responses: Sequence[Response]) -> list[Score]:
        return cast(list[Score], await self._call(list(responses)))


class Math(Function):
    needs_answer = True

    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        refuse_arguments(config)
        super().__init__(config, self._make_runner(config))

    async def warm_up(self) -> None:
        if isinstance(self._runner, MathRunner):
            self._runner.warm_up()

    def _make_runner(self, config: RewardConfig) -> Runner:
        return MathRunner(config, grade)


class ThinkMath(Math):
    def _make_runner(self, config: RewardConfig) -> Runner:
        return MathRunner(config, grade_after_thinking)


class DapoMath(Math):
    def _make_runner(self, config: RewardConfig) -> Runner:
        return LocalRunner(Reward(dapo_math, reads_only_text=True))  # quicker than sending it the response

"""Runs and scores groups of episodes, and gathers a step's worth of them."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.data.scoring import RewardFailed, Scorer
from jaxrl.data.types import Problem, Response
from jaxrl.losses import is_informative
from jaxrl.rollout.draws import Draws, problem_of
from jaxrl.rollout.episodes import single_turn
from jaxrl.rollout.types import Attempt, Episode, Group, Sampler, Sampling, Trajectory


@dataclass(frozen=True)
class GroupRunner:
    sampler: Sampler
    scorer: Scorer
    tokenizer: Any
    sampling: Sampling
    samples: int
    episode: Episode = single_turn

    async def run(self, draws: Iterable[tuple[int, Problem]], key: tuple[int, ...]) -> list[Group]:
        """Each response is scored as it finishes, while the others are still being sampled."""
        draws = list(draws)
        attempts = await asyncio.gather(
            *(
                self._score(
                    problem, self.sampler.start(self.episode(self.sampler, problem, self.sampling, (*key, draw, i)))
                )
                for draw, problem in draws
                for i in range(self.samples)
            )
        )
        n = self.samples
        return [Group(draw, problem, tuple(attempts[i * n : (i + 1) * n])) for i, (draw, problem) in enumerate(draws)]

    async def _score(self, problem: Problem, episode: Awaitable[Trajectory]) -> Attempt:
        trajectory = await episode
        last = trajectory.sequences[-1]
        tokens = last.response.tolist()
        text = self.tokenizer.decode(tokens[:-1] if last.finish_reason == "stop" else tokens, skip_special_tokens=False)
        try:
            score = await self.scorer.score(Response(text, tokens, last.finish_reason, problem.answer, problem.row))
        except RewardFailed as error:
            return Attempt(trajectory, text, None, str(error))
        return Attempt(trajectory, text, score)


@dataclass
class Collection:
    """What one step sampled."""

    draws: Draws  # after this step
    kept: list[Group] = field(default_factory=list)
    uniform: list[Group] = field(default_factory=list)  # dropped by dynamic sampling
    failed: list[Group] = field(default_factory=list)  # dropped because a reward failed
    surplus: list[Group] = field(default_factory=list)  # not needed; drawn again in the next step
    refills: int = 0

    @property
    def sampled(self) -> list[Group]:
        return [*self.kept, *self.uniform, *self.failed, *self.surplus]


async def collect(
    runner: GroupRunner, problems: Sequence[Problem], draws: Draws, step: int, config: Config
) -> Collection:
    """Samples until the batch is full or the refills run out. Selection follows draw order, never timing."""
    wanted, dynamic = config.rollout.prompts_per_step, config.algorithm.dynamic_sampling
    out, count = Collection(draws), wanted
    while True:
        taken, out.draws = out.draws.take(count)
        drawn = [(draw, problems[problem_of(draw, len(problems), config.seed, config.data.shuffle)]) for draw in taken]
        for group in await runner.run(drawn, (config.seed, step)):
            if group.errors:
                out.failed.append(_without_routes(group))
            elif dynamic and not is_informative(np.array([score.correct for score in group.scores])):
                out.uniform.append(_without_routes(group))
            elif len(out.kept) < wanted:
                out.kept.append(group)
            else:
                out.surplus.append(_without_routes(group))
        shortfall = wanted - len(out.kept)
        if not shortfall or out.refills == config.algorithm.max_refills:
            out.draws = out.draws.give_back([group.draw for group in out.surplus])
            return out
        out.refills += 1
        count = 2 * shortfall if dynamic else shortfall


def _without_routes(group: Group) -> Group:
    """A group that is only logged need not hold hundreds of bytes for each token."""
    attempts = []
    for attempt in group.attempts:
        sequences = tuple(replace(sequence, routes=None) for sequence in attempt.trajectory.sequences)
        attempts.append(replace(attempt, trajectory=Trajectory(sequences)))
    return replace(group, attempts=tuple(attempts))

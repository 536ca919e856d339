"""Runs and scores groups of episodes."""

import asyncio
import sys
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any

from jaxrl.data.text import text_of
from jaxrl.data.types import Problem
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response
from jaxrl.rollout.episodes import single_turn
from jaxrl.rollout.turns import Chat, Turns
from jaxrl.rollout.types import Attempt, Episode, Group, Trajectory
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling


@dataclass(frozen=True)
class GroupRunner:
    sampler: Sampler
    scorer: Scorer
    chat: Chat
    sampling: Sampling
    samples: int
    episode: Episode = single_turn
    concurrency: int = sys.maxsize  # the reward's

    async def run(self, draws: Iterable[tuple[int, Problem]], key: tuple[int, ...]) -> list[Group]:
        """Each response is scored as it finishes, while the others are still being sampled."""
        draws, slots = list(draws), asyncio.Semaphore(self.concurrency)
        results = await _all(
            self._finish(problem, self._start(problem, (*key, draw, i)), slots)
            for draw, problem in draws
            for i in range(self.samples)
        )
        groups = []
        for i, (draw, problem) in enumerate(draws):
            own = results[i * self.samples : (i + 1) * self.samples]
            attempts = tuple(result for result in own if isinstance(result, Attempt))
            groups.append(Group(draw, problem, attempts, tuple(result for result in own if isinstance(result, str))))
        return groups

    def _start(self, problem: Problem, key: tuple[int, ...]) -> Awaitable[Trajectory]:
        return self.sampler.start(self.episode(Turns(self.sampler, self.sampling, key, self.chat), problem))

    async def _finish(
        self, problem: Problem, episode: Awaitable[Trajectory], slots: asyncio.Semaphore
    ) -> Attempt | str:
        """An episode that fails gives only the reason."""
        try:
            trajectory = await episode
        except EpisodeFailed as error:
            return str(error)
        # A list of ids takes ten times the memory of an array, so a response gets one only when its turn has come.
        async with slots:
            return await self._score(problem, trajectory)

    async def _score(self, problem: Problem, trajectory: Trajectory) -> Attempt:
        last = trajectory.sequences[-1]
        tokens = last.response if trajectory.shown is None else trajectory.shown
        text = text_of(self.chat.tokenizer, tokens[:-1] if last.finish_reason == "stop" else tokens)
        response = Response(text, tokens.tolist(), last.finish_reason, problem.answer, problem.row)
        try:
            score = await self.scorer.score(response)
        except RewardFailed as error:
            return Attempt(trajectory, text, None, str(error))
        return Attempt(trajectory, text, score)


async def _all(jobs: Iterable[Any]) -> list[Any]:
    """Like `gather`, but the first error ends the other jobs."""
    tasks = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

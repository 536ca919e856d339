"""Runs and scores groups of episodes."""

import asyncio
import sys
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from jaxrl.data.text import text_of
from jaxrl.data.types import Problem
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes.single_turn import single_turn
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Attempt, Episode, Group, Trajectory
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling

T = TypeVar("T")


class EpisodeTimedOut(EpisodeFailed):
    """An episode ran past `rollout.episode_timeout`."""


@dataclass(frozen=True)
class GroupRunner:
    """Runs `samples` episodes for each problem, and scores them."""

    sampler: Sampler
    scorer: Scorer
    chat: Chat
    sampling: Sampling
    samples: int
    episode: Episode = single_turn
    concurrency: int = sys.maxsize  # most responses being scored at once
    timeout: float = 0  # seconds for an episode; 0 for no limit
    most_timed: int = sys.maxsize  # episodes on the clock at once, so that a long queue does not use up their time

    async def run(self, draws: Iterable[tuple[int, Problem]], key: tuple[int, ...]) -> list[Group]:
        """Returns a group for each draw and its problem. `key` is the seed and the step, for the random numbers.

        Each response is scored as it finishes, while the others are still being sampled.
        """
        draws = list(draws)
        scoring = asyncio.Semaphore(self.concurrency)
        running = asyncio.Semaphore(self.most_timed if self.timeout else sys.maxsize)
        results = await _gather_or_cancel(
            self._attempt(problem, (*key, draw, sample), running, scoring)
            for draw, problem in draws
            for sample in range(self.samples)
        )
        groups = []
        for i, (draw, problem) in enumerate(draws):
            outcomes = results[i * self.samples : (i + 1) * self.samples]
            attempts = tuple(result for result in outcomes if isinstance(result, Attempt))
            failures = tuple(str(result) for result in outcomes if isinstance(result, EpisodeFailed))
            timeouts = sum(isinstance(result, EpisodeTimedOut) for result in outcomes)
            groups.append(Group(draw, problem, attempts, failures, timeouts))
        return groups

    async def _attempt(
        self, problem: Problem, key: tuple[int, ...], running: asyncio.Semaphore, scoring: asyncio.Semaphore
    ) -> Attempt | EpisodeFailed:
        try:
            async with running:
                with Turns(self.sampler, self.sampling, key, self.chat) as turns:
                    trajectory = await self._within_timeout(self.episode(turns, problem))
        except EpisodeFailed as error:
            return error.with_traceback(None)  # A traceback would keep the episode's sequences alive.
        # A list of ids takes ten times the memory of an array, so the reward's input is built only when needed.
        async with scoring:
            return await self._score(problem, trajectory)

    async def _within_timeout(self, episode: Awaitable[Trajectory]) -> Trajectory:
        if not self.timeout:
            return await episode
        # Not `asyncio.wait_for`, which would wait for ever on an episode that ignores being cancelled.
        task = asyncio.ensure_future(episode)
        try:
            finished, _ = await asyncio.wait([task], timeout=self.timeout)
        finally:
            task.cancel()
        if not finished:
            raise EpisodeTimedOut(f"the episode did not end in {self.timeout:g} s (rollout.episode_timeout)")
        return task.result()

    async def _score(self, problem: Problem, trajectory: Trajectory) -> Attempt:
        last = trajectory.sequences[-1]
        tokens = last.response if trajectory.shown is None else trajectory.shown
        text = text_of(self.chat.tokenizer, tokens[:-1] if last.ends_with_stop_token else tokens)
        response = Response(text, tokens.tolist(), last.finish_reason, problem.answer, problem.row)
        try:
            score = await self.scorer.score(response)
        except RewardFailed as error:
            return Attempt(trajectory, text, None, str(error))
        return Attempt(trajectory, text, score)


async def _gather_or_cancel(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

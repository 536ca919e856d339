"""Runs and scores groups of episodes."""

import asyncio
import copy
import functools
import logging
import sys
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from jaxrl.config import RewardConfig
from jaxrl.data.text import decoder_of, text_of
from jaxrl.data.types import Problem
from jaxrl.rewards.encoded import EncodedResponse, Encoding
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes.single_turn import single_turn
from jaxrl.rollout.transcript import episode_messages, text_without_tool_results
from jaxrl.rollout.turn_rewards import count_turns, in_order_of_sequences
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Attempt, Episode, Group, Trajectory
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling

T = TypeVar("T")

_say_once = functools.cache(logging.getLogger("jaxrl").info)


class EpisodeTimedOut(EpisodeFailed):
    """An episode ran past `rollout.episode_timeout`."""


class _Played(NamedTuple):
    """An episode that has ended, and has not been scored."""

    problem: Problem  # its own copy
    trajectory: Trajectory
    draw: int
    sample: int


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
        scoring = asyncio.Semaphore(self.concurrency)
        running = asyncio.Semaphore(self.most_timed if self.timeout else sys.maxsize)
        return await _gather_or_cancel(self._group(draw, problem, key, running, scoring) for draw, problem in draws)

    async def _group(
        self, draw: int, problem: Problem, key: tuple[int, ...], running: asyncio.Semaphore, scoring: asyncio.Semaphore
    ) -> Group:
        async def attempt(sample: int) -> Attempt | _Played | EpisodeFailed:
            played = await self._play(problem, (*key, draw, sample), running)
            if isinstance(played, EpisodeFailed) or self.scorer.needs_group:
                return played
            (scored,) = await self._score([played], scoring)
            return scored

        outcomes = await _gather_or_cancel(map(attempt, range(self.samples)))
        attempts = [outcome for outcome in outcomes if isinstance(outcome, Attempt)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, EpisodeFailed)]
        if waiting := [outcome for outcome in outcomes if isinstance(outcome, _Played)]:
            attempts = await self._score(waiting, scoring)
        timeouts = sum(isinstance(failure, EpisodeTimedOut) for failure in failures)
        return Group(draw, problem, tuple(attempts), tuple(map(str, failures)), timeouts)

    async def _play(
        self, problem: Problem, key: tuple[int, ...], running: asyncio.Semaphore
    ) -> _Played | EpisodeFailed:
        try:
            async with running:
                if self.episode is not single_turn:  # An episode may write to its row, for its own reward to read.
                    problem = replace(problem, row=copy.deepcopy(problem.row), messages=copy.deepcopy(problem.messages))
                with Turns(self.sampler, self.sampling, key, self.chat) as turns:
                    trajectory = await self._within_timeout(self.episode(turns, problem))
        except EpisodeFailed as error:
            return error.with_traceback(None)  # A traceback would keep the episode's sequences alive.
        if trajectory.sequences[0].prompt_messages:
            trajectory = replace(trajectory, prompt=list(trajectory.sequences[0].prompt_messages))
        if trajectory.prompt is not None:
            problem = replace(problem, messages=trajectory.prompt)
        return _Played(problem, trajectory, draw=key[-2], sample=key[-1])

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

    async def _score(self, played: list[_Played], scoring: asyncio.Semaphore) -> list[Attempt]:
        """Scores one episode, or all of a group's."""
        # A list of ids takes ten times the memory of an array, so the reward's input is built only when needed.
        async with scoring:
            responses = [self._response(each) for each in played]
            scores: Sequence[Score | None]
            try:
                given = await self._scores(responses)
                scores = [self._with_ordered_turn_rewards(*pair) for pair in zip(given, played, strict=True)]
                error = ""
            except RewardFailed as failure:
                scores = [None] * len(played)
                error = str(failure)
        return [
            Attempt(each.trajectory, response.text, score, error, response.messages[len(each.problem.messages) :])
            for each, response, score in zip(played, responses, scores, strict=True)
        ]

    def _response(self, played: _Played) -> Response:
        problem, trajectory, draw, sample = played
        last = trajectory.sequences[-1]
        tokens = last.response if trajectory.shown is None else trajectory.shown
        text_ids = len(tokens) - last.ends_with_stop_token
        blank = Response(
            "",
            [],
            last.finish_reason,
            problem.answer,
            problem.row,
            messages=problem.messages,
            group=draw,
            sample=sample,
            task=problem.task,
            episode_score=trajectory.score,
            text_without_tools=text_without_tool_results(last, self.chat) if trajectory.shown is None else None,
        )
        own_messages = functools.partial(episode_messages, trajectory, chat=self.chat, tools=problem.tools)
        decoder = decoder_of(self.chat.tokenizer)
        if decoder and len(trajectory.sequences) == 1 and not last.replies:
            call_mark = self.chat.tool_format.mark if self.chat.tool_format else ""
            return EncodedResponse.of(blank, Encoding(tokens, text_ids, call_mark), decoder, own_messages)
        text = text_of(self.chat.tokenizer, tokens[:text_ids])
        return replace(blank, text=text, tokens=tokens.tolist(), messages=[*problem.messages, *own_messages(text)])

    async def _scores(self, responses: list[Response]) -> list[Score]:
        own = [response.episode_score for response in responses if response.episode_score]
        if len(own) == len(responses) and not self.scorer.uses_episode_score:
            if self.scorer.name != RewardConfig().name:
                _say_once(f"The episode returns its own reward, so {self.scorer.name} is not called.")
            return own
        if self.scorer.needs_answer and not responses[0].answer:
            raise RewardFailed("the episode returned no reward, and the problem has no label. Set data.answer_key")
        if self.scorer.needs_group:
            return await self.scorer.score_group(responses)
        return [await self.scorer.score(responses[0])]

    def _with_ordered_turn_rewards(self, score: Score, played: _Played) -> Score:
        # A greedy evaluation may not tell the model's tokens from the given ones.
        if not score.turn_rewards or not self.sampling.temperature:
            return score
        if len(score.turn_rewards) != (turns := count_turns(played.trajectory)):
            raise RewardFailed(f"`turn_rewards` has {len(score.turn_rewards)} number(s) for {turns} turn(s)")
        return replace(score, turn_rewards=in_order_of_sequences(score.turn_rewards, played.trajectory))


@dataclass(frozen=True)
class TaskRunners:
    """Runs each problem with the episode and the reward of its task."""

    sampler: Sampler
    runners: Mapping[str, GroupRunner]  # by task

    async def run(self, draws: Iterable[tuple[int, Problem]], key: tuple[int, ...]) -> list[Group]:
        """As `GroupRunner.run`."""
        draws = list(draws)
        tasks = dict.fromkeys(problem.task for _, problem in draws)
        of_tasks = await _gather_or_cancel(
            self.runners[task].run([(draw, problem) for draw, problem in draws if problem.task == task], key)
            for task in tasks
        )
        groups = {group.draw: group for own in of_tasks for group in own}
        return [groups[draw] for draw, _ in draws]


async def _gather_or_cancel(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the other jobs."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()

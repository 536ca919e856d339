"""Plays a text environment with `reset` and `step`. docs/environments.md describes it for users."""

import asyncio
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from jaxrl.config.values import FunctionSpec, function_name
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped, UserError
from jaxrl.rewards.types import Score
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.environments import forms
from jaxrl.rollout.environments.instance import Instance
from jaxrl.rollout.episodes.failures import failing_the_episode
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory
from jaxrl.samplers.types import EpisodeFailed
from jaxrl.user_code import load_function

_ARGUMENTS = ("make", "max_turns", "max_turn_tokens")
_DEFAULT_MAX_TURNS = 10


@dataclass(frozen=True)
class _Player:
    """The episode: it makes an environment, plays it in one sequence, and closes it."""

    spec: FunctionSpec
    make: Callable[..., object]
    max_turns: int
    max_turn_tokens: int | None
    max_prompt_tokens: int
    open_slots: asyncio.Semaphore  # for environments
    call_slots: asyncio.Semaphore  # for their plain calls

    async def __call__(self, sampler: Turns, problem: Problem) -> Trajectory:
        async with self.open_slots:
            instance = Instance(self.call_slots)
            with failing_the_episode(self._origin):
                try:
                    trajectory = await self._play(instance, sampler, problem)
                except (Exception, asyncio.CancelledError):
                    with suppress(EpisodeFailed):  # The first error is the one to report.
                        await instance.close()
                    raise
                await instance.close()
        return trajectory

    async def _play(self, instance: Instance, sampler: Turns, problem: Problem) -> Trajectory:
        await instance.make(self.make, problem.row, self._origin)
        try:
            return await self._take_turns(instance, sampler)
        except forms.WrongForm as error:
            raise Stopped(f"Error: the environment from {function_name(self.spec)} {error}.") from None

    async def _take_turns(self, instance: Instance, sampler: Turns) -> Trajectory:
        messages = await forms.reset(instance, _group_seed(sampler))
        prompt = sampler.prompt_tokens(messages)
        if len(prompt) > self.max_prompt_tokens:
            raise EpisodeFailed(
                f"the environment's first observation makes a prompt of {len(prompt):,} tokens, but "
                f"data.max_prompt_tokens is {self.max_prompt_tokens:,}"
            )
        sequence = await sampler.generate(prompt, self.max_turn_tokens)
        rewards = []
        while True:
            # A turn that was cut off is an action too, so that each of the model's turns has a reward.
            step = await forms.step(instance, sampler.last_turn(sequence))
            rewards.append(step.reward)
            if not step.observation or len(rewards) == self.max_turns:
                break
            sequence = await sampler.reply(sequence, step.observation, self.max_turn_tokens)
            if sequence.budget_spent:
                break
        score = Score(math.fsum(rewards), step.is_success, {"turns": float(len(rewards))}, tuple(rewards))
        return Trajectory((sequence,), score=score, prompt=messages)

    @property
    def _origin(self) -> FunctionSpec:
        """What tells the file whose line an error names."""
        return self.spec.__init__ if isinstance(self.spec, type) else self.spec  # type: ignore[misc]


def _group_seed(sampler: Turns) -> int:
    """A seed that a group's episodes share, so that their rewards differ by the model's play and not by luck.

    It has 31 bits, which every library takes.
    """
    *group, _sample = sampler.key
    return int(np.random.SeedSequence(group).generate_state(1)[0] >> 1)


class Environment(EpisodeKind):
    returns_reward = True

    def load(self, *, evaluating: bool = False) -> Episode:
        rollout = self.config.rollout
        if unknown := sorted(rollout.episode_args.keys() - set(_ARGUMENTS)):
            raise UserError(
                f"The episode `environment` takes {', '.join(_ARGUMENTS)} in rollout.episode_args; got `{unknown[0]}`."
            )
        spec = self._spec()
        # An evaluation starts all its episodes at once, unless they are timed.
        is_unbounded = evaluating and not rollout.episode_timeout
        most_open = rollout.prompts_per_step * rollout.samples_per_prompt if is_unbounded else sys.maxsize
        return _Player(
            spec=spec,
            make=_load_maker(spec),
            max_turns=self._count("max_turns") or _DEFAULT_MAX_TURNS,
            max_turn_tokens=self._count("max_turn_tokens"),
            max_prompt_tokens=self.config.data.max_prompt_tokens,
            open_slots=asyncio.Semaphore(most_open),
            call_slots=asyncio.Semaphore(rollout.tool_threads),
        )

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        """Bounds the sequences by `data.max_prompt_tokens`, not `prompt`, since the environment writes the prompt."""
        response = self.max_new_tokens(evaluating=evaluating)
        longest = self.config.data.max_prompt_tokens + response
        return Limits(prompt=longest - 1, sequence=longest, sequences=1, budget=response)

    def check_chat(self, chat: Chat) -> None:
        if self._count("max_turns") != 1:
            chat.check_second_turn()

    def _spec(self) -> FunctionSpec:
        spec = self.config.rollout.episode_args.get("make")
        if not isinstance(spec, str) and not callable(spec):
            raise UserError(
                "The episode `environment` needs `make` in rollout.episode_args: a callable or file.py:function that "
                f"takes a row of the data and returns an environment; got {spec!r:.80}."
            )
        return spec

    def _count(self, name: str) -> int | None:
        value = self.config.rollout.episode_args.get(name)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
            raise UserError(f"`{name}` in rollout.episode_args must be a whole number, at least 1; got {value!r:.80}.")
        return int(value)


def _load_maker(spec: FunctionSpec) -> Callable[..., object]:
    make = load_function(spec)
    try:
        # A ValueError means that it is not written in Python, and has no signature to check.
        with suppress(ValueError):
            inspect.signature(make).bind(None)
    except TypeError as error:
        raise UserError(f"Cannot call {function_name(spec)} with a row of the data: {error}.") from None
    return make

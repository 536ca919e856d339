"""What passes between episodes and the trainer. Token ids travel the whole way."""

import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, SupportsFloat

import numpy as np

from jaxrl.data.types import Message, Problem
from jaxrl.errors import UserError
from jaxrl.rewards.types import Score
from jaxrl.rollout.turns import Turns
from jaxrl.samplers.types import Sequence


class Limits(NamedTuple):
    """The most that an episode can produce."""

    prompt: int  # tokens in the prompt of one request
    sequence: int  # tokens in a prompt and its response
    sequences: int  # in one trajectory
    budget: int  # response tokens in one trajectory


@dataclass(frozen=True)
class Trajectory:
    """The result of one episode. It gets one reward, however many sequences it holds."""

    sequences: tuple[Sequence, ...]
    shown: np.ndarray | None = None  # the tokens that the reward sees, if not the last response
    score: Score | None = None  # if the episode knows it
    prompt: list[Message] | None = None  # what the model was shown in place of the problem's messages

    @property
    def length(self) -> int:
        """The number of response tokens."""
        return sum(len(sequence.response) for sequence in self.sequences)

    @property
    def versions(self) -> tuple[int, int]:
        """The oldest and the newest version of the weights that sampled it."""
        oldest = min(int(sequence.versions[0]) for sequence in self.sequences)
        newest = max(int(sequence.versions[-1]) for sequence in self.sequences)
        return oldest, newest

    @property
    def truncated(self) -> bool:
        return self.sequences[-1].finish_reason == "length"


Episode = Callable[[Turns, Problem], Awaitable[Trajectory]]


@dataclass(frozen=True)
class Attempt:
    """A trajectory after its reward. `score` is None, and `error` says why, if the reward failed."""

    trajectory: Trajectory
    text: str  # what the reward saw
    score: Score | None
    error: str = ""
    messages: list[Message] = field(default_factory=list)  # those after the prompt


@dataclass(frozen=True)
class Group:
    """The attempts at one problem, which advantages compare. docs/api.md lists what a user's own loop may rely on."""

    draw: int  # its place in the run's order of problems
    problem: Problem
    attempts: tuple[Attempt, ...]
    failures: tuple[str, ...] = ()  # why each of its other episodes gave no trajectory
    timeouts: int = 0  # how many of those ran past `rollout.episode_timeout`

    @property
    def scores(self) -> list[Score]:
        return [attempt.score for attempt in self.attempts if attempt.score is not None]

    @property
    def errors(self) -> list[str]:
        """Why the reward failed, for each attempt where it did."""
        return [attempt.error for attempt in self.attempts if attempt.score is None]

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(attempt.text for attempt in self.attempts)

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(attempt.trajectory.length for attempt in self.attempts)

    @property
    def rewards(self) -> tuple[float, ...]:
        return tuple(score.reward for score in self.scores)

    @property
    def correct(self) -> tuple[bool, ...]:
        return tuple(score.correct for score in self.scores)

    def with_rewards(self, rewards: Iterable[SupportsFloat]) -> "Group":
        """Returns a copy with a new reward for each response. Which responses count as correct does not change."""
        try:
            numbers = [float(reward) for reward in rewards]
        except (TypeError, ValueError) as error:
            raise UserError(f"with_rewards takes a number for each response: {error}.") from None
        if len(numbers) != len(self.attempts):
            raise UserError(f"with_rewards got {len(numbers)} rewards for a group of {len(self.attempts)} responses.")
        if not all(map(math.isfinite, numbers)):
            raise UserError(f"with_rewards takes finite numbers; got {numbers}.")
        attempts = tuple(
            replace(attempt, score=replace(score, reward=reward))
            for attempt, score, reward in zip(self.attempts, self.scores, numbers, strict=True)
        )
        return replace(self, attempts=attempts)

    def without_routes(self) -> "Group":
        """Returns a copy for the log, which need not hold hundreds of bytes of expert routes for each token."""
        attempts = []
        for attempt in self.attempts:
            sequences = tuple(replace(sequence, routes=None) for sequence in attempt.trajectory.sequences)
            attempts.append(replace(attempt, trajectory=replace(attempt.trajectory, sequences=sequences)))
        return replace(self, attempts=tuple(attempts))

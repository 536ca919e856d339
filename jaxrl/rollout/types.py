"""What passes between episodes and the trainer. Token ids travel the whole way."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.data.types import Problem
from jaxrl.rewards.types import Score
from jaxrl.samplers.types import Sequence


@dataclass(frozen=True)
class Trajectory:
    """One attempt at a problem. It gets one reward, however many sequences it holds."""

    sequences: tuple[Sequence, ...]
    shown: np.ndarray | None = None  # the tokens that the reward sees, if not the last response

    @property
    def length(self) -> int:
        return sum(len(sequence.response) for sequence in self.sequences)

    @property
    def versions(self) -> tuple[int, int]:
        """The oldest and the newest."""
        return min(int(s.versions[0]) for s in self.sequences), max(int(s.versions[-1]) for s in self.sequences)

    @property
    def truncated(self) -> bool:
        return self.sequences[-1].finish_reason == "length"


@dataclass(frozen=True)
class Attempt:
    """A trajectory after its reward. `score` is None, and `error` says why, if the reward failed."""

    trajectory: Trajectory
    text: str
    score: Score | None
    error: str = ""


@dataclass(frozen=True)
class Group:
    draw: int
    problem: Problem
    attempts: tuple[Attempt, ...]
    failures: tuple[str, ...] = ()  # why each of its other episodes gave no trajectory
    timeouts: int = 0  # how many of those ran past `rollout.episode_timeout`

    @property
    def scores(self) -> list[Score]:
        return [attempt.score for attempt in self.attempts if attempt.score is not None]

    @property
    def errors(self) -> list[str]:
        return [attempt.error for attempt in self.attempts if attempt.score is None]


# Takes a `Turns` and a problem.
Episode = Callable[[Any, Problem], Coroutine[Any, Any, Trajectory]]

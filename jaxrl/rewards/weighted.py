"""The `weighted` reward: a weighted sum of other rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from jaxrl.config import RewardConfig
from jaxrl.config.fields import setting
from jaxrl.data.types import Row
from jaxrl.errors import UserError
from jaxrl.rewards.arguments import read_arguments, read_entry
from jaxrl.rewards.grader import Grader, RewardFailed, gather_or_cancel
from jaxrl.rewards.types import Response, Score

_RESERVED = ("reward", "correct", "turn_rewards", "error")  # `jaxrl grade` prints the parts beside these.


@dataclass(frozen=True)
class _Arguments:
    parts: dict[str, object] = setting({}, "Rewards by the names to log them under. Each may have a `weight`.")
    correct: str | list | tuple | None = setting(None, "The parts that must be correct; unset, the heaviest.")


class Weighted(Grader):
    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        arguments = read_arguments(_Arguments, config)
        self._parts = {name: inner[f"parts.{name}"] for name in arguments.parts}
        self._weights = {name: _read_weight(name, entry) for name, entry in arguments.parts.items()}
        self._deciding = _read_deciding(arguments.correct, self._weights)
        self.needs_answer = any(part.needs_answer for part in inner.values())

    @staticmethod
    def inner_rewards(config: RewardConfig) -> dict[str, RewardConfig]:
        parts = read_arguments(_Arguments, config, required=["parts"]).parts
        for name in parts:
            if not isinstance(name, str) or not name or name in _RESERVED:
                raise UserError(f"A part of `weighted` cannot be called {name!r}.")
        return {
            f"parts.{name}": read_entry(entry, config, f"parts.{name}", own_keys=["weight"])
            for name, entry in parts.items()
        }

    def check_row(self, row: Row) -> None:
        for part in self._parts.values():
            part.check_row(row)

    async def score_all(self, responses: Sequence[Response]) -> list[Score]:
        by_part = await gather_or_cancel(part.score_all(responses) for part in self._parts.values())
        return [self._sum(dict(zip(self._parts, scores, strict=True))) for scores in zip(*by_part, strict=True)]

    def _sum(self, scores: Mapping[str, Score]) -> Score:
        reward = sum(self._weights[name] * score.reward for name, score in scores.items())
        if not math.isfinite(reward):
            raise RewardFailed(f"weighted: the sum is {reward}")
        parts = {}
        for name, score in scores.items():
            parts[name] = score.reward
            parts |= {f"{name}/{key}": value for key, value in score.parts.items()}
        correct = all(scores[name].correct for name in self._deciding)
        return Score(reward, correct, parts, self._sum_turns(scores))

    def _sum_turns(self, scores: Mapping[str, Score]) -> tuple[float, ...]:
        weighted = {
            name: [self._weights[name] * reward for reward in score.turn_rewards]
            for name, score in scores.items()
            if score.turn_rewards
        }
        if len(set(map(len, weighted.values()))) > 1:
            counts = ", ".join(f"{len(rewards)} from `{name}`" for name, rewards in weighted.items())
            raise RewardFailed(f"weighted: the parts give different numbers of turn_rewards: {counts}")
        return tuple(map(sum, zip(*weighted.values(), strict=True)))


def _read_weight(name: str, entry: object) -> float:
    weight = entry.get("weight", 1) if isinstance(entry, Mapping) else 1
    if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
        raise UserError(f"parts.{name}.weight must be a finite number; got {weight!r:.60}.")
    return float(weight)


def _read_deciding(correct: str | Sequence[str] | None, weights: Mapping[str, float]) -> Sequence[str]:
    """The parts that decide `correct`. The default goes by weight, since tools may reorder the keys of JSON."""
    if correct is None:
        return [name for name, weight in weights.items() if weight == max(weights.values())]
    names = [correct] if isinstance(correct, str) else correct
    if not names or not all(isinstance(name, str) and name in weights for name in names):
        raise UserError(f"weighted's correct must name some of its parts ({', '.join(weights)}); got {correct!r:.60}.")
    return names

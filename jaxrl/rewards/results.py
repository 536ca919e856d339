"""Checks what a reward function returned."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from jaxrl.rewards.types import Score


def to_score(result: object) -> Score:
    """Takes a number, or a dict with `reward` or `turn_rewards`. Raises ValueError for anything else."""
    fields: dict[object, Any] = dict(result) if isinstance(result, Mapping) else {"reward": result}
    turn_rewards: tuple[float, ...] = ()
    if isinstance(turns := fields.get("turn_rewards"), list | tuple) or getattr(turns, "ndim", 0) == 1:
        turn_rewards = tuple(_finite("turn_rewards", value) for value in fields.pop("turn_rewards"))
        fields.setdefault("reward", sum(turn_rewards))
    if "reward" not in fields:
        raise ValueError(f"the result has no `reward` key: {result!r:.100}")
    numbers = {str(key): _finite(key, value) for key, value in fields.items()}
    reward = numbers.pop("reward")
    correct = numbers.pop("correct", reward > 0)
    if correct not in (0, 1):
        raise ValueError(f"`correct` must be true or false; got {correct}")
    return Score(reward, bool(correct), numbers, turn_rewards)


def to_scores(results: object, count: int) -> list[Score]:
    """Takes a list or an array with a result for each of `count` responses. Raises ValueError for anything else."""
    items = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(items, list | tuple) or len(items) != count:
        raise ValueError(f"a group of {count} needs a list of {count} results; got {results!r:.100}")
    return [to_score(item) for item in items]


def _finite(key: object, value: object) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise ValueError(f"`{key}` must be a finite number; got {value!r:.100}")
    return float(value)

"""Checks what a reward function returned."""

import math
from collections.abc import Mapping
from typing import SupportsFloat

from jaxrl.rewards.types import Score


def to_score(result: object) -> Score:
    """Takes a number, or a dict with `reward`. Raises ValueError for anything else."""
    fields = result if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in fields:
        raise ValueError(f"the result has no `reward` key: {result!r:.100}")
    numbers = {}
    for key, value in fields.items():
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"`{key}` must be a finite number; got {value!r:.100}")
        numbers[str(key)] = float(value)
    reward = numbers.pop("reward")
    correct = numbers.pop("correct", reward > 0)
    if correct not in (0, 1):
        raise ValueError(f"`correct` must be true or false; got {correct}")
    return Score(reward, bool(correct), numbers)

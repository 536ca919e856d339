"""What passes between the data layer and the rest of the trainer."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Problem:
    index: int  # Row number in the source, from 0.
    tokens: np.ndarray  # The rendered prompt: int32, at least one token.
    answer: str
    row: dict[str, Any]  # The whole source row.


@dataclass(frozen=True)
class Response:
    """What a reward function gets."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop", or "length" when the response was cut off.
    answer: str
    row: dict[str, Any]


@dataclass(frozen=True)
class Score:
    reward: float
    correct: bool
    parts: dict[str, float]

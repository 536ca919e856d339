"""What a reward function gets and gives."""

from dataclasses import dataclass
from typing import Any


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

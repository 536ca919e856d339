"""What a reward function gets and gives."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Response:
    """What a reward function gets: one response, with its problem's label and row."""

    text: str  # Without the prompt, as are the tokens.
    tokens: list[int]
    finish_reason: str  # "stop", or "length" when the response was cut off.
    answer: str  # The label; empty if there is none.
    row: dict[str, Any]  # The whole source row, whose types only the user knows.


@dataclass(frozen=True)
class Score:
    """A reward function's result, once checked."""

    reward: float  # What training maximises.
    correct: bool  # What accuracy and dynamic sampling count.
    parts: dict[str, float]  # Other numbers, to be logged.

"""A reward function, what it gets and what it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from jaxrl.data.types import Message


@dataclass(frozen=True)
class Score:
    """A reward function's result, once checked."""

    reward: float  # What training maximises.
    correct: bool  # What accuracy and dynamic sampling count.
    parts: dict[str, float]  # Other numbers, to be logged.
    turn_rewards: tuple[float, ...] = ()  # The share of `reward` that each of the model's turns earned, if it is known.


@dataclass(frozen=True)
class Response:
    """What a reward function gets: one response, with its problem's label and row."""

    text: str  # Without the prompt, as are the tokens.
    tokens: list[int]
    finish_reason: str  # "stop", or "length" when the response was cut off.
    answer: str  # The label; empty if there is none.
    row: dict[str, Any]  # The whole source row, whose types only the user knows.
    messages: list[Message] = field(default_factory=list)  # The prompt's, and then the episode's.
    group: int = 0  # The same for all responses of a group: its draw.
    sample: int = 0  # Its place in the group.
    task: str = ""
    episode_score: Score | None = None  # What the episode itself returned, if anything.
    text_without_tools: str | None = None  # If `text` has tools' results.

    @property
    def graded_text(self) -> str:
        """What the built-in rewards read. A tool that returns the answer must not earn the model its reward."""
        return self.text if self.text_without_tools is None else self.text_without_tools


Subject = Response | list[Response]  # of one call. A reward over a group gets a list,
Scored = Score | list[Score]  # and gives one.


@dataclass(frozen=True)
class Reward:
    """A reward function, ready to call."""

    function: Callable[..., object]
    arguments: Mapping[str, object] = field(default_factory=dict)
    file: Path | None = None  # whose lines an error names
    reads_only_text: bool = False  # No list of tokens or of messages is then made for it.


class Runner(Protocol):
    """Calls one reward, in this process or in workers. Use it from one event loop."""

    async def call(self, response: Subject, timeout: float) -> Scored:
        """One attempt. Raises TimeoutError, BlockedLoop, or an error that describes the reward's."""

    async def close(self) -> None: ...

"""What a row teaches, before and after it is tokenised."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.data.types import Message, ToolSchema

Span = tuple[int, int]  # from its start to before its end
DropCause = Literal["too_long", "nothing_to_learn", "template_error", "filtered"]


@dataclass(frozen=True)
class Conversation:
    """Messages, for the chat template to render."""

    messages: list[Message]
    tools: list[ToolSchema]
    trained: list[int]  # the positions of the messages to learn
    has_prompt_settings: bool = False  # `data.system_prompt` and `data.prompt_template` are in it already


@dataclass(frozen=True)
class Continuation:
    """A prompt that a template has already rendered, and the text that is to follow it."""

    prompt: str
    response: str


class SavedSequence(NamedTuple):
    """Token ids that a run saved."""

    tokens: bytes  # little-endian int32
    trained: list[Span]


Content = Conversation | Continuation | list[SavedSequence]


class Skipped(NamedTuple):
    """Stands for a row that is left out as it is read. `reason` completes `3 rows ...`."""

    reason: str


class Demonstration(NamedTuple):
    number: int  # of its row in the source, from 0
    place: str
    content: Content


class MarkedTokens(NamedTuple):
    """A sequence, and which of its tokens are in the loss. The first never is."""

    tokens: Int[np.ndarray, " tokens"]
    trained: Bool[np.ndarray, " tokens"]


@dataclass(frozen=True, eq=False)
class Example:
    """A tokenised row. It has several sequences if its template rewrites earlier turns, and none if it is dropped."""

    index: int  # of its row in the source, from 0
    place: str
    sequences: tuple[MarkedTokens, ...] = ()
    dropped: DropCause | None = None
    error: str = ""

    @property
    def length(self) -> int:
        return sum(len(sequence.tokens) for sequence in self.sequences)

    @property
    def trained_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.trained)) for sequence in self.sequences)


def spans_of(mask: Bool[np.ndarray, " tokens"]) -> list[Span]:
    """The stretches where `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))

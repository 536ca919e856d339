"""What a supervised run saves and shows of its examples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.data.supervised.types import Example
from jaxrl.data.text import text_of
from jaxrl.telemetry.metrics import Response

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

_SAVED_OF_A_STEP = 4  # Saving all would only copy the data.
_SHOWN_CHARS = 3000


def step_records(
    examples: Sequence[Example], first_draw: int, tokenizer: "PreTrainedTokenizerBase", step: int
) -> list[Response]:
    """The lines of a step's file in `trajectories/`: its first few trained examples, and all that were dropped."""
    trained: list[Response] = []
    dropped: list[Response] = []
    for draw, example in enumerate(examples, first_draw):
        labels = {"step": step, "draw": draw}
        if example.dropped:
            record = {"status": f"dropped_{example.dropped}", "row": example.index, "place": example.place}
            dropped.append(labels | record | ({"error": example.error} if example.error else {}))
        elif len(trained) < _SAVED_OF_A_STEP:
            trained.append({**labels, "status": "trained", **example_record(example, tokenizer)})
    return trained + dropped


def example_record(example: Example, tokenizer: "PreTrainedTokenizerBase") -> Response:
    """The texts are of the last sequence. `spans` is `response`, cut where it leaves the loss or enters it again."""
    prompt, *spans = _spans(example, tokenizer)
    return {
        "row": example.index,
        "place": example.place,
        "length": example.length,
        "trained_tokens": example.trained_tokens,
        "prompt": prompt,
        "response": "".join(spans),
        "spans": spans,
    }


def marked_text(example: Example, tokenizer: "PreTrainedTokenizerBase") -> str:
    """The example's last sequence, with [[ and ]] around what is in the loss. The middle of a long one is left out."""
    text = "".join(f"[[{span}]]" if number % 2 else span for number, span in enumerate(_spans(example, tokenizer)))
    if len(text) <= _SHOWN_CHARS:
        return text
    return f"{text[: _SHOWN_CHARS // 2]}\n[...]\n{text[-_SHOWN_CHARS // 2 :]}"


def _spans(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """The last sequence's text outside the loss and in it, by turns."""
    tokens, trained = example.sequences[-1]
    return [text_of(tokenizer, part) for part in np.split(tokens, np.flatnonzero(np.diff(trained)) + 1)]

"""A run's saved responses as data: what `trajectories/` keeps for that, and how it is read back."""

import functools
import hashlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np

from jaxrl.config.values import DataSource
from jaxrl.data.conversations import read_conversation
from jaxrl.data.supervised.rows import NOTHING_TO_LEARN, read_tools, trained_turns
from jaxrl.data.supervised.types import (
    Content,
    Continuation,
    Conversation,
    MarkedTokens,
    SavedSequence,
    Skipped,
    spans_of,
)
from jaxrl.data.types import Row
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase


def token_fields(sequences: Iterable[MarkedTokens], tokenizer: "PreTrainedTokenizerBase") -> dict[str, object]:
    """What `rollout.save_tokens` adds to a response's record."""
    tokens = [{"ids": sequence.tokens.tolist(), "written": spans_of(sequence.trained)} for sequence in sequences]
    return {"tokens": tokens, "tokenizer": _vocabulary_digest(tokenizer)}


def files_of_run(source: DataSource) -> DataSource:
    """The pattern of a run's saved responses, if `source` is a run's folder. Any other source stays as it is."""
    if not isinstance(source, str) or not ("://" not in source or source.startswith("gs://")):
        return source
    try:
        fs, folder = fsspec.url_to_fs(source)
        is_run = fs.isfile(f"{folder}/config.json") and fs.exists(f"{folder}/trajectories")
    except Exception:  # The reader of files says what is wrong.
        return source
    return f"{source.rstrip('/')}/trajectories/step_*.jsonl" if is_run else source


def is_saved_response(row: Row) -> bool:
    return all(key in row for key in ("draw", "row", "sample", "prompt"))


def read_saved_response(
    row: Row, place: str, min_reward: float | None, tokenizer: "PreTrainedTokenizerBase"
) -> Content | Skipped:
    """Takes the most exact form that the record allows: its token ids, else its messages, else its rendered text."""
    reward = row.get("reward")
    if not isinstance(reward, int | float):
        return Skipped("with no reward")
    if min_reward is None and not row.get("correct"):
        return Skipped("that are not correct")
    if min_reward is not None and not reward >= min_reward:
        return Skipped(f"with a reward below sft.min_reward={min_reward:g}")
    if row.get("finish_reason") == "length":
        return Skipped("that were cut off")
    if row.get("tokens") and row.get("tokenizer") == _vocabulary_digest(tokenizer):
        return _read_tokens(row["tokens"], place)
    has_turns = bool(row.get("messages"))
    has_prompt_messages = bool(row.get("prompt_messages"))
    if (row.get("sequences") and not has_turns) or (has_turns and not has_prompt_messages):
        return Skipped("with several turns or chunks, which need the token ids of rollout.save_tokens")
    response = row.get("response")
    if not isinstance(response, str) or not (has_turns or response.strip()):
        return NOTHING_TO_LEARN
    if not has_prompt_messages:
        return Continuation(str(row["prompt"]), response)
    prompt = read_conversation(row, "prompt_messages", place)
    turns = read_conversation(row, "messages", place) if has_turns else [{"role": "assistant", "content": response}]
    trained = [position for position in trained_turns(prompt + turns, place) if position >= len(prompt)]
    if not trained:
        return NOTHING_TO_LEARN
    return Conversation(prompt + turns, read_tools(row, place), trained, has_prompt_settings=True)


def _read_tokens(saved: Any, place: str) -> list[SavedSequence]:
    try:
        return [
            SavedSequence(
                np.array(sequence["ids"], "<i4").tobytes(),
                [(int(start), int(end)) for start, end in sequence["written"]],
            )
            for sequence in saved
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{place}: `tokens` is not as rollout.save_tokens writes it.") from None


@functools.lru_cache(maxsize=1)
def _vocabulary_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

"""Checks what a row's text becomes once it is tokenised."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from jaxrl.data.control_tokens import control_tokens, is_rendered
from jaxrl.data.types import Message
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    import re

    from transformers import PreTrainedTokenizerBase


class TokenChecks:
    """`vocab_size` is the number of rows in the model's embedding table, or None where there is no model."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int | None) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def refuse_unknown(self, tokens: Sequence[int], place: str) -> None:
        """JAX would look such an id up without an error, and get another token's embedding or NaN."""
        if self._vocab_size is None or max(tokens, default=0) < self._vocab_size:
            return
        token = next(int(token) for token in tokens if token >= self._vocab_size)
        raise UserError(
            f"{place}: the token {self._tokenizer.convert_ids_to_tokens(token)!r} has id {token}, but the model has "
            f"embeddings for only {self._vocab_size:,} tokens. Use the model's own tokenizer, or grow the table with "
            "transformers' resize_token_embeddings."
        )

    def spelled_special(self, messages: Iterable[Message]) -> str | None:
        """The first special token that the messages spell. Text that a chat template has rendered is meant to."""
        for message in messages:
            calls = (str(call) for call in message.get("tool_calls", ()))
            for text in (message["content"], *calls):
                if (found := self._special_tokens.search(text)) and not is_rendered(text):
                    return found[0]
        return None

    @cached_property
    def _special_tokens(self) -> "re.Pattern[str]":
        return control_tokens(self._tokenizer)

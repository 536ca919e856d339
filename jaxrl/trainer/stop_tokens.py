"""The tokens that end a response, for a run and for its export."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.config import DataConfig
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")

_SAID = "jaxrl-said"
_ASKED = "jaxrl-asked"
# Each ends a turn that calls tools, in place of the usual end of a turn: in gpt-oss, Gemma 4, GLM-4.5 and Llama 3.
_AFTER_CALLS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")
_MARKER = re.compile(r"<[^\s<>]+>")  # as control tokens are spelled


def find_stop_tokens(
    tokenizer: "PreTrainedTokenizerBase",
    vocab: int,
    own: Iterable[int],
    data: Iterable[DataConfig],
    extra: Iterable[str],
) -> tuple[int, ...]:
    """The model's `own` end tokens, the tokenizer's, the end of a turn in each template of `data`, and `extra`.

    `vocab` is the number of rows in the model's embedding table.
    """
    named = {*own, tokenizer.eos_token_id} - {None}
    ids = {token for token in named if 0 <= token < vocab}
    ids |= {_given_token(tokenizer, vocab, str(token)) for token in extra}
    for settings in data:
        for closing in _closings(tokenizer, settings) if settings.chat else ():
            ids |= _control_token(tokenizer, vocab, closing, ids)
    if named and not ids:
        raise UserError(
            f"The model's end token has the id {max(named)}, but its embedding table has {vocab} rows, so no "
            "response could end. Grow the table, or name another token in rollout.stop_tokens."
        )
    return tuple(sorted(ids))


def _given_token(tokenizer: "PreTrainedTokenizerBase", vocab: int, token: str) -> int:
    ids = [int(token)] if token.isdecimal() else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise UserError(f"rollout.stop_tokens: {token!r} is not one token of this model.")
    if ids[0] >= vocab:
        raise UserError(f"rollout.stop_tokens: {token!r} is not one token of this model, whose ids end at {vocab - 1}.")
    return ids[0]


def _closings(tokenizer: "PreTrainedTokenizerBase", settings: DataConfig) -> list[str]:
    """What a template writes after the model's turn: as the last one, before another of the user's, and after calls."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAID}]
    closings = []
    with suppress(Exception):  # A template can raise anything. If prompts fail too, loading them says so.
        template = Path(settings.chat_template).read_text("utf-8-sig") if settings.chat_template else None
        source = template or str(tokenizer.chat_template)
        closings += [token for token in _AFTER_CALLS if token in source and token in tokenizer.get_added_vocab()]
        conversations = [chat, [*chat, {"role": "user", "content": _ASKED}]]
        if "<|return|>" in source:  # gpt-oss's `<|end|>` closes earlier turns, but also the reasoning within a turn.
            conversations.pop()
        for messages in conversations:
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **settings.template_args
            )
            closings.append(text.partition(_SAID)[2].partition(_ASKED)[0].strip())
    return list(dict.fromkeys(closings))


def _control_token(tokenizer: "PreTrainedTokenizerBase", vocab: int, closing: str, known: set[int]) -> set[int]:
    """The control token that `closing` starts with, if it does."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if closing.startswith(token.content)]
    marker = _MARKER.match(closing)
    text = max(added, key=len, default=marker[0] if marker else "")
    if not text:
        return set()
    token = tokenizer.get_vocab().get(text)
    if token is None:
        if known.isdisjoint(tokenizer.encode(closing, add_special_tokens=False)):
            log.warning(
                "The chat template ends a turn with %s, which is no token of this tokenizer, so responses may run on "
                "to their limit. Use the template that the model was trained with.",
                text,
            )
        return set()
    if token >= vocab:
        raise UserError(
            f"The chat template ends a turn with {text} (id {token}), but the model's embedding table has only "
            f"{vocab} rows. Grow it with transformers' resize_token_embeddings, or use another template."
        )
    return {token}

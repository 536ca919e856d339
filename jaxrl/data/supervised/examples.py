"""Tokenises demonstrations into examples, and surveys a source before training starts."""

import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool

from jaxrl.data.supervised.store import Demonstrations, RowTally
from jaxrl.data.supervised.turns import MarkedText, TurnMarker
from jaxrl.data.supervised.types import Conversation, Demonstration, Example, MarkedTokens, SavedSequence, Span
from jaxrl.data.token_checks import TokenChecks
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")

_ROWS_AT_ONCE = 128  # enough for the tokenizer's threads; its results take some hundred bytes for each token
_MAX_CHARS_PER_TOKEN = 256  # Longer text is dropped without the cost of tokenising it.
_MANY_SEQUENCES = 2  # in a row, on average
# A survey takes at most these, which is a few seconds' work.
_SURVEYED_ROWS = 10_000
_SURVEYED_BYTES = 8_000_000


@dataclass(frozen=True)
class Survey:
    """What some or all of a source's rows are like as tokens."""

    longest: int  # no sequence that is trained on can be longer
    sequences: int  # in an example, on average and rounded up
    first: Example


class ExampleMaker:
    """Drops an example that has a sequence of more than `max_tokens`, the limit that `limit_name` speaks of."""

    def __init__(
        self, marker: TurnMarker, tokenizer: "PreTrainedTokenizerBase", vocab: int, max_tokens: int, limit_name: str
    ) -> None:
        if not tokenizer.is_fast:
            raise UserError("Fine-tuning needs a tokenizer that gives offsets: one with a tokenizer.json.")
        self.tokenizer = tokenizer
        self.marker = marker
        self._checks = TokenChecks(tokenizer, vocab)
        self._max_tokens = max_tokens
        self.reasons = {
            "too_long": f"longer than {limit_name}",
            "nothing_to_learn": "with no token to learn",
            "template_error": "that could not be rendered",
        }

    def make(self, source: Demonstrations, positions: Sequence[int]) -> list[Example]:
        """An example for each position, even for those that are dropped."""
        examples: list[Example] = []
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            examples += self._make([source[position] for position in positions[start : start + _ROWS_AT_ONCE]])
        return examples

    def survey(self, source: Demonstrations) -> Survey:
        """Tokenises a small source whole, or else evenly spaced rows. Logs what it finds, and refuses any error."""
        count = min(len(source), _SURVEYED_ROWS, math.ceil(len(source) * _SURVEYED_BYTES / source.size))
        positions = [number * len(source) // count for number in range(count)]
        examples = self.make(source, positions)
        dropped = RowTally(source.name)
        for example in examples:
            if example.error:
                raise UserError(example.error)
            if example.dropped:
                dropped.add(self.reasons[example.dropped], example.place)
        rows = "its rows" if count == len(source) else f"a sample of {count:,} rows"
        kept = [example for example in examples if not example.dropped]
        if not kept:
            raise UserError(f"{source.name}: none of {rows} is left after dropping {' and '.join(dropped.lines())}.")
        for line in dropped.lines():
            log.warning(f"{source.name}: of {rows}, {line} will be dropped.")
        self._warn_of_special_tokens(source, positions)
        longest = max(len(sequence.tokens) for example in kept for sequence in example.sequences)
        sequences = fmean(len(example.sequences) for example in kept)
        length = fmean(example.length for example in kept)
        trained = fmean(example.trained_tokens for example in kept)
        log.info(
            f"{source.name}: in {rows}, the mean is {length:,.0f} tokens, {trained:,.0f} of them in the loss; "
            f"the longest sequence has {longest:,}."
        )
        if sequences > _MANY_SEQUENCES:
            repeated = sum(example.length for example in kept) / sum(len(each.sequences[-1].tokens) for each in kept)
            log.warning(
                f"The prompts rewrite earlier turns, so a row of {source.name} is {sequences:.1f} sequences, with "
                f"{repeated:.1f} times the tokens. A data.chat_template that keeps earlier turns avoids that."
            )
        elif sequences > 1:
            log.info(f"The prompts rewrite earlier turns, so a row of {source.name} is {sequences:.2f} sequences.")
        return Survey(longest if count == len(source) else self._max_tokens, math.ceil(sequences), kept[0])

    def _make(self, demonstrations: list[Demonstration]) -> Iterator[Example]:
        marked = list(map(self._mark, demonstrations))
        texts = [each.text for found in marked if isinstance(found, list) for each in found]
        encodings = iter(self._encode(texts))
        for demonstration, found in zip(demonstrations, marked, strict=True):
            if isinstance(found, Example):
                yield found
            else:
                yield self._example(demonstration, [self._tokens(next(encodings), each) for each in found])

    def _mark(self, demonstration: Demonstration) -> list[MarkedText] | Example:
        """The texts to tokenise, or the example itself if there are none."""
        number, place, content = demonstration
        if isinstance(content, list):
            return self._example(demonstration, list(map(_saved_tokens, content)))
        if isinstance(content, Conversation) and content.trained[-1] >= self._max_tokens:  # in messages alone
            return Example(number, place, dropped="too_long")
        try:
            texts = self.marker.mark(content, place)
        except UserError as error:
            return Example(number, place, dropped="template_error", error=str(error))
        if any(len(each.text) > self._max_tokens * _MAX_CHARS_PER_TOKEN for each in texts):
            return Example(number, place, dropped="too_long")
        return texts

    def _encode(self, texts: list[str]) -> list["Encoding"]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings

    def _tokens(self, whole: "Encoding", marked: MarkedText) -> MarkedTokens:
        """Where a token would span the start of a turn, the two sides are tokenised apart, as they are in sampling."""
        ids = whole.ids
        trained = _mask(whole, marked.trained)
        if cuts := [start for start, _ in marked.trained if start and not _has_boundary(whole, start)]:
            starts = [0, *cuts]
            pieces = self._encode([marked.text[start:end] for start, end in pairwise([*starts, None])])
            apart = [token for piece in pieces for token in piece.ids]
            if self.tokenizer.decode(apart) == self.tokenizer.decode(ids):  # Some start each text with a space.
                ids = apart
                shifted = ([(start - by, end - by) for start, end in marked.trained] for by in starts)
                trained = np.concatenate(list(map(_mask, pieces, shifted)))
        tokens = np.array(self.marker.renderer.with_one_bos(ids), np.int32)
        # BOS tokens may have come or gone at the start. The first token is no target.
        trained = np.concatenate([[False], trained])[-len(tokens) :]
        trained[0] = False
        return MarkedTokens(tokens, trained)

    def _example(self, demonstration: Demonstration, sequences: list[MarkedTokens]) -> Example:
        number, place, _ = demonstration
        useful = tuple(sequence for sequence in sequences if sequence.trained.any())
        if not useful:
            return Example(number, place, dropped="nothing_to_learn")
        if any(len(sequence.tokens) > self._max_tokens for sequence in useful):
            return Example(number, place, dropped="too_long")
        try:
            for sequence in useful:
                self._checks.refuse_unknown([int(sequence.tokens.max())], place)
        except UserError as error:
            return Example(number, place, dropped="template_error", error=str(error))
        return Example(number, place, useful)

    def _warn_of_special_tokens(self, source: Demonstrations, positions: list[int]) -> None:
        for _, place, content in map(source.__getitem__, positions):
            if isinstance(content, Conversation) and (token := self._checks.spelled_special(content.messages)):
                log.warning(f"{place}: a message spells {token}, which is read as that special token.")
                return


def _mask(encoding: "Encoding", spans: list[Span]) -> Bool[np.ndarray, " tokens"]:
    """A token is in the loss if any of its characters is."""
    trained = np.zeros(len(encoding), bool)
    for start, end in spans:
        after = bisect_left(range(len(encoding)), end, key=lambda token: _characters(encoding, token)[0])
        trained[_tokens_before(encoding, start) : after] = True
    return trained


def _has_boundary(encoding: "Encoding", character: int) -> bool:
    count = _tokens_before(encoding, character)
    return count > 0 and _characters(encoding, count - 1)[1] == character


def _tokens_before(encoding: "Encoding", character: int) -> int:
    return bisect_right(range(len(encoding)), character, key=lambda token: _characters(encoding, token)[1])


def _characters(encoding: "Encoding", token: int) -> Span:
    """Asking for every token's would take longer than the tokenising."""
    return encoding.token_to_chars(token) or (0, 0)


def _saved_tokens(saved: SavedSequence) -> MarkedTokens:
    tokens = np.frombuffer(saved.tokens, "<i4").astype(np.int32)
    trained = np.zeros(len(tokens), bool)
    for start, end in saved.trained:
        trained[max(1, start) : end] = True
    return MarkedTokens(tokens, trained)

"""Decodes token ids to text, fast enough for the millions of tokens in a step."""

import functools
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A byte-level vocabulary spells each printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, 256))
_ALPHABET = frozenset(map(chr, _BYTE_OF))


def text_of(tokenizer: "PreTrainedTokenizerBase", tokens: np.ndarray) -> str:
    """The same text as `tokenizer.decode(tokens)`, but from a table of each token's bytes where that is possible."""
    table = _byte_table(tokenizer)
    if table is None:
        return tokenizer.decode(tokens.tolist())
    pieces = table.take(tokens, mode="clip").tolist()
    # A model may stop within a character. The tokenizer, too, replaces what is left of it.
    return "".join(pieces).encode("latin-1").decode(errors="replace")


@functools.lru_cache(maxsize=4)  # A run has several tokenizer objects.
def _byte_table(tokenizer: "PreTrainedTokenizerBase") -> np.ndarray | None:
    """Each id's bytes, as Latin-1 since strings join faster. None if the tokenizer does more than join bytes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.decoder).__name__ != "ByteLevel":
        return None
    spaced = backend.encode("a .", add_special_tokens=False).ids
    if tokenizer.decode(spaced) != backend.decode(spaced):  # it tidies the spaces before punctuation
        return None
    vocab = backend.get_vocab()
    # A model's vocabulary can be larger than its tokenizer's. Those ids have no text, like the last entry here.
    table = np.full(max(vocab.values()) + 2, "", object)
    for token_id in vocab.values():
        token = backend.id_to_token(token_id)
        if _ALPHABET.issuperset(token):
            table[token_id] = token.translate(_BYTE_OF)
        else:  # an added token, which is spelled as plain text
            table[token_id] = token.encode().decode("latin-1")
    return table

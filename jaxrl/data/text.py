"""The text of token ids, fast enough for the millions of tokens in a step."""

import functools
from typing import Any

import numpy as np

# A byte-level vocabulary spells each printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256))
_ALPHABET = frozenset(map(chr, _BYTE_OF))


def text_of(tokenizer: Any, tokens: np.ndarray) -> str:
    """Equals `tokenizer.decode(tokens)`, which works out every token's bytes each time that it meets it."""
    table = _byte_table(tokenizer)
    if table is None:
        return tokenizer.decode(tokens.tolist())
    return "".join(table.take(tokens, mode="clip").tolist()).encode("latin-1").decode(errors="replace")


@functools.lru_cache(maxsize=1)
def _byte_table(tokenizer: Any) -> np.ndarray | None:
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
    for i in vocab.values():
        token = backend.id_to_token(i)
        table[i] = token.translate(_BYTE_OF) if _ALPHABET.issuperset(token) else token.encode().decode("latin-1")
    return table

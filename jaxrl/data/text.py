"""Decodes token ids to text, fast enough for the millions of tokens in a step."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

# Gives a tokenizer's text for token ids. It can be pickled, and is far smaller than the tokenizer.
Decoder = Callable[[np.ndarray], str]

# A byte-level vocabulary spells each printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_UNPRINTABLE, 256))
_ALPHABET = frozenset(map(chr, _BYTE_OF))


def text_of(tokenizer: "PreTrainedTokenizerBase", tokens: np.ndarray) -> str:
    """The same text as `tokenizer.decode(tokens)`, but from a table of the vocabulary where that is possible."""
    decoder = decoder_of(tokenizer)
    return decoder(tokens) if decoder else tokenizer.decode(tokens.tolist())


@functools.lru_cache(maxsize=4)  # A run has several tokenizer objects.
def decoder_of(tokenizer: "PreTrainedTokenizerBase") -> Decoder | None:
    """None if transformers does more to the text than the `tokenizers` library does."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.decoder is None:
        return None
    spaced = backend.encode("a .", add_special_tokens=False).ids
    if tokenizer.decode(spaced) != backend.decode(spaced):  # it tidies the spaces before punctuation
        return None
    if type(backend.decoder).__name__ == "ByteLevel":
        return _ByteTable([_bytes_of(piece or "") for piece in _pieces(backend)])
    decoding_classes = [kind for kind in type(tokenizer).__mro__ if vars(kind).keys() & {"decode", "_decode"}]
    if tokenizer.clean_up_tokenization_spaces or decoding_classes[0].__name__ != "TokenizersBackend":
        return None
    return _PieceTable(backend)


class _ByteTable:
    """Joins each token's bytes."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._bytes = np.frombuffer(b"".join(pieces), np.uint8)
        self._lengths = np.array([len(piece) for piece in pieces])
        self._ends = np.cumsum(self._lengths)

    def __call__(self, tokens: np.ndarray) -> str:
        lengths = self._lengths.take(tokens, mode="clip")
        # How far each byte of the text is from its place in the table.
        places = np.repeat(self._ends.take(tokens, mode="clip") - np.cumsum(lengths), lengths)
        places += np.arange(len(places))
        # A model may stop within a character. The tokenizer, too, replaces what is left of it.
        return self._bytes.take(places).tobytes().decode(errors="replace")


class _PieceTable:
    """Gives each token's spelling to the tokenizer's last stage, as for SentencePiece's vocabularies."""

    def __init__(self, backend: "Tokenizer") -> None:
        self._pieces = np.array(_pieces(backend), object)
        self._last_stage = backend.decoder

    def __call__(self, tokens: np.ndarray) -> str:
        pieces = self._pieces.take(tokens, mode="clip").tolist()
        return self._last_stage.decode([piece for piece in pieces if piece is not None])


def _pieces(backend: "Tokenizer") -> list[str | None]:
    """Each id's spelling. A model may have more ids than its tokenizer. Those have none, like the last entry here."""
    return [backend.id_to_token(token_id) for token_id in range(max(backend.get_vocab().values()) + 2)]


def _bytes_of(piece: str) -> bytes:
    if _ALPHABET.issuperset(piece):
        return piece.translate(_BYTE_OF).encode("latin-1")
    return piece.encode()  # an added token, which is spelled as plain text

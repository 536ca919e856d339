"""Reads the rows of a JSON or JSON Lines file, a chunk at a time and with each value as typed.

The standard library's decoder does the parsing. `datasets` would guess types: 025 becomes 25, and 2024-01-01 a time.
The streaming parser ijson gives no line numbers, and refuses NaN and integers of more than 64 bits.
"""

import json
import re
from typing import IO

from jaxrl.data.row_limits import MAX_DEPTH, MAX_ROW_CHARS, is_too_deep, too_deep, too_long
from jaxrl.data.types import PlacedRows
from jaxrl.errors import UserError

_CHUNK_CHARS = 1 << 20
_CUT_WORD_CHARS = 16  # more than the longest word that a chunk's end can cut, which is `-Infinity`
# Between rows there may be space, commas, and the byte-order marks of files that were joined end to end.
_NOT_BETWEEN_ROWS = re.compile(r"[^\s,\ufeff]")
_DECODER = json.JSONDecoder()


def json_rows(file: IO[str], name: str) -> PlacedRows:
    """Yields the file's objects, which follow one another inside an array or outside any."""
    stream = _JsonStream(file)
    in_array = False
    index = 0
    while True:
        character = stream.peek()
        if not character and not in_array:
            return
        if character == ("]" if in_array else "["):
            stream.skip(1)
            in_array = not in_array
            continue
        place = f"{name}, line {stream.line}, row {index}" if in_array else f"{name}, line {stream.line}"
        row, text = stream.decode(place)
        if not isinstance(row, dict):
            raise UserError(f"{place}: a row must be a JSON object; got {text[:60]!r}.")
        # Counting brackets is much faster than walking the row, and clears nearly every row.
        if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(row):
            raise too_deep(place)
        yield place, row
        index += 1


class _JsonStream:
    """A position in a file of JSON values. It holds one chunk of the file, or more for a longer value."""

    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file = file
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        """Skips what lies between rows, and returns the next character. It is empty at the end of the file."""
        while not (found := _NOT_BETWEEN_ROWS.search(self._buffer, self._position)):
            self.skip(self._unread)
            if not self._read_more():
                return ""
        self.skip(found.start() - self._position)
        return found[0]

    def skip(self, characters: int) -> None:
        self.line += self._buffer.count("\n", self._position, self._position + characters)
        self._position += characters

    def decode(self, place: str) -> tuple[object, str]:
        """Reads the next value, and returns it with its text."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _CUT_WORD_CHARS
                if may_be_cut and self._unread >= MAX_ROW_CHARS:
                    raise too_long(place) from None
                if not (may_be_cut and self._read_more()):
                    raise _invalid(error, place) from None
            except RecursionError:
                raise too_deep(place) from None
            except ValueError:  # Python's limit on the digits of an integer
                raise UserError(f"{place}: a number has too many digits. Put quotes around it.") from None
            else:
                text = self._buffer[self._position : end]
                self.skip(len(text))
                return value, text

    @property
    def _unread(self) -> int:
        return len(self._buffer) - self._position

    def _read_more(self) -> bool:
        """Extends the buffer, unless the file has ended. It doubles for a long row, to keep the decoding linear."""
        more = self._file.read(min(max(self._unread, _CHUNK_CHARS), MAX_ROW_CHARS - self._unread))
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return bool(more)


def _invalid(error: json.JSONDecodeError, place: str) -> UserError:
    text = error.doc[error.pos : error.pos + 30]
    found = repr(text) if text else "the end of the file"
    return UserError(f"{place}: not valid JSON ({error.msg.removesuffix(' at')} at {found}).")

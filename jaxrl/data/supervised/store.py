"""Reads a source once, and keeps its demonstrations on disk. Nothing is rendered or tokenised here."""

import hashlib
import json
import logging
import mmap
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from itertools import islice
from typing import TYPE_CHECKING, Literal

from jaxrl.config import Config
from jaxrl.config.values import DataSource
from jaxrl.data.repeats import MAX_EXAMPLES, list_examples
from jaxrl.data.sources import read_rows, source_name
from jaxrl.data.supervised.rows import RowReader
from jaxrl.data.supervised.saved_responses import files_of_run, is_saved_response, read_saved_response
from jaxrl.data.supervised.types import Content, Demonstration, Skipped
from jaxrl.data.types import Row
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")

_ROWS_BETWEEN_LINES = 500_000  # of progress


class Demonstrations:
    """Demonstrations in a memory-mapped temporary file, so that each costs 8 bytes of memory.

    `fingerprint` is a hash of their contents, in order. It is the same for every kind of source.
    """

    def __init__(self, name: str, demonstrations: Iterable[Demonstration]) -> None:
        self.name = name
        self._offsets = array("q", [0])  # where each record starts, and where the last one ends
        digest = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for demonstration in demonstrations:
                digest.update(_as_bytes(demonstration))
                self._offsets.append(self._offsets[-1] + file.write(pickle.dumps(demonstration)))
            file.flush()
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> Demonstration:
        return pickle.loads(self._records[self._offsets[position] : self._offsets[position + 1]])

    @property
    def size(self) -> int:
        """In bytes, which is about that of the text."""
        return self._offsets[-1]


def load_demonstrations(
    source: DataSource,
    split: Literal["train", "test"],
    config: Config,
    tokenizer: "PreTrainedTokenizerBase",
    setting: str,
    most: int | None = None,
) -> Demonstrations:
    """Checks every row, up to the `most` that are wanted, and logs what was kept and left out.

    `split` is the default for data sets and the built-in task. Messages call rows in memory by `setting`.
    """
    name = source_name(source, setting)
    # The keys describe the user's data; the built-in task can still be the other source.
    reader = RowReader() if source == "arithmetic" else RowReader(config.data.prompt_key, config.data.answer_key)
    skipped = RowTally(name)

    def read(row: Row, place: str) -> Content | Skipped:
        if is_saved_response(row):
            return read_saved_response(row, place, config.sft.min_reward, tokenizer)
        if config.sft.min_reward is not None and split == "train":
            raise UserError(f"{place}: sft.min_reward is for the responses that a run has saved, and this is none.")
        return reader.read(row, place)

    def demonstrations() -> Iterator[Demonstration]:
        rows = read_rows(files_of_run(source), split, [*reader.prompt_names, *reader.completion_names], setting)
        for number, (place, row) in enumerate(rows):
            content = read(row, place)
            if isinstance(content, Skipped):
                skipped.add(content.reason, place)
            else:
                yield Demonstration(number, place, content)
            if (number + 1) % _ROWS_BETWEEN_LINES == 0:
                log.info(f"{name}: {number + 1:,} rows so far.")

    try:
        found = Demonstrations(name, islice(demonstrations(), most))
    except OSError as error:  # The source's own errors are UserErrors by now.
        raise UserError(
            f"Cannot keep the rows of {name} in {tempfile.gettempdir()}: {error}. Set TMPDIR to another folder."
        ) from None
    for role, place in reader.odd_roles.items():
        log.warning(f"{place}: the role {role!r:.40} is unknown. Only `assistant` turns after a `user` are learned.")
    if not len(found):
        raise UserError(f"{name}: no row is left after dropping {' and '.join(skipped.lines())}.")
    columns = " and ".join(f"`{column}`" for column in reader.columns_read) or "a run's saved responses"
    log.info(f"{name}: {len(found):,} rows, from {columns}.")
    for line in skipped.lines():
        log.warning(f"{name}: dropped {line}.")
    return found


class RowTally:
    """Counts the rows of a source by reason, with the places of the first few."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, reason: str, place: str) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= MAX_EXAMPLES:
            self._places.setdefault(reason, []).append(place.removeprefix(f"{self._source}, ").replace(", ", " "))

    def lines(self) -> list[str]:
        return [
            f"{count:,} {reason} ({list_examples(self._places[reason], count)})"
            for reason, count in self._counts.items()
        ]


def _as_bytes(demonstration: Demonstration) -> bytes:
    try:
        return json.dumps(demonstration.content, ensure_ascii=False, sort_keys=True, default=_as_json).encode()
    except UnicodeError as error:
        raise UserError(f"{demonstration.place}: the text has half of a Unicode character ({error}).") from None


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return value.hex()
    return vars(value) if is_dataclass(value) else str(value)

"""Reads one step's file of responses."""

import hashlib
import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from etils import epath

from jaxrl.telemetry.chips import MIB
from jaxrl.telemetry.report.run import is_number, parse
from jaxrl.telemetry.report.texts import as_text, counted

FILE_BYTES = 128 * MIB

Item = TypeVar("Item")
# How a problem went: its correct responses and all its responses, or a supervised example's loss.
Result = tuple[int, int] | float | None


class Pile(NamedTuple):
    """Groups of one kind. Each pile gets its turn at the page's room."""

    label: str  # a status, or an evaluation set
    task: str


class Problem(NamedTuple):
    row: str
    prompt: str
    answer: str

    @property
    def digest(self) -> str:
        """Tells prompts apart, however the page shortens them."""
        return _digest(self.prompt)

    @property
    def rank(self) -> str:
        """A random place in a pile, which is the same at every step and in every run."""
        return _digest(self.row)


@dataclass
class Draw:
    """A group's lines, still unparsed, since few groups are kept."""

    pile: Pile
    number: int
    problem: Problem
    lines: list[bytes] = field(default_factory=list)
    correct: int = 0
    loss: float | None = None
    is_example: bool = False  # of a supervised run

    @property
    def result(self) -> Result:
        return self.loss if self.is_example else (self.correct, len(self.lines))

    def add(self, line: bytes, record: dict[str, Any]) -> None:
        self.lines.append(line)
        self.correct += bool(record.get("correct"))
        if is_number(record.get("loss")):
            self.loss = float(f"{record['loss']:.4g}")

    def records(self) -> list[dict[str, Any]]:
        return [parse(line) for line in self.lines]


@dataclass(frozen=True)
class ResponseFile:
    piles: dict[Pile, list[Draw]]  # each in the order of its problems' ranks
    fault: str = ""  # what could not be read


def read_responses(file: epath.Path, *, supervised: bool) -> ResponseFile:
    try:
        with file.open("rb") as stream:
            content = stream.read(FILE_BYTES)
    except FileNotFoundError:
        return ResponseFile({}, "the file was removed while the report was made.")
    assert isinstance(content, bytes)
    draws: dict[tuple[Pile, int], Draw] = {}
    last = None
    damaged = 0
    for line in io.BytesIO(content):
        record = parse(line)
        number = record.get("draw", record.get("row"))  # a held-out example has no draw
        if not isinstance(number, int):
            damaged += bool(line.strip())
            continue
        pile = Pile(str(record.get("status") or record.get("set") or ""), as_text(record.get("task")))
        last = pile, number
        if last not in draws:
            problem = Problem(*(as_text(record.get(key)) for key in Problem._fields))
            draws[last] = Draw(pile, number, problem, is_example=supervised)
        draws[last].add(line, record)
    fault = f"skipped {counted(damaged, 'damaged line')}." if damaged else ""
    if len(content) == FILE_BYTES:
        fault = f"only the first {FILE_BYTES / MIB:g} MiB of the file were read."
        if last:  # the rest of this group may lie past the end
            del draws[last]
    piles = defaultdict(list)
    for draw in draws.values():
        piles[draw.pile].append(draw)
    return ResponseFile({pile: sorted(own, key=lambda draw: draw.problem.rank) for pile, own in piles.items()}, fault)


def in_turn(piles: Iterable[list[Item]]) -> Iterator[Item]:
    """Yields the first of each pile, then the second of each, and so on."""
    return (item for items in itertools.zip_longest(*piles) for item in items if item is not None)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()

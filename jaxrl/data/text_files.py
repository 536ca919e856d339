"""Rows of JSON and CSV files, each value as typed. `datasets` guesses types: 025 becomes 25, 2024-01-01 a time."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import IO, Any

from jaxrl.errors import UserError

MAX_ROW_CHARS = 64_000_000
MAX_JSON_CHARS = 1_000_000_000
MAX_DEPTH = 100
HEADER_LINES = 20

# Where each row is, in words for a message, and the row.
Rows = Iterator[tuple[str, dict[str, Any]]]

_VALUE_START = re.compile(r"\S")
_DECIMAL_COMMA = re.compile(r"-?(?!\d{1,3},\d{3}$)\d+,\d+|-?0,\d+")


def jsonl_rows(file: IO[str], name: str) -> Rows:
    for number, line in enumerate(_lines(file, name), 1):
        for row in _json_objects(line, name, number):
            yield f"{name}, line {number}", row


def json_rows(file: IO[str], name: str) -> Rows:
    """An array of objects, or objects one after another."""
    text = file.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise UserError(f"{name} has more than {MAX_JSON_CHARS:,} characters, the limit for JSON. Save it as JSONL.")
    for index, row in enumerate(_json_objects(text, name, 1)):
        yield f"{name}, row {index}", row


def csv_rows(file: IO[str], name: str, known: Collection[str]) -> Rows:
    """`known` holds lower-case column names, by which the header and its separator are recognised."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(file, name)
    head = list(islice(lines, HEADER_LINES))
    if not head:
        return
    skipped, separator = _find_header(head, known)
    reader = csv.reader(chain(head[skipped:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{name}, line {skipped + 1}"
    try:
        header = [cell.strip() for cell in next(reader)]
        if repeated := [column for column in header if column and header.count(column) > 1]:
            raise UserError(f"{place}: two columns are named `{repeated[0]}`.")
        while True:
            place = f"{name}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if cells != header:  # Files joined end to end repeat it.
                yield place, _csv_row(header, cells, separator, known, place)
    except csv.Error as error:
        raise UserError(f"{place}: not valid CSV ({error}). Check the quotes.") from None


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}, line {number}: longer than the limit of {MAX_ROW_CHARS:,} characters.")
        yield line


def _json_objects(text: str, name: str, first_line: int) -> Iterator[dict[str, Any]]:
    def refuse(position: int, cause: str) -> UserError:
        line = first_line + text.rstrip().count("\n", 0, position)
        return UserError(f"{name}, line {line}: {cause}.")

    too_deep = f"nested deeper than the limit of {MAX_DEPTH} levels"
    decoder, end = json.JSONDecoder(), 0
    while found := _VALUE_START.search(text, end):
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise refuse(start, too_deep) from None
        except ValueError as error:
            raise refuse(getattr(error, "pos", start), f"not valid JSON ({getattr(error, 'msg', error)})") from None
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise refuse(start, f"a row must be a JSON object; got {row!r:.60}")
            if _is_too_deep(row):
                raise refuse(start, too_deep)
            yield row


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def _find_header(head: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and separator that give the most known names; failing that, the first widest line."""

    def merit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([head[choice[0]]], delimiter=choice[1], skipinitialspace=True), [])
        names = {cell.strip().lower() for cell in cells} - {""}
        return len(names.intersection(known)), len(names)

    return max(((line, separator) for line in range(len(head)) for separator in ",\t;|"), key=merit)


def _csv_row(header: list[str], cells: list[str], separator: str, known: Collection[str], place: str) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise UserError(
            f"{place}: {len(cells)} cells under {len(header)} column names. Put quotes around text with {separator!r}."
        )
    row = {column: cell for column, cell in zip(header, chain(cells, [""] * len(header)), strict=False) if column}
    if separator == ";":  # Spreadsheets that separate with semicolons also write decimal commas.
        for column, cell in row.items():
            if column.lower() in known and _DECIMAL_COMMA.fullmatch(cell.strip()):
                raise UserError(
                    f"{place}: `{cell}` in column `{column}` could be a decimal or a list. "
                    f"Write `{cell.replace(',', '.')}` or `{cell.replace(',', ', ')}`."
                )
    return row

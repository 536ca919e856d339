"""Reads the rows of a CSV file with the standard library, so that every cell stays text: 025 is not 25."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice, product, zip_longest
from typing import IO

from jaxrl.data.columns import canonical_name
from jaxrl.data.row_limits import MAX_ROW_CHARS, too_long
from jaxrl.data.types import PlacedRows, Row
from jaxrl.errors import UserError

_HEADER_LINES = 20  # The header is looked for in this many first lines, since a title may come before it.
_SEPARATORS = ",\t;|"
# 3,5 or 1.234,5 or 0,125, but not 1,000, which is a thousand.
_DECIMAL_COMMA = re.compile(r"-?(?!\d{1,3},\d{3}$)\d+(?:[.\s]\d{3})*,\d+|-?0,\d+")


def csv_rows(file: IO[str], name: str, known_columns: Collection[str]) -> PlacedRows:
    """Yields the rows below the header. `known_columns` has canonical names, by which the header is recognised."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(file, name)
    first_lines = list(islice(lines, _HEADER_LINES))
    if not first_lines:
        return
    title_lines, separator = _find_header(first_lines, known_columns)
    records = _records(chain(first_lines[title_lines:], lines), separator, name, title_lines + 1)
    place, cells = next(records)
    header = [cell.strip() for cell in cells]
    _refuse_repeated_columns(header, known_columns, place)
    for place, cells in records:
        if [cell.strip() for cell in cells] == header:  # Files that were joined end to end repeat it.
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(header)} column names. "
                f"Put quotes around text with {separator!r}."
            )
        row: Row = {column: cell for column, cell in zip_longest(header, cells, fillvalue="") if column}
        if separator == ";":  # Spreadsheets that separate with semicolons also write decimal commas.
            _refuse_decimal_commas(row, known_columns, place)
        yield place, row


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")  # Joined files keep their byte-order marks.


def _records(lines: Iterator[str], separator: str, name: str, first_line: int) -> Iterator[tuple[str, list[str]]]:
    """Yields the cells of each record, with the line where it starts. A quoted cell may span lines."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{name}, line {first_line}"
    try:
        for cells in reader:
            yield place, cells
            place = f"{name}, line {first_line + reader.line_num}"
    except csv.Error as error:
        raise UserError(f"{place}: not valid CSV ({error}). Check the quotes.") from None


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The index of the line, and the separator, that give the most known names; failing that, the most names."""

    def count_names(choice: tuple[int, str]) -> tuple[int, int]:
        index, separator = choice
        cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True), [])
        names = set(map(canonical_name, cells)) - {""}
        return len(names.intersection(known_columns)), len(names)

    return max(product(range(len(lines)), _SEPARATORS), key=count_names)


def _refuse_repeated_columns(header: list[str], known_columns: Collection[str], place: str) -> None:
    """Two spellings of one name count as a repeat only for a column that is read, such as `Answer` and `ANSWER`."""
    names = [canonical_name(column) if canonical_name(column) in known_columns else column for column in header]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{place}: two columns are named `{name}`.")


def _refuse_decimal_commas(row: Row, known_columns: Collection[str], place: str) -> None:
    for column, cell in row.items():
        if _DECIMAL_COMMA.fullmatch(str(cell).strip()) and canonical_name(column) in known_columns:
            raise UserError(
                f"{place}: `{cell}` in column `{column}` could be a decimal or a list. "
                "Write a decimal as in 1234.5, and a list as in `3, 5`."
            )

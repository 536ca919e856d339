"""Finds the reader for a data source: files, a data set, the built-in task, or rows in memory."""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import PurePath

import fsspec
from fsspec.utils import infer_compression

from jaxrl.config.values import DataSource
from jaxrl.data.arithmetic import arithmetic_rows
from jaxrl.data.cells import near_bad_byte
from jaxrl.data.columns import canonical_name
from jaxrl.data.csv_files import csv_rows
from jaxrl.data.json_files import json_rows
from jaxrl.data.tables import load_data_set, load_parquet, rows_in_memory, table_rows
from jaxrl.data.types import PlacedRows, Row
from jaxrl.errors import UserError

# [hf:]PATH[:SUBSET][@SPLIT]
_DATA_SET = re.compile(r"(?P<hub>hf:(?!//))?(?P<path>.+?)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>[^@/]+))?", re.DOTALL)
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|gz)$", re.IGNORECASE)


def read_rows(source: DataSource, split: str, known_columns: Collection[str], setting: str = "data") -> PlacedRows:
    """Yields the source's rows that are not blank, and raises UserError if there are none.

    `split` is the default for data sets and the built-in task. `known_columns` names columns that a CSV header may
    have. Messages call rows in memory by `setting`, the key that holds them.
    """
    name = source_name(source, setting)
    if isinstance(source, str):
        rows = _named_rows(source, split, set(map(canonical_name, known_columns)))
    else:
        assert not callable(source), "`jaxrl.data.generated` reads those"
        rows = rows_in_memory(source, name)
    found_a_row = False
    with _naming_errors(name):
        for place, row in rows:
            if not _is_blank(row):
                found_a_row = True
                yield place, row
    if not found_a_row:
        raise UserError(f"{name} has no rows.")


def source_name(source: DataSource, setting: str) -> str:
    """What messages call a source: its own name, or for rows in memory the key of the setting that holds them."""
    return source if isinstance(source, str) else setting


def is_hub_name(path: str) -> bool:
    """Whether this is `owner/name`, and not a mistyped path: one with a file's ending, or in a folder that exists."""
    if not re.fullmatch(r"[\w-]+/[\w.-]+", path):
        return False
    return not _FILE_ENDING.search(path) and not os.path.exists(path.partition("/")[0])


def _is_blank(row: Row) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values())


def _named_rows(source: str, split: str, known_columns: Collection[str]) -> PlacedRows:
    if source == "arithmetic":
        return table_rows(arithmetic_rows(split), source)
    parts = _DATA_SET.fullmatch(os.path.expanduser(source))
    if not parts:
        raise UserError("The name of the data file is empty.")
    is_folder = os.path.isdir(parts["path"]) and not os.path.isfile(source)
    if parts["hub"] or is_hub_name(parts["path"]) or is_folder:
        with _naming_errors(source):
            return table_rows(load_data_set(parts["path"], parts["subset"], parts["split"] or split), source)
    return _rows_of_matching_files(source, known_columns)


def _rows_of_matching_files(source: str, known_columns: Collection[str]) -> PlacedRows:
    fs, pattern = fsspec.url_to_fs(source)
    paths = [pattern] if fs.isfile(pattern) else sorted(filter(fs.isfile, fs.glob(pattern)))
    if not paths:
        raise UserError(f"No file matches {source}.")
    for path in paths:
        name = source if path == pattern else path
        with _naming_errors(name):
            yield from _file_rows(fs, path, name, known_columns)


def _file_rows(fs: fsspec.AbstractFileSystem, path: str, name: str, known_columns: Collection[str]) -> PlacedRows:
    lower_case = PurePath(path.lower())
    compression = infer_compression(lower_case.name)
    suffix = lower_case.with_suffix("").suffix if compression else lower_case.suffix
    if suffix == ".parquet":
        yield from table_rows(load_parquet(fs.unstrip_protocol(glob.escape(path))), name)
        return
    with fs.open(path, "rt", compression=compression, encoding="utf-8-sig") as file:
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from json_rows(file, name)
        elif suffix in (".csv", ".tsv"):
            yield from csv_rows(file, name, known_columns)
        else:
            raise UserError(f"{name}: the name must end in .jsonl, .json, .parquet, .csv or .tsv (or .gz after it).")


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Turns a failure to read into a UserError that names the file or the data set."""
    try:
        yield
    except UserError:
        raise
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text, near {near_bad_byte(error)}. Save it as UTF-8.") from None
    except Exception as error:  # File systems, decompressors, Arrow and the hub share no narrower class.
        cause = " ".join(str(error.__cause__ or error).split())
        raise UserError(f"Cannot read {name}: {cause}") from None

"""Reads the rows of tables: Parquet files and data sets through `datasets`, and rows that are already in memory."""

import contextlib
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

from jaxrl.config.values import RowsInMemory, Table
from jaxrl.data.row_limits import is_too_deep, too_deep
from jaxrl.data.types import PlacedRows
from jaxrl.errors import UserError

_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")


def load_parquet(url: str) -> Table:
    with _quiet_datasets() as datasets:
        return datasets.Dataset.from_parquet(url)


def load_data_set(path: str, subset: str | None, split: str) -> Table:
    """Loads a split of a hub data set, or of a folder that `load_dataset` or `load_from_disk` reads."""
    with _quiet_datasets() as datasets:
        if not any(os.path.isfile(os.path.join(path, file)) for file in _SAVE_TO_DISK_FILES):
            return datasets.load_dataset(path, subset, split=split)
        saved = datasets.load_from_disk(path)
    if not isinstance(saved, dict):
        return saved
    if split not in saved:
        raise ValueError(f"it has no split {split!r}, only {', '.join(saved)}")
    return saved[split]


def table_rows(table: Iterable[object], name: str) -> PlacedRows:
    """Yields each row of a table or a list as a dict, numbered from 0."""
    for index, row in enumerate(table):
        place = f"{name}, row {index}"
        if not isinstance(row, Mapping):
            raise UserError(f"{place}: a row must be a dict; got {row!r:.60}.")
        yield place, dict(row)


def rows_in_memory(rows: RowsInMemory, name: str) -> PlacedRows:
    """Yields the rows of a list or a `Dataset`, and refuses what a file's format would have ruled out."""
    if isinstance(rows, Table) and rows.format["type"] != "custom":  # `custom` is the user's `with_transform`
        rows = rows.with_format(None)  # The formats for NumPy and others round numbers to float32.
    for place, row in table_rows(rows, name):
        for column in row:
            if not isinstance(column, str):
                raise UserError(f"{place}: a column's name must be text; got {column!r:.60}.")
        if is_too_deep(row):
            raise too_deep(place)
        try:
            pickle.dumps(row)
        except Exception as error:  # An object's own pickling can raise anything.
            raise UserError(f"{place}: rows are kept on disk, and this one cannot be pickled ({error}).") from None
        yield place, row


@contextlib.contextmanager
def _quiet_datasets() -> Iterator[ModuleType]:
    import datasets  # This takes seconds, and text files do without it.

    had_progress_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    verbosity = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs each error before raising it.
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_progress_bars:
            datasets.enable_progress_bars()

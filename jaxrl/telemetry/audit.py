"""`jaxrl audit-memory`: would slower polling have missed a trace's peak? The method is RLVRAMBench's."""

import csv
import math
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple, TextIO

from jaxrl.data.columns import canonical_name
from jaxrl.data.sources import read_rows
from jaxrl.errors import UserError

INTERVALS_MS = (20, 50, 100, 200)
_TICK_MS = 10  # between offsets, so every polling time of every case is a whole number of ticks after the first sample
_TICK_NS = _TICK_MS * 10**6
_NEEDED = ("timestamp_ns", "phase", "memory_used_mib")
_IDS = ("experiment_id", "telemetry_pair_id")


class Case(NamedTuple):
    """What polling at one interval and offset would have seen of one trace. The fields are the CSV's columns."""

    experiment_id: str
    telemetry_pair_id: str
    interval_ms: int
    offset_ms: int
    high_frequency_peak_mib: float
    downsampled_peak_mib: float
    peak_underestimate_mib: float
    high_frequency_peak_phase: str
    downsampled_peak_phase: str
    phase_agreement: int


def audit_memory(file: str) -> None:
    """Prints the cases as CSV on standard output, and their summary on standard error."""
    if os.path.isdir(file) or not PurePath(file).suffix:
        in_parts = "://" in file or os.path.isdir(f"{file}/memory")  # The folder may be a copy of a bucket's.
        file = f"{file.rstrip('/')}/{'memory/*.csv' if in_parts else 'memory.csv'}"
    # An unnamed database lies on disk, so a trace of any length and order is sorted in little memory.
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE samples (experiment, pair, time, phase, used)")
        database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", _samples(file))
        ordered = database.execute("SELECT * FROM samples ORDER BY experiment, pair, time, used DESC, rowid")
        cases = [
            case
            for (experiment, pair), samples in groupby(ordered, itemgetter(0, 1))
            for case in _audit(experiment, pair, map(itemgetter(2, 3, 4), samples))
        ]
    _print(sys.stdout, Case._fields, cases)
    columns = ("interval_ms", "cases", "mean_underestimate_mib", "max_underestimate_mib", "phase_agreements")
    _print(sys.stderr, columns, (_summary(interval, cases) for interval in INTERVALS_MS))


def _audit(experiment: str, pair: str, samples: Iterable[tuple[int, str, float]]) -> Iterator[Case]:
    """Yields every case of one trace. `samples` are in order of time, and of falling memory within one time."""
    # For each interval and each of its offsets: the most memory that polling has seen, and in which phase.
    polled = {interval: [(-math.inf, "")] * (interval // _TICK_MS) for interval in INTERVALS_MS}
    peak, peak_phase = -math.inf, ""
    lowest = math.inf
    first_time = last_time = 0
    next_tick = 0
    count = 0
    late = 0  # samples that came well over a tick after the one before
    for time, phase, used in samples:
        if not count:
            first_time = last_time = time
        elif time == last_time:  # another device, which used less
            continue
        count += 1
        if time - last_time > 1.5 * _TICK_NS:
            late += 1
        last_time = time
        lowest = min(lowest, used)
        if used > peak:
            peak, peak_phase = used, phase
        # This is the first sample at or after each of the ticks that have passed since the one before it.
        ticks = range(next_tick, (time - first_time) // _TICK_NS + 1)
        next_tick = ticks.stop
        for by_offset in polled.values():
            for tick in ticks[: len(by_offset)]:
                offset = tick % len(by_offset)
                if used > by_offset[offset][0]:
                    by_offset[offset] = (used, phase)
    if late > count / 2:
        _warn(f"{experiment} has samples over {_TICK_MS} ms apart. Record with telemetry.memory_period_ms={_TICK_MS}.")
    if lowest == peak:
        _warn(f"{experiment} is flat, so it shows nothing. On a GPU, record with XLA_PYTHON_CLIENT_PREALLOCATE=false.")
    for interval, by_offset in polled.items():
        for offset, (most, phase) in enumerate(by_offset):
            seen = most if most >= 0 else math.nan  # the trace ended before this offset
            agrees = int(phase == peak_phase and phase != "")
            offset_ms = offset * _TICK_MS
            yield Case(experiment, pair, interval, offset_ms, peak, seen, peak - seen, peak_phase, phase, agrees)


def _summary(interval: int, cases: list[Case]) -> tuple[int, int, float, float, int]:
    own = [case for case in cases if case.interval_ms == interval]
    missed = [case.peak_underestimate_mib for case in own if not math.isnan(case.peak_underestimate_mib)]
    return interval, len(own), fmean(missed), max(missed), sum(case.phase_agreement for case in own)


def _samples(file: str) -> Iterator[tuple[str, str, int, str, float]]:
    """Yields each row's experiment, pair, time, phase and memory."""
    header = None
    for place, row in read_rows(file, "train", (*_NEEDED, *_IDS, "step", "gpu_index")):
        if row.keys() != header:
            header = row.keys()
            columns = _columns(header, place)
        cells = [row.get(column) for column in columns]
        experiment, pair, time, phase, used = ["" if cell is None else str(cell).strip() for cell in cells]
        experiment = experiment or _trace_name(file, place.rpartition(", ")[0])
        yield experiment, pair, _nanoseconds(time, place), phase.lower(), _mebibytes(used, place)


def _columns(header: Iterable[str], place: str) -> list[str]:
    """Returns how a header spells the two ids and the needed columns. A missing id gives ""."""
    spellings = {canonical_name(name): name for name in header}
    if missing := [name for name in _NEEDED if name not in spellings]:
        raise UserError(f"{place}: no column `{missing[0]}`. A memory trace needs {', '.join(_NEEDED)}.")
    return [spellings.get(name, "") for name in (*_IDS, *_NEEDED)]


def _nanoseconds(text: str, place: str) -> int:
    try:
        value = Decimal(text)
        if 0 <= value < 2**63:
            if int(value.as_tuple().exponent) > 5:
                raise UserError(
                    f"{place}: timestamp_ns `{text}` has been rounded, as by a spreadsheet. Use the original."
                )
            return int(value)
    except InvalidOperation:
        pass
    raise UserError(f"{place}: timestamp_ns must be a number of nanoseconds, in plain digits; got `{text}`.")


def _mebibytes(text: str, place: str) -> float:
    try:
        value = float(text.removesuffix("MiB"))
        if 0 <= value < math.inf:
            return value
    except ValueError:
        pass
    raise UserError(f"{place}: memory_used_mib must be a number, in plain digits such as 33936; got `{text}`.")


@lru_cache(maxsize=1)
def _trace_name(source: str, file: str) -> str:
    """Names a trace after the run that wrote `file`. Other files that match one pattern are parts of one trace."""
    path = PurePath(os.path.abspath(file))
    if path.name.startswith("memory."):
        return path.parent.name
    if path.parent.name == "memory" and path.name.partition(".")[0].isdecimal():
        return path.parent.parent.name
    return PurePath(source.removesuffix(".gz")).stem


def _print(stream: TextIO, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return f"{value:.10g}" if isinstance(value, float) else value


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)

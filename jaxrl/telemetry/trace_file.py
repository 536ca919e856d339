"""Adds rows to a run's `memory.csv`, on a disk or in an object store."""

import time

from etils import epath

HEADER = (
    b"timestamp_ns,step,phase,gpu_index,memory_used_mib,gpu_utilization_pct,"
    b"allocator_used_mib,allocator_peak_mib,host_used_mib\n"
)


class LocalTrace:
    """Appends to `memory.csv` on a disk."""

    seconds_between_writes = 1.0

    def __init__(self, run_dir: epath.Path) -> None:
        self._file = run_dir / "memory.csv"

    def append(self, rows: bytes) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with open(self._file, "a+b") as file:
            # A kill or a full disk may have cut the last row short.
            start = file.seek(max(0, file.tell() - 4096))
            whole = start + file.read().rfind(b"\n") + 1
            file.truncate(whole)
            file.write(rows if whole else HEADER + rows)


class RemoteTrace:
    """Writes numbered parts in `memory/`: objects cannot be appended to, and a week's would take too long to join."""

    seconds_between_writes = 30.0

    def __init__(self, run_dir: epath.Path) -> None:
        self._parts = run_dir / "memory"

    def append(self, rows: bytes) -> None:
        self._parts.mkdir(parents=True, exist_ok=True)
        (self._parts / f"{time.time_ns()}.csv").write_bytes(HEADER + rows)


def trace_in(run_dir: epath.Path) -> LocalTrace | RemoteTrace:
    return RemoteTrace(run_dir) if "://" in str(run_dir) else LocalTrace(run_dir)

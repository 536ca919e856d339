"""Watches the memory of a run, phase by phase. See docs/memory.md."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

import jax
import numpy as np
from etils import epath
from jax._src.distributed import global_state  # a TPU pod renumbers `jax.process_index()`; this is the leader's 0
from jax.experimental import multihost_utils

from jaxrl.telemetry.chips import MARGIN_MIB
from jaxrl.telemetry.gauges import Gauges, Level, Reading
from jaxrl.telemetry.trace_file import trace_in

log = logging.getLogger("jaxrl")

PHASES = (
    "initializing",
    "rollout",
    "reference_logprob",
    "actor_update",
    "weight_sync",
    "validation",
    "checkpoint",
    "idle",
    "unknown",
)
_PEAKS = ("peak_mib", "allocator_peak_mib", "host_peak_mib")
_EXCESS = "excess"  # Used less capacity: the headroom negated, so that it combines by its maximum, as the peaks do.
_MOST_WAITING_ROWS = 100_000  # while storage stalls; then the oldest go
_NOTHING = -(2**31)  # stands for no reading, and loses to any in a maximum


class MemoryMonitor:
    """Polls memory while it is entered. Every host holds one, and host 0 writes the trace, of its own devices."""

    def __init__(self, run_dir: epath.Path, period_ms: float) -> None:
        self.step = 0
        self.phase = "initializing"
        self._gauges = Gauges(jax.local_devices())
        self._period = period_ms / 1000
        self._trace = trace_in(run_dir) if period_ms and global_state.process_id == 0 else None
        self._rows: deque[str] = deque(maxlen=_MOST_WAITING_ROWS)
        self._to_wall_clock = time.time_ns() - time.monotonic_ns()  # fixed, so that setting the clock reorders nothing
        # Held over each reading, so that none is given to a phase that began after it was taken.
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._warned: set[str] = set()
        self._high_water: dict[tuple[str, int], int] = {}  # by kind of peak and device
        self._peaks: dict[tuple[str, str], int] = {}  # by kind of peak and phase, since the last line
        self._worst_excess = _NOTHING

    def __enter__(self) -> "MemoryMonitor":
        self._try("read the memory", self._observe)  # where the high-water marks start from
        if self._period:
            self._threads.append(threading.Thread(target=self._keep_polling, name="memory", daemon=True))
        if self._trace:
            self._threads.append(threading.Thread(target=self._keep_writing, name="memory", daemon=True))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._try("write memory.csv", self._flush)

    def enter(self, step: int, phase: str) -> None:
        """Starts a phase. Call it when the devices have finished the last phase's work."""
        with self._lock:
            if (step, phase) != (self.step, self.phase):
                self._try("read the memory", self._observe)
                self.step = step
                self.phase = phase if phase in PHASES else "unknown"

    def take_metrics(self, phases: Collection[str] = PHASES) -> dict[str, int | str]:
        """Returns the peaks of `phases` since they were last taken, each the largest of any device or host.

        All hosts must call it.
        """
        keys = [(kind, phase) for kind in _PEAKS for phase in PHASES]  # one shape, so that it compiles once
        with self._lock:
            self._try("read the memory", self._observe)
            taken = {key: self._peaks.pop(key) for key in list(self._peaks) if key[1] in phases}
        own_excess = max(taken.get((_EXCESS, phase), _NOTHING) for phase in phases)
        figures = np.array([*(taken.get(key, _NOTHING) for key in keys), own_excess], np.int32)
        if jax.process_count() > 1:
            figures = multihost_utils.process_allgather(figures).max(0)
        *peaks, excess = figures.tolist()
        if excess == _NOTHING:
            return {}
        self._worst_excess = max(self._worst_excess, excess)
        metrics: dict[str, int] = {}
        for (kind, phase), peak in zip(keys, peaks, strict=True):
            if peak != _NOTHING:
                metrics[f"memory/{kind}"] = max(peak, metrics.get(f"memory/{kind}", 0))
                metrics[f"memory/{kind}/{phase}"] = peak
        label = "within_margin" if -self._worst_excess >= MARGIN_MIB else "above_margin"
        return {**metrics, "memory/headroom_mib": -excess, "memory/margin": label}

    def _observe(self, *, thorough: bool = True) -> tuple[list[Reading], Level]:
        """Reads the gauges, and adds what they show to the current phase's peaks."""
        readings, host = self._gauges.read(thorough=thorough)
        self._note_peak("host_peak_mib", 0, host)
        for reading in readings:
            for kind, level in (("peak_mib", reading.device), ("allocator_peak_mib", reading.allocator)):
                if level:
                    peak = self._note_peak(kind, reading.number, level)
                    if level.capacity:
                        key = (_EXCESS, self.phase)
                        self._peaks[key] = max(peak - level.capacity, self._peaks.get(key, _NOTHING))
        return readings, host

    def _note_peak(self, kind: str, number: int, level: Level) -> int:
        """Records and returns the most that this memory is known to have held since its last reading."""
        # A high-water mark that has risen shows a spike between this reading and the last.
        risen = level.high_water > self._high_water.get((kind, number), level.high_water)
        peak = max(level.used, level.high_water) if risen else level.used
        self._high_water[kind, number] = max(level.high_water, self._high_water.get((kind, number), 0))
        self._peaks[kind, self.phase] = max(peak, self._peaks.get((kind, self.phase), 0))
        return peak

    def _keep_polling(self) -> None:
        """Polls on a fixed schedule, and skips the turns that it was too late for."""
        started = time.monotonic()
        # Waiting on the event costs more than sleeping, and is worth it only where closing would be slow.
        wait = time.sleep if self._period <= 0.1 else self._closing.wait
        while True:
            self._try("read the memory", self._poll)
            wait(self._period - (time.monotonic() - started) % self._period)
            if self._closing.is_set():
                return

    def _poll(self) -> None:
        with self._lock:
            when = f"{time.monotonic_ns() + self._to_wall_clock},{self.step},{self.phase}"
            readings, host = self._observe(thorough=False)
        if not self._trace:
            return
        for number, device, allocator, utilization in readings:
            busy = "" if utilization is None else utilization
            allocated = f"{allocator.used},{allocator.high_water}" if allocator else ","
            self._rows.append(f"{when},{number},{device.used},{busy},{allocated},{host.used}\n")

    def _keep_writing(self) -> None:
        while self._trace and not self._closing.wait(self._trace.seconds_between_writes):
            self._try("write memory.csv", self._flush)

    def _flush(self) -> None:
        if self._trace and self._rows:
            rows = [self._rows.popleft() for _ in range(len(self._rows))]
            self._trace.append("".join(rows).encode())

    def _try(self, what: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # a driver or a store that fails here is no reason to lose the run
            if what not in self._warned:
                log.warning("Cannot %s: %s. Training goes on.", what, error)
            self._warned.add(what)

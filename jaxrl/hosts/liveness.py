"""Decides when a host is at fault. It has no thread, socket or clock of its own.

JAX's runtime also ends every process when one stops answering, but later, without a useful message, and not at all
for a host whose Python is stuck.
"""

import threading
from collections.abc import Collection, Iterable
from typing import NamedTuple

TICK_SECONDS = 0.25
_MOST_TICKS_PER_HEARTBEAT = 4


class Fault(NamedTuple):
    host: int
    what: str  # it has done
    has_gone: bool = False  # or else it is still there, but stuck


class Liveness:
    """One host's view of its peers.

    Time is counted in ticks. So a pause of this process, as when a library holds the interpreter's lock, is one tick
    and is not held against the others.
    """

    def __init__(self, peers: Iterable[int], timeout: float) -> None:
        self._limit = f"{timeout:g} s (hosts.timeout)"
        self._most_ticks = timeout / TICK_SECONDS
        self._ticks = 0
        self._ticks_per_heartbeat = max(1, min(_MOST_TICKS_PER_HEARTBEAT, int(self._most_ticks / 4)))
        self._silent_ticks = dict.fromkeys(peers, 0)
        self._joined: set[int] = set()
        self._lock = threading.Lock()  # Commands start and finish in another thread than the one that ticks.
        self._working: set[int] = set()  # on the current command
        self._ticks_since_first_finished: int | None = None

    @property
    def all_joined(self) -> bool:
        return len(self._joined) == len(self._silent_ticks)

    @property
    def heartbeat_is_due(self) -> bool:
        return not self.all_joined or self._ticks % self._ticks_per_heartbeat == 0

    def heard_from(self, host: int) -> None:
        self._joined.add(host)
        self._silent_ticks[host] = 0

    def start_command(self, hosts: Iterable[int]) -> None:
        with self._lock:
            self._working = set(hosts)
            self._ticks_since_first_finished = None

    def finished_command(self, host: int) -> None:
        with self._lock:
            self._working.discard(host)
            self._ticks_since_first_finished = self._ticks_since_first_finished or 0

    def tick(self, unreachable: Collection[int]) -> Fault | None:
        """Returns a host's fault, if there is one."""
        self._ticks += 1
        for host in self._silent_ticks:
            self._silent_ticks[host] += 1
            # Not at once, so that its last messages are read first. They may say why it went.
            if host in unreachable and host in self._joined and self._silent_ticks[host] > 2:
                return Fault(host, "has gone: its connection closed", has_gone=True)
            if self._silent_ticks[host] > self._most_ticks + 1:
                return Fault(host, f"has been silent for {self._limit}")
        with self._lock:
            if not self._working or self._ticks_since_first_finished is None:
                return None
            self._ticks_since_first_finished += 1
            if self._ticks_since_first_finished > self._most_ticks + 4:  # later, so that a silent host is named first
                return Fault(min(self._working), f"has been behind the others for {self._limit}")
        return None

"""Calls a tracker from a thread of its own, so that no outage stops or stalls training."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from jaxrl.errors import UserError
from jaxrl.telemetry.metrics import Line, Response
from jaxrl.telemetry.trackers.types import Tracker

log = logging.getLogger("jaxrl")

START_SECONDS = 10.0  # long enough to hear of a missing login
FINISH_SECONDS = 30.0
RETRY_SECONDS = 120.0  # between attempts to start, and before a call counts as hung
_MOST_WAITING = 10_000  # lines; later ones are dropped


class BackgroundTracker:
    """Starts `tracker` and queues lines for it. All its failures together cost one warning."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends them
        self._error: Exception | None = None
        self._calling_since: float | None = None
        self._warned = False
        self._tried_to_start = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=tracker.name, daemon=True)
        self._thread.start()
        self._tried_to_start.wait(START_SECONDS)
        if isinstance(self._error, UserError):
            self._warned = True  # the error says it all
            self.close()
            raise self._error

    def log(self, line: Line, responses: Sequence[Response]) -> None:
        """Queues a line, and returns at once."""
        if self._calls.qsize() < _MOST_WAITING:
            self._calls.put(partial(self._tracker.log, dict(line), responses))
        since = self._calling_since
        self._warn_once(hung=since is not None and time.monotonic() - since > RETRY_SECONDS)

    def close(self) -> None:
        """Waits up to `FINISH_SECONDS` for the queued lines to go out."""
        self._closing.set()
        self._calls.put(None)
        self._thread.join(FINISH_SECONDS)
        hung = self._thread.is_alive()
        self._warn_once(hung=hung)
        if hung or self._error:
            abandoning = threading.Thread(target=self._tracker.abandon, name=self._tracker.name, daemon=True)
            abandoning.start()
            abandoning.join(1)

    def _serve(self) -> None:
        while not self._try(self._tracker.start):
            if self._closing.wait(RETRY_SECONDS):
                return
        for call in iter(self._calls.get, None):
            self._try(call)
        self._try(self._tracker.finish)

    def _try(self, call: Callable[[], None]) -> bool:
        """Returns whether the call succeeded."""
        self._calling_since = time.monotonic()
        try:
            call()
        except Exception as error:
            self._error = error
            return False
        finally:
            self._calling_since = None
            self._tried_to_start.set()
        return True

    def _warn_once(self, *, hung: bool) -> None:
        if self._warned or not (self._error or hung):
            return
        self._warned = True
        # A `UserError` that came too late to stop the run is quoted without its advice.
        cause = self._error.__cause__ if isinstance(self._error, UserError) else self._error
        what = f"failed ({' '.join(str(cause).split()):.200})" if self._error else "is not answering"
        log.warning(
            "%s %s, so it may lack steps. Training is not affected: metrics.jsonl has them all.",
            self._tracker.name,
            what,
        )

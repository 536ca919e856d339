"""Writes a run's logs in a thread, so that the next step waits for no disk or bucket."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# A step has up to three: its responses, an evaluation's, and its line. Responses hold on to their step's memory.
_MOST_UNFINISHED = 3


class LogWriter:
    """Runs writes in order. Once one has failed, no other is run, and `submit` and `wait` raise its error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "jaxrl-logs")
        self._changed = threading.Condition()
        self._unfinished = 0
        self._error: BaseException | None = None
        self._has_raised = False

    def submit(self, write: Callable[[], None]) -> None:
        """Returns at once, unless the writes have fallen a whole step behind."""
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished < _MOST_UNFINISHED)
            self._raise_any_error()
            self._thread.submit(self._run, write)
            self._unfinished += 1

    def wait(self) -> None:
        """Returns when all that was submitted is written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)
            self._raise_any_error()

    def close(self) -> None:
        """As `wait`, but raises only an error that is news."""
        self._thread.shutdown()
        if not self._has_raised:
            self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._error:
            self._has_raised = True
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            if not self._error:  # A log with a gap would pass for a whole one.
                write()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

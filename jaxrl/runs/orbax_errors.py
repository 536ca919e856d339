"""Makes Orbax report a failure once, and promptly."""

import functools
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from types import TracebackType
from typing import Any


def in_background(start: Callable[[], Any], finish: Callable[[], Any]) -> Future[None]:
    """Orbax logs a failed write at once, but raises it only when all hosts meet, which may be ten minutes later."""
    written, orbax_log = Future[None](), logging.getLogger("absl")

    def settle(error: BaseException | None) -> None:
        with suppress(InvalidStateError):
            written.set_exception(error) if error else written.set_result(None)

    def intercept(record: logging.LogRecord) -> bool:
        if record.exc_info and record.module == "async_checkpointer":
            settle(record.exc_info[1])
        return not record.exc_info

    def watch() -> None:
        try:
            finish()
            settle(None)
        except BaseException as error:
            settle(error)
        orbax_log.removeFilter(intercept)

    orbax_log.addFilter(intercept)
    start()
    threading.Thread(target=watch, name="checkpoint", daemon=True).start()
    return written


@functools.cache
def silence_echoes() -> None:
    """Orbax raises the first array's failure and closes its event loop. Each other array then prints a traceback."""
    report = sys.unraisablehook

    def unless_echo(event: Any) -> None:
        if not (_in_orbax(event.exc_traceback) or str(event.exc_value) == "Event loop is closed"):
            report(event)

    sys.unraisablehook = unless_echo
    logging.getLogger("asyncio").addFilter(lambda record: not (record.exc_info and _in_orbax(record.exc_info[2])))


def _in_orbax(trace: TracebackType | None) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in traceback.walk_tb(trace))

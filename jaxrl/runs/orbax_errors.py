"""Hides the tracebacks that Orbax prints beside an error that it also raises, so that a failure gives one message.

Orbax has no option for either kind. It logs a failed write in each thread that the error passes through. And it raises
the first failure among an item's arrays and closes its event loop, after which each other array's task complains.
"""

import functools
import logging
import sys
import traceback
from types import TracebackType


@functools.cache
def hide_repeated_tracebacks() -> None:
    """Filters those tracebacks for the rest of the process, since garbage collection may print them at any time."""
    report = sys.unraisablehook

    def report_unless_repeated(event: "sys.UnraisableHookArgs") -> None:
        if not (_passes_through_orbax(event.exc_traceback) or str(event.exc_value) == "Event loop is closed"):
            report(event)

    def is_not_repeated(record: logging.LogRecord) -> bool:
        return not (record.exc_info and _passes_through_orbax(record.exc_info[2]))

    sys.unraisablehook = report_unless_repeated
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_not_repeated)


def _passes_through_orbax(trace: TracebackType | None) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in traceback.walk_tb(trace))

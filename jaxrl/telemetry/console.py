"""Sends jaxrl's log to the terminal."""

import logging
import os


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        return prefix + super().format(record)


def log_to_stderr() -> None:
    """Prints progress and warnings on standard error, in place of any other handler."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it advises installing torch
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("jaxrl")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def log_unless_configured() -> None:
    """Calls `log_to_stderr`, unless the user has set up jaxrl's log, or a root log that shows progress.

    A root handler alone proves nothing: importing Orbax adds one, which shows only warnings.
    """
    log = logging.getLogger("jaxrl")
    if not (log.handlers or log.level or (log.hasHandlers() and log.isEnabledFor(logging.INFO))):
        log_to_stderr()

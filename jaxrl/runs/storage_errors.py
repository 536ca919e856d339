"""Turns a failure to read or write a run's files into one message."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from etils import epath

from jaxrl.errors import UserError
from jaxrl.runs import orbax_errors


@contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    """Raises a failure inside the block as a `UserError` that names `path`."""
    advice = "Try again. If a checkpoint is damaged, move it away to use the one before."
    with _explaining(f"Cannot read {path}", advice):
        yield


@contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    """Raises a failure inside the block as a `UserError` that names `path`."""
    advice = "No finished checkpoint is lost. Free some space or restore access, then run the same command to resume."
    with _explaining(f"Cannot write {path}", advice):
        yield


@contextmanager
def _explaining(failure: str, advice: str) -> Iterator[None]:
    orbax_errors.hide_repeated_tracebacks()
    try:
        yield
    except (UserError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises a bare Exception, tensorstore a ValueError, and gcsfs its own
        raise UserError(f"{failure}: {_cause(error)}. {advice}") from error


def _cause(error: Exception) -> str:
    """Returns the cause in a few words. tensorstore's messages are long, and end with the system's error."""
    if found := re.search(r"os_error_code='(\d+)'", f"{error} {error.__cause__}"):
        return os.strerror(int(found[1]))
    return getattr(error, "strerror", None) or re.split(r"\n|See full TensorStore", str(error).strip())[0][:300]

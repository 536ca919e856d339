"""Makes the imports of a launch cheaper. This file imports nothing heavy itself."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collecting_garbage_rarely() -> Iterator[None]:
    """Importing and tracing make millions of objects that live on, and the collector keeps looking through them."""
    before = gc.get_threshold()
    if before[0]:  # 0 turns collection off
        gc.set_threshold(max(before[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def hide_torch_from_transformers() -> None:
    """jaxrl needs only transformers' configs and tokenizers, but that spends seconds on torch wherever it finds it.

    It asks once, and remembers. So only call this in a process where no other code will load a model with it.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for a module that is not there
    try:
        with collecting_garbage_rarely():
            importlib.import_module("transformers").is_torch_available()
    finally:
        del sys.modules["torch"]

"""Has glibc keep freed memory. On CPU every step frees gigabytes, and faulting them in again takes seconds."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import jax

# Options of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MOST_GROWTH = 2**29  # bytes, between two trims


@contextmanager
def keeping_freed_memory_on_cpu() -> Iterator[None]:
    """Wraps the start of JAX, and calls `keep_freed_memory` if it runs on CPU.

    That is best done before JAX starts: a thread that already runs has its own arena, which keeps no large block.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not (find_spec("libtpu") or find_spec("jax_plugins")):
        keep_freed_memory()
    yield
    if jax.default_backend() == "cpu":
        keep_freed_memory()


@cache
def keep_freed_memory() -> None:
    """Serves every allocation from one heap that does not shrink, unless the user has tuned malloc."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            libc.mallopt(option, value)
        libc.sbrk.restype = ctypes.c_size_t
        libc.sbrk.argtypes = [ctypes.c_ssize_t]
        threading.Thread(target=_trim_after_growth, args=(libc, libc.sbrk(0)), name="allocator", daemon=True).start()


def _trim_after_growth(libc: ctypes.CDLL, end: int) -> None:
    """Gives free pages back to the system whenever the heap's `end` has grown a lot.

    A train step takes one large block. If a small one has split its old place, the process would hold both.
    """
    while True:
        time.sleep(0.1)
        if libc.sbrk(0) - end > _MOST_GROWTH:
            end = libc.sbrk(0)
            libc.malloc_trim(0)
        end = min(end, libc.sbrk(0))

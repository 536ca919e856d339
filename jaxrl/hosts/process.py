"""Settings of the whole process."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import fsspec.config
import jax

from jaxrl.user_cache import cache_folder

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"  # of a program that the cache keeps
_JAX_LEAST_SECONDS = 1.0
_our_cache_folders: set[str | None] = {None}


def configure_process(shared_folder: str | None = None) -> None:
    """Sets up the compile cache and the access to buckets.

    Only one host writes the compile cache, so several hosts keep it in a `shared_folder`.
    """
    # Other hosts and the fleet write to the same folders, so a cached listing would go stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    chosen_in_script = jax.config.values["jax_compilation_cache_dir"] not in _our_cache_folders
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and not chosen_in_script:
        folder = f"{shared_folder or cache_folder()}/xla"
        _our_cache_folders.add(folder)
        jax.config.update("jax_compilation_cache_dir", folder)
    if "://" in (jax.config.values["jax_compilation_cache_dir"] or ""):
        # On GPU, JAX would put XLA's own caches there too, and XLA can open only local paths.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    elif not shared_folder:  # JAX writes an entry in place, just when the other hosts look for it.
        _cache_small_programs_too()


def _cache_small_programs_too() -> None:
    """A local disk gives back even the smallest program sooner than the compiler. A limit of the user's stands."""
    if _LEAST_SECONDS.upper() not in os.environ and jax.config.values[_LEAST_SECONDS] == _JAX_LEAST_SECONDS:
        jax.config.update(_LEAST_SECONDS, 0.0)


@contextmanager
def catching_stop_signals(request_stop: Callable[[int], None]) -> Iterator[None]:
    """Passes SIGTERM and the first Ctrl-C to `request_stop`, in place of their usual effect.

    A second Ctrl-C ends the process at once. At a prompt or in a notebook, it raises `KeyboardInterrupt` instead.
    Python gives signals only to the main thread, so in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def on_signal(number: int, _: FrameType | None) -> None:
        request_stop(number)
        interactive = hasattr(sys, "ps1")
        signal.signal(signal.SIGINT, signal.default_int_handler if interactive else signal.SIG_DFL)

    before = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    try:
        with _watching_signals(request_stop):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _watching_signals(request_stop: Callable[[int], None]) -> Iterator[None]:
    """Notices stop signals in a thread too: handlers wait while the main thread is in a call like `os.system`."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        while numbers := reader.recv(1):
            if numbers[0] in _STOP_SIGNALS:
                request_stop(numbers[0])

    watcher = threading.Thread(target=watch, name="jaxrl-signals", daemon=True)
    watcher.start()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.shutdown(socket.SHUT_WR)
        watcher.join()
        reader.close()
        writer.close()


# Or a signal to a forked child, as from `multiprocessing.Pool.terminate`, would be written to our socket.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

"""Settings of the whole process."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec.config
import jax


def configure_process(shared_folder: str | None = None) -> None:
    """Only one host writes the compile cache, so several hosts keep it in a folder that they share."""
    # Other hosts and the fleet write to the same folders, so a cached listing would go stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"
        jax.config.update("jax_compilation_cache_dir", f"{shared_folder or own}/xla")


@contextmanager
def catching_stop_signals(note: Callable[[int], None]) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C is only passed to `note`. A second Ctrl-C ends the process at once."""

    def request_stop(number: int, _: Any) -> None:
        note(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    before = {number: signal.signal(number, request_stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

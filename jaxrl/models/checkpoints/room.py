"""Refuses a download that would fill the disk."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub.utils import WeakFileLock

from jaxrl.errors import UserError

_GIB = 2**30
_SPARE_BYTES = _GIB  # left for logs and compiled programs


@contextmanager
def room_for(model: str, sizes: Mapping[Path, int], cache: Path, way_out: str) -> Iterator[None]:
    """Wraps the download of the files in `sizes`, if `cache` has room for those that do not exist yet.

    Processes that share the cache take turns, so that none counts what another is writing as both used and needed.
    """
    with ExitStack() as lock:
        if _missing_bytes(sizes):  # a cache that has everything may be read-only
            lock_file = cache / ".locks" / f"jaxrl--{model.replace('/', '--')}.lock"
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(WeakFileLock(lock_file))
        if needed := _missing_bytes(sizes):
            free = shutil.disk_usage(cache).free
            if needed + _SPARE_BYTES > free:
                raise UserError(
                    f"The model {model!r} needs {needed / _GIB:.1f} GiB more in {cache}, with "
                    f"{_SPARE_BYTES // _GIB} GiB to spare, and that disk has {free / _GIB:.1f} GiB free. "
                    f"{_unfinished_downloads(model, cache)}{way_out}"
                )
        yield


def _unfinished_downloads(model: str, cache: Path) -> str:
    """Names what killed downloads have left. Another program may be writing those files, so they are not deleted."""
    blobs = cache / f"models--{model.replace('/', '--')}" / "blobs"
    size = sum(file.stat().st_size for file in blobs.glob("*.incomplete"))
    return f"Unfinished downloads, {blobs}/*.incomplete, take {size / _GIB:.1f} GiB. " if size else ""


def _missing_bytes(sizes: Mapping[Path, int]) -> int:
    return sum(size for file, size in sizes.items() if not file.exists())

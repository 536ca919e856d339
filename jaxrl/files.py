"""Writes a file that others may be reading, on a disk or in a bucket; and lets a process open many."""

import resource
from contextlib import suppress

from etils import epath


def write_atomically(file: epath.Path, content: bytes) -> None:
    """Writes the file so that a reader sees the old content or the new, never a part."""
    if "://" in str(file):
        file.write_bytes(content)  # An upload is atomic already.
    else:
        partial = file.parent / f".{file.name}.partial"
        partial.write_bytes(content)
        partial.replace(file)


def raise_open_file_limit() -> None:
    """Allows as many files and sockets as the system does."""
    with suppress(ValueError):  # macOS reports no limit, and then refuses that
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

"""Writes a file that others may be reading, on a disk or in a bucket."""

from etils import epath


def write_atomically(file: epath.Path, content: bytes) -> None:
    """Writes the file so that a reader sees the old content or the new, never a part."""
    if "://" in str(file):
        file.write_bytes(content)  # An upload is atomic already.
    else:
        partial = file.parent / f".{file.name}.partial"
        partial.write_bytes(content)
        partial.replace(file)

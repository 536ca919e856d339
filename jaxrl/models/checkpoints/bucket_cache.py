"""Local copies of a bucket's files, for the libraries and servers that can open only a folder."""

import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.bucket import BucketFile
from jaxrl.models.checkpoints.room import room_for
from jaxrl.user_cache import cache_folder

_BYTES_AT_ONCE = 2**25
_FILES_AT_ONCE = 8


def copy_files(url: str, contents: Mapping[str, bytes], weights: Mapping[BucketFile, int]) -> Path:
    """A folder with `contents`, by name, and with the files in `weights`, which gives their sizes.

    It is named by a digest of all that it holds, so a model that changes in the bucket gets a new one.
    """
    generations = sorted((file.name, file.generation) for file in weights)
    digest = hashlib.sha256(repr((url, sorted(contents.items()), generations)).encode()).hexdigest()[:16]
    cache = cache_folder() / "models"
    folder = cache / f"{url.rpartition('/')[2]}-{digest}"
    if nested := [file.name for file in weights if "/" in file.name]:
        raise UserError(f"Cannot copy {url}: its index names {nested[0]}, which is not in that folder itself.")
    way_out = "Leave sglang.dummy_load on, so that servers need no copy, or set XDG_CACHE_HOME to a larger disk."
    sizes = {folder / file.name: size for file, size in weights.items()}
    with _explaining(url, folder), room_for(url, sizes, cache, way_out):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            _write_once(folder / name, [content])
        _download(list(weights.items()), folder)
    return folder


def link_files(source: Path, contents: Mapping[str, bytes], names: Sequence[str]) -> Path:
    """A folder with `contents`, by name, and with links to the files `names` of the local folder `source`."""
    source = source.resolve()
    folder = copy_files(f"{source}-linked", contents, {})
    with _explaining(str(source), folder):
        for name in names:
            with suppress(FileExistsError):
                (folder / name).symlink_to(source / name)
    return folder


def _download(files: Sequence[tuple[BucketFile, int]], folder: Path) -> None:
    def download(file: BucketFile, size: int) -> None:
        for left_by_a_killed_job in folder.glob(f".{glob.escape(file.name)}.*"):
            shutil.rmtree(left_by_a_killed_job)
        starts = range(0, size, _BYTES_AT_ONCE)
        _write_once(folder / file.name, (file.read(start, min(size, start + _BYTES_AT_ONCE)) for start in starts))

    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(lambda file: download(*file), files))


def _write_once(file: Path, parts: Iterable[bytes]) -> None:
    """The file appears only when whole, though several processes may write it at once."""
    if file.exists():
        return
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch:
        partial = Path(scratch) / file.name
        with partial.open("wb") as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)


@contextmanager
def _explaining(url: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot copy {url} to {folder}: {error.strerror}. Set XDG_CACHE_HOME to another place."
        ) from error

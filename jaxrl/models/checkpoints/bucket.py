"""Reads a model's files, or ranges of their bytes, from a Cloud Storage bucket."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tensorstore as ts

from jaxrl.errors import UserError

_URL = re.compile(r"gs://(?P<bucket>[a-z0-9][a-z0-9_.-]+[a-z0-9])(?:/(?P<folder>.*))?")
_REFUSED = re.compile(r"^(PERMISSION_DENIED|UNAUTHENTICATED)|invalid_grant")
_REFUSAL = (
    "access was refused. Give this machine's account the role roles/storage.objectViewer on the bucket, "
    "or run `gcloud auth application-default login`."
)
_RETRIES = 8  # with tensorstore's own 32, a bucket that is out of reach keeps a start silent for many minutes


class MissingFile(UserError):
    """The file is not there, or its bucket is not. tensorstore does not say which."""


class BucketFolder:
    """The files under a `gs://` URL."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        parts = _URL.fullmatch(self.url)
        if not parts:
            raise UserError(f"A model is a hub name, a local folder or gs://BUCKET/FOLDER; got {url!r}.")
        spec = {
            "driver": "gcs",
            "bucket": parts["bucket"],
            "path": f"{parts['folder']}/" if parts["folder"] else "",
            "context": {"gcs_request_retries": {"max_retries": _RETRIES}},
        }
        with _explaining(self.url):
            self._store = ts.KvStore.open(spec).result()

    def names(self, known: str) -> list[str]:
        """The files directly in the folder, of which `known` is one."""
        with _explaining(self.url):
            keys = self._store.list().result()
        if known.encode() not in keys:  # tensorstore answers a refused listing with an empty one
            raise UserError(f"Cannot list {self.url}: {_REFUSAL}")
        return sorted(key.decode() for key in keys if key and b"/" not in key)

    def read(self, name: str, byte_range: slice | None = None) -> tuple[bytes, bytes]:
        """Makes one request. Returns the bytes, and the generation: a token that changes when the file is replaced."""
        with _explaining(f"{self.url}/{name}"):
            found = self._store.read(name, byte_range=byte_range).result()
        if found.state != "value":
            raise MissingFile(
                f"There is no {self.url}/{name}. Check that the bucket exists and that this folder holds the whole "
                "model; docs/runs.md says how to copy one there."
            )
        return found.value, found.stamp.generation


@dataclass(frozen=True)
class BucketFile:
    """One generation of a file, so that no weight is put together from two uploads."""

    folder: BucketFolder
    name: str
    generation: bytes

    def read(self, start: int, stop: int) -> bytes:
        content, generation = self.folder.read(self.name, slice(start, stop))
        if generation != self.generation:
            raise UserError(f"{self} was replaced while it was being read. Run the same command again.")
        return content

    def __str__(self) -> str:
        return f"{self.folder.url}/{self.name}"


@contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # tensorstore's error for every failure
        raise UserError(f"Cannot read {url}: {_cause(str(error))}") from error


def _cause(message: str) -> str:
    if _REFUSED.search(message):
        return _REFUSAL
    if message.startswith("OUT_OF_RANGE"):
        return "the file is cut short, or is not a safetensors file. Copy it there again."
    return " ".join(message.partition(" [")[0].split())[:300]

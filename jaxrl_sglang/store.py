"""The weight store's format, for writers and readers. docs/formats.md describes it."""

import dataclasses
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import tensorstore as ts

from jaxrl_sglang import chunk_files

FORMAT = 1

# A block of an array: the start and the stop along each axis.
Box = tuple[tuple[int, int], ...]

_VERSION = re.compile(r"\d{6,}-[0-9a-f]{8}")
_MANIFEST = "manifest.json"


class StoreError(Exception):
    """A version is missing, incomplete, of a newer format, or does not fit the model."""


class Transfer(Protocol):
    """A read or a write that is under way."""

    def result(self) -> object: ...

    def exception(self) -> object: ...


@dataclass(frozen=True)
class FusedRows:
    """Where an array's tensors lie in larger ones, if a model's own files join them with others."""

    names: tuple[str, ...]  # of the larger tensors, one for each layer. Each has all of its layer's experts.
    rows: tuple[int, int, int]  # the start, stop and step of this array's, among `total_rows`
    total_rows: int
    transposed: bool  # whether the joined matrix is then transposed


@dataclass(frozen=True)
class Array:
    """Tensors of one shape, stacked along the leading axes. `names` are their Hugging Face names, in C order."""

    names: tuple[str, ...]
    stack: tuple[int, ...]
    shape: tuple[int, ...]  # of one tensor
    dtype: str
    chunk: tuple[int, ...]
    fused: FusedRows | None = None

    @staticmethod
    def from_json(raw: Mapping[str, Any]) -> "Array":
        fused = raw.get("fused")
        if fused:
            fused = FusedRows(tuple(fused["names"]), tuple(fused["rows"]), fused["total_rows"], fused["transposed"])
        return Array(
            tuple(raw["names"]), tuple(raw["stack"]), tuple(raw["shape"]), raw["dtype"], tuple(raw["chunk"]), fused
        )

    def tensors(self) -> Iterator[tuple[tuple[int, ...], str]]:
        """Each tensor's index in the stack, and its name."""
        return zip(itertools.product(*map(range, self.stack)), self.names, strict=True)


@dataclass(frozen=True)
class Manifest:
    """Describes one version of the weights."""

    version: str
    base: str | None  # the version that this is a delta from
    arrays: Mapping[str, Array]


def new_version(step: int) -> str:
    """A name for the weights of `step`. It has a random part, since a resumed run repeats steps with other weights."""
    return f"{step:06d}-{secrets.token_hex(4)}"


def as_bits(values: np.ndarray) -> np.ndarray:
    """A view of the bit patterns, as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


class Store:
    """The versions of the weights in a folder or a bucket."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        local = {"driver": "file", "path": os.path.abspath(url) + "/"}
        # Nothing here has to outlive a crash of the machine: a resumed run publishes afresh.
        self._context = ts.Context({"file_io_sync": False})
        self.files = ts.KvStore.open(f"{self.url}/" if "://" in url else local, context=self._context).result()
        self._folder = local["path"]
        self._chunk_files = chunk_files.ChunkFiles() if "://" not in url and chunk_files.AVAILABLE else None

    def read_json(self, key: str) -> dict[str, Any] | None:
        """A JSON file's content, or None if there is no such file. Refuses one of a newer format."""
        found = self.files.read(key).result()
        if found.state != "value":
            return None
        content = json.loads(found.value)
        if content["format"] > FORMAT:
            raise StoreError(f"{self.url}/{key} has format {content['format']}; this jaxrl reads up to {FORMAT}.")
        return content

    def write_json(self, key: str, content: Mapping[str, object]) -> None:
        self.files.write(key, json.dumps({"format": FORMAT, **content})).result()

    def keys(self, folder: str = "") -> list[str]:
        return [key.decode() for key in (self.files / folder).list().result()]

    def versions(self) -> list[str]:
        """Every version that has a file, complete or not."""
        return sorted(filter(_VERSION.fullmatch, {key.partition("/")[0] for key in self.keys()}))

    def manifest(self, version: str) -> Manifest:
        raw = self.read_json(f"{version}/{_MANIFEST}")
        if raw is None:
            raise StoreError(f"{self.url} has no whole version {version}.")
        return Manifest(version, raw["base"], {name: Array.from_json(array) for name, array in raw["arrays"].items()})

    def commit(self, manifest: Manifest) -> None:
        """Makes a version visible. All its chunks must have been written."""
        self.write_json(f"{manifest.version}/{_MANIFEST}", dataclasses.asdict(manifest))

    def remove(self, version: str) -> None:
        """Deletes a version. Its manifest goes first, so that it is never visible in part."""
        self.files.write(f"{version}/{_MANIFEST}", None).result()
        self.clear(f"{version}/")

    def clear(self, folder: str = "") -> None:
        (self.files / folder).delete_range(ts.KvStore.KeyRange()).result()
        if "://" not in self.url:  # tensorstore leaves the empty folders
            shutil.rmtree(os.path.join(self.url, folder), ignore_errors=True)

    def open(self, manifest: Manifest, name: str, *, create: bool = False) -> ts.TensorStore:
        """One of a version's zarr arrays. Only one writer should `create` it; the others go by the manifest."""
        array = manifest.arrays[name]
        delta = manifest.base is not None
        compression = [{"name": "zstd", "configuration": {"level": 1}}] if delta else []
        metadata = {
            "shape": [*array.stack, *array.shape],
            "data_type": f"uint{8 * np.dtype(array.dtype).itemsize}" if delta else array.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *compression, {"name": "crc32c"}],
        }
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            # A chunk that is absent is an error, never a block of zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        folder = self.files / f"{manifest.version}/{name}/"
        if create:
            return ts.open(spec, kvstore=folder, context=self._context, create=True).result()
        return ts.open(spec, kvstore=folder, context=self._context, open=True, assume_metadata=True).result()

    def write_blocks(
        self, manifest: Manifest, name: str, blocks: Iterable[tuple[tuple[slice, ...], np.ndarray]], *, create: bool
    ) -> Sequence[Transfer]:
        """Starts to write blocks of an array, each at its place. They are whole chunks, and must not change."""
        array = self.open(manifest, name, create=create)
        if manifest.base or not self._chunk_files:
            return [array[index].write(block, can_reference_source_data_indefinitely=True) for index, block in blocks]
        writes = []
        for index, block in blocks:
            start = tuple(side.start or 0 for side in index)
            writes += self._chunk_files.write(*self._chunks_of(manifest, name), start, as_bits(block))
        return writes

    def read_block(self, manifest: Manifest, name: str, box: Box, block: np.ndarray) -> Sequence[Transfer]:
        """Starts to fill `block` from a full version."""
        if not self._chunk_files:
            stored = self.open(manifest, name)[slices(box)].translate_to[0]
            return [ts.array(block, copy=False, write=True).write(stored)]
        return self._chunk_files.read(*self._chunks_of(manifest, name), tuple(low for low, _ in box), as_bits(block))

    def bytes_read(self) -> int:
        """A running count. Only its growth over some reads means anything."""
        metrics = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/", include_zero_metrics=False)
        count = sum(metric["values"][0]["value"] for metric in metrics if metric["name"].endswith("/bytes_read"))
        return count + (self._chunk_files.bytes_read if self._chunk_files else 0)

    def _chunks_of(self, manifest: Manifest, name: str) -> tuple[str, tuple[int, ...]]:
        """The folder and the shape of an array's chunks."""
        return f"{self._folder}{manifest.version}/{name}", manifest.arrays[name].chunk


def token_seen(url: str) -> dict[str, object]:
    """What a server answers of the store at `url`: the token that it reads there, or why it cannot."""
    try:
        return {"store_token": (Store(url).read_json("store.json") or {}).get("token")}
    except Exception as error:
        return {"store_token": None, "store_error": str(error).partition(" [source locations")[0]}


class Reader:
    """Holds some blocks of one version in memory: the base that the next delta applies to."""

    def __init__(self, arrays: Mapping[str, Array], boxes: Mapping[str, set[Box]]) -> None:
        self.arrays = arrays
        self.version = ""  # empty while the blocks hold none
        self.blocks = {
            (name, box): chunk_files.aligned_array(shape_of(box), np.dtype(arrays[name].dtype))
            for name, wanted in boxes.items()
            for box in wanted
        }

    def read(self, store: Store, version: str) -> None:
        """Reads the deltas since the version held, or else the last full version and the deltas since that."""
        chain: list[Manifest] = []
        needed: str | None = version
        while needed and needed != self.version:
            chain.append(store.manifest(needed))
            needed = chain[-1].base
        for manifest in reversed(chain):
            self.version = ""  # a failure leaves a mixture
            if manifest.base is None:
                self._read_full(store, manifest)
            else:
                self._add_delta(store, manifest)
            self.version = manifest.version

    def _read_full(self, store: Store, manifest: Manifest) -> None:
        reads = [
            read for (name, box), block in self.blocks.items() for read in store.read_block(manifest, name, box, block)
        ]
        # All end before any error is raised, so that none writes into a later attempt.
        for failed in [read for read in reads if read.exception()]:
            failed.result()

    def _add_delta(self, store: Store, manifest: Manifest) -> None:
        for (name, box), block in self.blocks.items():
            bits = as_bits(block)
            bits += store.open(manifest, name)[slices(box)].read().result()

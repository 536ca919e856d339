"""Tensors in safetensors files, of any type. The library's NumPy reader knows no float of 8 bits or fewer."""

import json
import math
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.bucket import BucketFile, BucketFolder

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
INTEGERS = {"I64": np.int64, "I32": np.int32, "I16": np.int16, "U32": np.uint32, "U16": np.uint16}

_LONGEST_HEADER = 100_000_000  # bytes; the library's limit


@runtime_checkable
class Readable(Protocol):
    """A tensor in a file, or one that is worked out from such tensors as it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        """Reads a part. It has a slice for each axis, with explicit bounds and no step."""


def read_whole(tensor: Readable) -> np.ndarray:
    return tensor.read(tuple(slice(0, size) for size in tensor.shape))


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    file: Path | BucketFile
    offset: int  # bytes
    type: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type that it is read as. A quantised tensor is read as bytes."""
        return np.dtype((FLOATS | INTEGERS).get(self.type, np.uint8))

    def read(self, part: tuple[slice, ...] = ()) -> np.ndarray:
        """Reads a part, with at least one axis. Slices have no step.

        A local file is mapped, so that only the part's pages are touched. From a bucket, one request brings the
        part's rows whole.
        """
        shape = self.shape or (1,)
        if isinstance(self.file, Path):
            return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, shape))[part]
        top, bottom, _ = (part[0] if part else slice(None)).indices(shape[0])
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        content = self.file.read(self.offset + top * row_bytes, self.offset + bottom * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(bottom - top, *shape[1:])[:, *part[1:]]

    def entry(self, index: int) -> "Tensor":
        """The tensor at `index` along the first axis."""
        shape = self.shape[1:]
        return self._replace(offset=self.offset + index * math.prod(shape) * self.dtype.itemsize, shape=shape)

    def matrices(self, count: int) -> list["Tensor"]:
        """Splits a stack of matrices into `count` equal ones, in the order of their rows."""
        shape = (math.prod(self.shape[:-1]) // count, self.shape[-1])
        size = math.prod(shape) * self.dtype.itemsize
        return [self._replace(offset=self.offset + i * size, shape=shape) for i in range(count)]


class Header(NamedTuple):
    """What a safetensors file says of itself."""

    file: Path | BucketFile
    size: int  # of the whole file, in bytes
    tensors: dict[str, Tensor]


def read_header(folder: Path | BucketFolder, name: str) -> Header:
    """Lists the tensors of a safetensors file, and refuses one that is damaged or cut short."""
    try:
        return _local_header(folder / name) if isinstance(folder, Path) else _bucket_header(folder, name)
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        where = folder if isinstance(folder, Path) else folder.url
        raise UserError(f"Cannot read the weights {where}/{name}: {error}") from error


def _local_header(file: Path) -> Header:
    with safe_open(file, "numpy"), file.open("rb") as stream:  # the library checks the header against the file
        length = int.from_bytes(stream.read(8), "little")
        return _parse(file, stream.read(length))


def _bucket_header(folder: BucketFolder, name: str) -> Header:
    start, generation = folder.read(name, slice(0, 8))
    length = int.from_bytes(start, "little")
    if length > _LONGEST_HEADER:
        raise ValueError("it is not a safetensors file")
    file = BucketFile(folder, name, generation)
    header = _parse(file, file.read(8, 8 + length))
    file.read(header.size - 1, header.size)  # fails now, and not in the middle of a load, if the file is cut short
    return header


def _parse(file: Path | BucketFile, text: bytes) -> Header:
    entries = json.loads(text)
    entries.pop("__metadata__", None)
    data_start = 8 + len(text)
    size = data_start
    tensors = {}
    for name, entry in entries.items():
        shape = entry["shape"]
        if entry["dtype"] == "F4":
            shape[-1] //= 2  # in bytes, as when the same values are stored as I8
        start, stop = entry["data_offsets"]
        tensor = Tensor(file, data_start + start, entry["dtype"], tuple(shape))
        is_under_a_byte = tensor.type.startswith("F6_")  # refused by name later, if a weight has it
        if stop - start < math.prod(shape) * tensor.dtype.itemsize and not is_under_a_byte:
            raise ValueError(f"its header gives {name} too few bytes")
        tensors[name] = tensor
        size = max(size, data_start + stop)
    return Header(file, size, tensors)

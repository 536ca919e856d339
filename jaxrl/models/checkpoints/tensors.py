"""Tensors in safetensors files, of any type. The library's NumPy reader knows no float of 8 bits or fewer."""

import json
import math
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxrl.errors import UserError

FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
INTEGERS = {"I64": np.int64, "I32": np.int32, "I16": np.int16, "U32": np.uint32, "U16": np.uint16}


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    file: Path
    offset: int  # bytes
    type: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type that it is read as. A quantised tensor is read as bytes."""
        return np.dtype((FLOATS | INTEGERS).get(self.type, np.uint8))

    def read(self, part: tuple[slice, ...] | np.ndarray | EllipsisType = ...) -> np.ndarray:
        """Maps the file and indexes it. Only the part's pages are touched, and the map ends with the result."""
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, self.shape))[part]

    def matrices(self, count: int) -> list["Tensor"]:
        """Splits a stack of matrices into `count` equal ones, in the order of their rows."""
        shape = (math.prod(self.shape[:-1]) // count, self.shape[-1])
        size = math.prod(shape) * self.dtype.itemsize
        return [self._replace(offset=self.offset + i * size, shape=shape) for i in range(count)]


def list_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. Only its header is read."""
    try:
        with safe_open(file, "numpy"), file.open("rb") as stream:  # the library checks the header against the file
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights {file}: {error}") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape = entry["shape"]
        if entry["dtype"] == "F4":
            shape[-1] //= 2  # in bytes, as when the same values are stored as I8
        tensors[name] = Tensor(file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(shape))
    return tensors

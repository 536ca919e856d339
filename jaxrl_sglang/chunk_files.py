"""Moves a full version's chunks straight between arrays and their files, in a store that is a folder.

The files are those that tensorstore writes: a chunk's bytes in C order, and then their CRC-32C. tensorstore copies each
chunk into a buffer of its own at both ends, which costs more than a fast disk does.
"""

import io
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from typing import Any

import numpy as np

try:
    from google_crc32c.cext import extend as extend_crc
except ImportError:  # It has no compiled code for this platform, or the server's environment is older than this file.
    AVAILABLE = False
else:
    AVAILABLE = sys.byteorder == "little"

_CRC_BYTES = 4
_SHORTEST_RUN = 2**14  # bytes. Copying a chunk is cheaper than handling each of many shorter runs.
_MOST_BUFFERS = 1024  # in one system call
_CACHE_LINE = 64  # bytes

Shape = tuple[int, ...]


class ChunkFiles:
    """`folder` is always one array's, and `start` is where a block lies in that array."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self._counting = threading.Lock()
        # As many as tensorstore has, since a network file system needs many requests in flight.
        self._threads = ThreadPoolExecutor(max(4, os.cpu_count() or 1), "chunks")

    def write(self, folder: str, chunk: Shape, start: Shape, block: np.ndarray) -> list[Future[None]]:
        """Starts to write a block that is made of whole chunks."""
        os.makedirs(folder, exist_ok=True)
        if any(edge % side for edges in (start, block.shape) for edge, side in zip(edges, chunk, strict=True)):
            raise ValueError(f"A block of shape {block.shape} at {start} is not made of chunks of shape {chunk}.")
        return [self._threads.submit(_write, path, part) for path, part, _ in _parts(folder, chunk, start, block)]

    def read(self, folder: str, chunk: Shape, start: Shape, block: np.ndarray) -> list[Future[None]]:
        """Starts to fill a block. A chunk that is absent or damaged gives a `ValueError`, as it does in tensorstore."""
        return [self._threads.submit(self._read, chunk, *each) for each in _parts(folder, chunk, start, block)]

    def _read(self, chunk: Shape, path: str, part: np.ndarray, in_chunk: tuple[slice, ...]) -> None:
        runs = _runs(part) if part.shape == chunk else []
        if runs:
            _read_checked(path, runs)
        else:
            whole = aligned_array(chunk, part.dtype)
            _read_checked(path, [whole])
            part[...] = whole[in_chunk]
        with self._counting:
            self.bytes_read += math.prod(chunk) * part.itemsize + _CRC_BYTES


def aligned_array(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An empty array to read into. NumPy's own start 16 bytes into a page, which AMD's Zen 3 fills 3 times slower."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)


def _parts(
    folder: str, chunk: Shape, start: Shape, block: np.ndarray
) -> Iterator[tuple[str, np.ndarray, tuple[slice, ...]]]:
    """For each chunk that a block touches: its file, a view of the block's part of it, and where that lies in it."""
    if not block.size:
        return
    axes: list[list[tuple[Any, ...]]] = []
    for side, first, size in zip(chunk, start, block.shape, strict=True):
        along: list[tuple[Any, ...]] = []
        for number in range(first // side, (first + size - 1) // side + 1):
            origin = number * side
            low = max(first, origin)
            high = min(first + size, origin + side)
            along.append((number, slice(low - first, high - first), slice(low - origin, high - origin)))
        axes.append(along)
    for place in itertools.product(*axes):
        numbers, in_block, in_chunk = (tuple(along[i] for along in place) for i in range(3))
        yield os.path.join(folder, ".".join(["c", *map(str, numbers)])), block[*in_block, ...], in_chunk


def _runs(part: np.ndarray) -> list[np.ndarray]:
    """Contiguous views that make up `part` in C order, or none if they would be short."""
    runs = [part]
    while not runs[0].flags.c_contiguous:
        if runs[0].nbytes // len(runs[0]) < _SHORTEST_RUN:
            return []
        runs = [row for run in runs for row in run]
    return runs


def _write(path: str, part: np.ndarray) -> None:
    """Needs no temporary name, since nobody reads a version before its manifest exists."""
    runs = _runs(part) or [np.ascontiguousarray(part)]
    with open(path, "wb", buffering=0) as file:
        _transfer(os.writev, file, [*runs, _checksum(runs)])


def _read_checked(path: str, runs: list[np.ndarray]) -> None:
    stored = bytearray(_CRC_BYTES)
    wanted = sum(run.nbytes for run in runs) + _CRC_BYTES
    try:
        with open(path, "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) != wanted:
                raise ValueError(f"The chunk {path} has {size} bytes, not {wanted}.")
            _transfer(os.readv, file, [*runs, stored])
    except FileNotFoundError:
        raise ValueError(f"The chunk {path} is missing.") from None
    if stored != _checksum(runs):
        raise ValueError(f"The chunk {path} does not match its checksum.")


def _checksum(runs: list[np.ndarray]) -> bytes:
    return reduce(extend_crc, runs, 0).to_bytes(_CRC_BYTES, "little")


def _transfer(call: Callable[[int, list[memoryview]], int], file: io.FileIO, buffers: list[Any]) -> None:
    """Reads or writes all the buffers. One call is usually enough, but may end anywhere."""
    left = [memoryview(buffer).cast("B") for buffer in buffers]
    while left:
        moved = call(file.fileno(), left[:_MOST_BUFFERS])
        if not moved:
            raise OSError(f"The chunk {file.name} is cut short.")
        while left and moved >= len(left[0]):
            moved -= len(left.pop(0))
        if moved:
            left[0] = left[0][moved:]

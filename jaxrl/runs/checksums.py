"""Checksums of a checkpoint's arrays. Each device sums its own shard, and the result is the same on any mesh."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Array, ArrayLike, Int, UInt32

MODULUS = 2**32
_MOST_BYTES_FROM_HOST = 2**26
_ODD_CONSTANTS = tuple(map(np.uint32, (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)))


def checksums(arrays: object) -> dict[str, int]:
    """One for each array of a tree, by its dotted path. They are taken one by one, to bound the scratch memory."""
    sums = {
        jax.tree_util.keystr(path, simple=True, separator="."): _checksum(array)
        for path, array in jax.tree.leaves_with_path(arrays)
    }
    return {name: int(total) for name, total in sums.items()}


def part_checksum(part: ArrayLike, start: Sequence[int], shape: Sequence[int]) -> UInt32[Array, ""]:
    """Of the part that begins at `start` in an array of `shape`. The parts' add up to the whole's, modulo `MODULUS`."""
    return _sum_of_hashes(part, np.array(start, np.int32), tuple(shape))


def _checksum(array: Array | np.ndarray) -> UInt32[Array, ""] | np.uint32:
    if isinstance(array, np.ndarray) or array.sharding.memory_kind != "pinned_host":
        return part_checksum(array, [0] * array.ndim, array.shape)
    # It was offloaded because the devices are full, so it visits them in small pieces.
    own = 0
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            pieces = _pieces(np.asarray(shard.data), [side.start or 0 for side in shard.index])
            own += sum(int(part_checksum(piece, start, array.shape)) for piece, start in pieces)
    return multihost_utils.process_allgather(np.uint32(own % MODULUS)).sum(dtype=np.uint32)


def _pieces(part: np.ndarray, start: list[int]) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Halves the longest axis until the pieces are small. Yields each with where it begins."""
    if part.nbytes <= _MOST_BYTES_FROM_HOST:
        yield part, start
        return
    axis = int(np.argmax(part.shape))
    first, second = np.array_split(part, 2, axis)
    yield from _pieces(first, start)
    yield from _pieces(second, [*start[:axis], start[axis] + first.shape[axis], *start[axis + 1 :]])


@partial(jax.jit, static_argnums=2)
def _sum_of_hashes(part: Array, start: Int[Array, " axes"], shape: tuple[int, ...]) -> UInt32[Array, ""]:
    """Hashes each element's bits with its place. The hash is one-to-one, so a change to one element always shows."""
    place = jnp.zeros(part.shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % MODULUS)
        place += (lax.broadcasted_iota(jnp.uint32, part.shape, axis) + start[axis].astype(jnp.uint32)) * stride
    bits = lax.bitcast_convert_type(part, f"uint{8 * part.dtype.itemsize}").astype(jnp.uint32)
    hashes = bits + place * _ODD_CONSTANTS[0]
    for constant in _ODD_CONSTANTS[1:]:
        hashes = (hashes ^ (hashes >> 16)) * constant
    return (hashes ^ (hashes >> 16)).sum(dtype=jnp.uint32)

"""Checksums of a checkpoint's arrays. Each device sums its own shard, and the result is the same on any mesh."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, UInt32

MODULUS = 2**32
_ODD_CONSTANTS = tuple(map(np.uint32, (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)))


def checksums(arrays: object) -> dict[str, int]:
    """One for each array of a tree, by its dotted path. They are taken one by one, to bound the scratch memory."""
    sums = {
        jax.tree_util.keystr(path, simple=True, separator="."): part_checksum(array, [0] * array.ndim, array.shape)
        for path, array in jax.tree.leaves_with_path(arrays)
    }
    return {name: int(total) for name, total in sums.items()}


def part_checksum(part: ArrayLike, start: Sequence[int], shape: Sequence[int]) -> UInt32[Array, ""]:
    """Of the part that begins at `start` in an array of `shape`. The parts' add up to the whole's, modulo `MODULUS`."""
    return _sum_of_hashes(part, np.array(start, np.int32), tuple(shape))


@partial(jax.jit, static_argnums=2)
def _sum_of_hashes(part: Array, start: Int[Array, " axes"], shape: tuple[int, ...]) -> UInt32[Array, ""]:
    """Hashes each element's bits with its place. The hash is one-to-one, so a change to one element always shows."""
    part = jax.device_put(part, jax.memory.Space.Device)
    place = jnp.zeros(part.shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % MODULUS)
        place += (lax.broadcasted_iota(jnp.uint32, part.shape, axis) + start[axis].astype(jnp.uint32)) * stride
    bits = lax.bitcast_convert_type(part, f"uint{8 * part.dtype.itemsize}").astype(jnp.uint32)
    hashes = bits + place * _ODD_CONSTANTS[0]
    for constant in _ODD_CONSTANTS[1:]:
        hashes = (hashes ^ (hashes >> 16)) * constant
    return (hashes ^ (hashes >> 16)).sum(dtype=jnp.uint32)

"""How a weight is cut up on its way out: over the devices that write it, and into the chunks that servers read.

Training splits a matrix along its inputs, and SGLang along its heads, MLP width, vocabulary or experts. The devices
exchange pieces first, so that each writes whole chunks and a server's rank reads no more than its own.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxrl.models.checkpoints.names import expert_at, stored_tensors
from jaxrl.models.parts.weight import Weight
from jaxrl_sglang.store import Array, FusedRows

_SERVER_AXES = ("experts", "heads", "mlp", "vocab")
_SERVER_RANKS = 8
# Small chunks are encoded within the processor's cache; large ones keep a large model's files few.
_CHUNKS_PER_ARRAY = 64
_MIN_CHUNK_BYTES = 2 * 2**20
_MAX_CHUNK_BYTES = 32 * 2**20


def writing_sharding(weight: Weight, mesh: Mesh) -> NamedSharding:
    """How the devices split a weight to write it: first along the axes that the servers split.

    A mesh axis that divides none of the weight's axes holds copies, of which one is written.
    """
    shard_shape = list(weight.shape)
    mesh_axes: list[list[str]] = [[] for _ in weight.shape]
    preference = sorted(range(len(shard_shape)), key=lambda i: weight.axes[i] not in _SERVER_AXES)
    for name, size in mesh.shape.items():
        for i in preference:
            if size > 1 and shard_shape[i] % size == 0:
                mesh_axes[i].append(name)
                shard_shape[i] //= size
                break
    return NamedSharding(mesh, PartitionSpec(*(tuple(names) or None for names in mesh_axes)))


def describe_array(name: str, weight: Weight, dtype: DTypeLike, sharding: NamedSharding) -> Array:
    """A weight's entry in the manifest. Its chunks divide both a writer's shard and a server rank's."""
    indices, names = zip(*stored_tensors(name, weight), strict=True)
    chunk = list(sharding.shard_shape(weight.shape))
    for i, (axis, size) in enumerate(zip(weight.axes, weight.shape, strict=True)):
        if axis in _SERVER_AXES:
            chunk[i] = math.gcd(chunk[i], size // math.gcd(size, _SERVER_RANKS))
    itemsize = jnp.dtype(dtype).itemsize
    byte_limit = np.clip(math.prod(weight.shape) * itemsize // _CHUNKS_PER_ARRAY, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES)
    for i in range(len(chunk) - 1):
        while math.prod(chunk) * itemsize > byte_limit and chunk[i] > 1:
            smallest_factor = next(factor for factor in range(2, chunk[i] + 1) if chunk[i] % factor == 0)
            chunk[i] //= smallest_factor
    stack_rank = len(indices[0])
    stack = weight.shape[:stack_rank]
    return Array(names, stack, weight.shape[stack_rank:], np.dtype(dtype).name, tuple(chunk), _fused_rows(name, weight))


def _fused_rows(name: str, weight: Weight) -> FusedRows | None:
    slot = weight.slot
    if slot is None:
        return None
    names = [slot.tensor_name(stored, expert_at(weight, index)) for index, stored in stored_tensors(name, weight)]
    rows = (slot.rows.start, slot.rows.stop, slot.rows.step)
    return FusedRows(tuple(dict.fromkeys(names)), rows, slot.total_rows, slot.fused.transposed)

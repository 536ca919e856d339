"""Puts a model's weights on its devices, each device making or reading only its own shard."""

import gc
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Params, Transformer

Tree = TypeVar("Tree")


def describe(model: Transformer, names: Iterable[str], dtype: DTypeLike = jnp.float32, *, host: bool = False) -> Params:
    """Shapes, types and shardings, with nothing allocated. A table of integers stays one, whatever `dtype` is."""
    described = {}
    for name in names:
        weight = model.weights[name]
        sharding = model.layout.sharding(*weight.axes, host=host)
        described[name] = jax.ShapeDtypeStruct(weight.shape, jnp.int32 if weight.integer else dtype, sharding=sharding)
    return described


def load(model: Transformer, checkpoint: HFCheckpoint, described: Params, seed: int = 0) -> Params:
    """Reads `described` from a checkpoint. LoRA's A is drawn from `seed` and its B is zero."""

    def read_shard(name: str, like: jax.ShapeDtypeStruct, part: tuple[slice, ...]) -> np.ndarray:
        if not model.weights[name].adapter:
            return checkpoint.read(name, model.weights[name], part, like.dtype)
        bound = like.shape[-1] ** -0.5 if name.endswith("lora_a") else 0.0
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return rng.uniform(-bound, bound, like.shape).astype(like.dtype)[part]

    return {name: _from_shards(like, partial(read_shard, name, like)) for name, like in described.items()}


def _from_shards(like: jax.ShapeDtypeStruct, read_shard: Callable[[tuple[slice, ...]], np.ndarray]) -> jax.Array:
    """Builds an array, with one shard at a time on the host. `jax.make_array_from_callback` reads them all first."""
    parts = like.sharding.addressable_devices_indices_map(like.shape)
    devices_by_part = defaultdict(list)
    for device, part in parts.items():
        devices_by_part[repr(part)].append(device)
    shards = []
    for devices in devices_by_part.values():
        targets = [like.sharding.update(mesh=Mesh([device], ("one",)), spec=PartitionSpec()) for device in devices]
        shards += jax.block_until_ready(jax.device_put([read_shard(parts[devices[0]])] * len(devices), targets))
        gc.collect(0)  # JAX lets go of the host's copy only at a collection
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def zeros(described: Tree) -> Tree:
    """Allocates zeros for each `ShapeDtypeStruct` in a tree."""

    def allocate(like: jax.ShapeDtypeStruct) -> jax.Array:
        shard = like.sharding.shard_shape(like.shape)
        return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.zeros(shard, like.dtype))

    return jax.tree.map(allocate, described)


def random(described: Params, seed: int = 0, experts: int = 0) -> Params:
    """Weights of the usual initial scale, for measuring speed. A table routes to `experts`, or to the first few."""

    def draw(name: str, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jax.random.randint(key, like.shape, 0, experts or like.shape[-1], like.dtype)
        mean = 1 if name.endswith("norm.weight") else 0
        return 0.02 * jax.random.normal(key, like.shape, like.dtype) + mean

    def draw_all(key: jax.Array) -> Params:
        keys = dict(zip(described, jax.random.split(key, len(described)), strict=True))
        return {name: draw(name, like, keys[name]) for name, like in described.items()}

    shardings = {name: like.sharding for name, like in described.items()}
    return jax.jit(draw_all, out_shardings=shardings)(jax.random.key(seed))

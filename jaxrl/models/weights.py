"""Puts a model's weights on its devices, each device making or reading only its own shard."""

import gc
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxrl.models.checkpoints.names import adapter_names, stacked_axes
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.checkpoints.tensors import read_whole
from jaxrl.models.parts.weight import Weight
from jaxrl.models.read_layout import ReadLayout
from jaxrl.models.transformer import Params, Transformer

Tree = TypeVar("Tree")

# Of each device's shard, that are exchanged at once. The exchange takes about four times that of its memory.
_SLAB_BYTES = 2**27


def describe(model: Transformer, names: Iterable[str], dtype: DTypeLike = jnp.float32, *, host: bool = False) -> Params:
    """Shapes, types and shardings, with nothing allocated. A table of integers stays one, whatever `dtype` is."""
    described = {}
    for name in names:
        weight = model.weights[name]
        sharding = model.layout.sharding(*weight.axes, host=host)
        described[name] = jax.ShapeDtypeStruct(weight.shape, jnp.int32 if weight.integer else dtype, sharding=sharding)
    return described


def load(model: Transformer, checkpoint: HFCheckpoint, described: Params, seed: int = 0) -> Params:
    """Reads `described` from a checkpoint, so that `model` computes what the checkpoint and any adapter in it do.

    LoRA goes on from a PEFT adapter of its own rank. Otherwise its A is drawn from `seed`, and its B is zero.
    Every host calls it with the same arguments, since hosts exchange what they have read from a bucket.
    """
    checkpoint = checkpoint.for_training(model.weights)
    loaded = {}
    for name, like in described.items():
        weight = model.weights[name]
        if weight.adapter:
            source = Source(like, _initial_adapter(model, checkpoint, name, seed).astype(like.dtype).__getitem__)
        elif checkpoint.in_bucket:
            source = _from_slabs(like, slabs(checkpoint, name, weight, like))
        else:
            source = Source(like, partial(checkpoint.read, name, weight, dtype=like.dtype))
        loaded[name] = _from_shards(source)
    return loaded


class Source(NamedTuple):
    """An array that hosts make a shard at a time."""

    like: jax.ShapeDtypeStruct
    read_shard: Callable[[tuple[slice, ...]], np.ndarray]

    def shards(self, devices: Collection[jax.Device]) -> list[tuple[tuple[slice, ...], list[jax.Device]]]:
        """The distinct parts that a host with these devices reads, each with the devices that hold it."""
        parts = self.like.sharding.devices_indices_map(self.like.shape)
        holders = defaultdict(list)
        for device in devices:
            holders[repr(parts[device])].append(device)
        return [(parts[group[0]], group) for group in holders.values()]


class Slab(NamedTuple):
    """Some layers of a weight in a bucket. `source` gives them, or with a `layout` what that turns into them."""

    layers: slice
    source: Source
    layout: ReadLayout | None


def slabs(checkpoint: HFCheckpoint, name: str, weight: Weight, like: jax.ShapeDtypeStruct) -> Iterator[Slab]:
    """Cuts a weight into slabs, since the devices may have no room to exchange a whole stack."""
    sharding = NamedSharding(like.sharding.mesh, like.sharding.spec)  # in the devices' memory, wherever it will be kept

    def slab(layers: slice, shape: tuple[int, ...]) -> Slab:
        layout = ReadLayout.of(shape, sharding, len(stacked_axes(weight)))
        read = layout.describe(like.dtype) if layout else jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)

        def read_shard(part: tuple[slice, ...]) -> np.ndarray:
            block, first_row = layout.source(part[0]) if layout else (part, 0)
            if layers != slice(None):
                block = (layers, *block[1:])
            shard = np.zeros(read.sharding.shard_shape(read.shape), like.dtype)
            checkpoint.read_rows(name, weight, block, first_row, shard)
            return shard

        return Slab(layers, Source(read, read_shard), layout)

    if weight.axes[0] != "layers":
        yield slab(slice(None), like.shape)
        return
    depth, *layer_shape = like.shape
    step = max(1, _SLAB_BYTES // (math.prod(sharding.shard_shape(like.shape)[1:]) * like.dtype.itemsize))
    for first in range(0, depth, step):
        count = min(step, depth - first)
        yield slab(slice(first, first + count), (count, *layer_shape))


def _from_slabs(like: jax.ShapeDtypeStruct, slabs: Iterable[Slab]) -> Source:
    """Reads and exchanges each slab, and puts this host's shards of the weight together in its own memory."""
    shards: dict[str, np.ndarray] = {}
    source = Source(like, lambda part: shards.pop(repr(part)))
    by_device = {}
    for part, devices in source.shards(like.sharding.mesh.local_devices):
        shards[repr(part)] = by_device[devices[0]] = np.empty(like.sharding.shard_shape(like.shape), like.dtype)
    for slab in slabs:
        array = _from_shards(slab.source)
        if slab.layout:
            array = slab.layout.exchange(array)
        for shard in array.addressable_shards:
            if shard.device in by_device:
                by_device[shard.device][slab.layers] = shard.data
    return source


def draw_lora_a(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A new adapter's A, distributed as PEFT's is."""
    bound = shape[-1] ** -0.5
    return np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)


def _initial_adapter(model: Transformer, checkpoint: HFCheckpoint, name: str, seed: int) -> np.ndarray:
    """The whole of a weight that no full checkpoint has: LoRA's A or B, or a critic's head."""
    shape = model.weights[name].shape
    adapted = f"{name.rpartition('.')[0]}.weight"
    lora_a, lora_b = adapter_names(adapted)
    values = draw_lora_a(name, shape, seed) if name == lora_a else np.zeros(shape)
    if name in (lora_a, lora_b):
        for index, update in checkpoint.updates(adapted, model.weights[adapted], merged=False).items():
            if name == lora_a:
                values[index] = read_whole(update.a)
            else:
                values[index] = read_whole(update.b).astype(np.float64) * update.scale / model.lora.scale
    return values


def _from_shards(source: Source) -> jax.Array:
    """Builds an array, with one shard at a time on the host. `jax.make_array_from_callback` reads them all first."""
    like = source.like
    shards = []
    for part, devices in source.shards(like.sharding.mesh.local_devices):
        targets = [like.sharding.update(mesh=Mesh([device], ("one",)), spec=PartitionSpec()) for device in devices]
        shards += jax.block_until_ready(jax.device_put([source.read_shard(part)] * len(devices), targets))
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

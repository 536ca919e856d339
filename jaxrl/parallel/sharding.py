"""The one table from logical axes to mesh axes, and `Layout`, which applies it to a mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

# The logical axis of each of an array's dimensions. None is not split.
Axes = Sequence[str | None]
Result = TypeVar("Result")
# For the tuples, such as a batch, that hold NumPy arrays on the host and JAX arrays on the devices.
ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)

# The mesh axes that split each logical axis.
RULES: dict[str, tuple[str, ...]] = {
    # Activations are [tokens, ...]: rows laid end to end, each split over the context axis.
    "tokens": ("replica", "data", "expert", "context"),
    # The sampler's cache: each data shard has pages and states of its own.
    "pages": ("replica", "data", "expert", "context"),
    "states": ("replica", "data", "expert", "context"),
    # Tokens that are split only between whole copies of the weights.
    "copies": ("replica",),
    "embed": ("data", "expert", "context"),
    "expert_embed": ("data", "context"),
    "experts": ("expert",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "layers": (),
}
# Weights are stored split along these, and gathered a layer at a time for use.
STORAGE_AXES = ("embed", "expert_embed")


def spec(*axes: str | None) -> PartitionSpec:
    """The partition of an array with these logical axes."""
    return PartitionSpec(*(RULES[axis] if axis and RULES[axis] else None for axis in axes))


def gathered(axes: Axes) -> Axes:
    """A stored weight's axes once it has been gathered for use."""
    return tuple(None if axis in STORAGE_AXES else axis for axis in axes)


def row_order(row_length: int, context: int) -> np.ndarray:
    """Which token of a row lies at each place. Of 2n chunks, context shard i holds chunks i and 2n-1-i.

    Later tokens attend to more keys, so this gives every shard the same causal work.
    """
    chunks = np.arange(row_length).reshape(2 * context, -1)
    return np.stack([chunks[:context], chunks[::-1][:context]], axis=1).reshape(-1)


@dataclass(frozen=True)
class Layout:
    """Where and how a model computes. Static under `jit`."""

    mesh: Mesh  # a plan gives an abstract one
    dtype: DTypeLike = jnp.float32  # the compute type
    platform: str = "cpu"  # picks the kernels
    interpret: bool = False  # runs a TPU or GPU kernel on the CPU, to test it
    for_sampling: bool = False  # the sampler's weights are stored ready for use, and it takes no gradient
    fused_on_gpu: bool = False  # uses tokamax's and Triton's kernels there, and not plain XLA

    def mesh_axes(self, axis: str) -> tuple[str, ...]:
        """The mesh axes that split a logical axis, less those of size 1, over which a collective only costs a copy."""
        return tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1 and name not in self.mesh.manual_axes)

    def shards(self, axis: str) -> int:
        """How many ways a logical axis is split."""
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    @property
    def stack_dtype(self) -> DTypeLike:
        """The type for an array that a loop fills. On CPU, XLA would rewrite all of a bfloat16 one at each step."""
        return jnp.dtype(jnp.float32) if self.platform == "cpu" else self.dtype

    @property
    def context(self) -> int:
        """How many devices split each packed row."""
        return self.mesh.shape["context"]

    @property
    def rows(self) -> int:
        """Packed rows in one micro-batch."""
        return self.shards("tokens") // self.context

    def sharding(self, *axes: str | None, host: bool = False) -> NamedSharding:
        """The sharding of an array with these logical axes. `host` keeps it in host memory."""
        return NamedSharding(self.mesh, self._on_own_axes(spec(*axes)), memory_kind="pinned_host" if host else None)

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(*axes))

    def fetch(self, weight: jax.Array, axes: Axes, dtype: DTypeLike | None = None) -> jax.Array:
        """A stored weight, ready to multiply by. It is cast before it is gathered, to move fewer bytes."""
        weight = weight.astype(dtype or self.dtype)
        if self.for_sampling:
            return weight
        return self.constrain(self.constrain(weight, *axes), *gathered(axes))

    def put(self, array: np.ndarray, *axes: str | None) -> jax.Array:
        """Places an array that every host holds; each device gets only its part."""
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, self.sharding(*axes), lambda index: array[index])

    def own_shards(self, axis: str) -> list[int]:
        """The shards of a logical axis that this host has a device of."""
        places = self.sharding(axis).addressable_devices_indices_map((self.shards(axis),)).values()
        return sorted({place[0].start or 0 for place in places if place})

    def per_device(self, function: Callable[..., Result], in_specs: object, out_specs: object) -> Callable[..., Result]:
        """`jax.shard_map` over this mesh: `function` sees one device's part of each argument."""
        in_specs, out_specs = jax.tree.map(self._on_own_axes, (in_specs, out_specs))
        axes = set(self.mesh.axis_names) - set(self.mesh.manual_axes)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
        )

    def per_replica(self, function: Callable[..., Result], in_specs: object) -> Callable[..., Result]:
        """Runs `function(layout, *arguments)` on each replica apart. Nothing crosses between them unless it asks.

        That `layout` is the replica's own, and the result must be the same on all.
        """

        def in_replica(*arguments: object) -> Result:
            return function(replace(self, mesh=cast(Mesh, jax.sharding.get_abstract_mesh())), *arguments)

        return jax.shard_map(
            in_replica,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=PartitionSpec(),
            axis_names={"replica"},
            check_vma=False,
        )

    def _on_own_axes(self, partition: PartitionSpec) -> PartitionSpec:
        """Inside `per_replica`, arrays are one replica's already."""
        if not self.mesh.manual_axes:
            return partition
        names_of_dimensions = [(names,) if isinstance(names, str) else names or () for names in partition]
        own = [tuple(name for name in names if name not in self.mesh.manual_axes) for names in names_of_dimensions]
        return PartitionSpec(*(names or None for names in own))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple

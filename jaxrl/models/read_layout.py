"""A sharding in which each device's share of a weight is a few long ranges of a checkpoint's bytes.

Files hold matrices row by row. A shard of columns is one short range for every row, and a bucket serves one range to
a request. So the devices that split a stack of matrices instead each read whole matrices of it, or whole rows, and
then exchange them. Every byte is read once, and decoded once.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

_MOST_PADDING = 1.125  # whole matrices are dealt out if they give no device more than this times its share


@dataclass(frozen=True)
class ReadLayout:
    """Sees a weight as a list of units, each made of its axes from `unit_axis` on: a matrix, or a row.

    The axes before that keep their sharding, which cuts the weight into blocks. The devices that share a block take
    equal runs of its units, with zeros past the last.
    """

    shape: tuple[int, ...]
    sharding: NamedSharding
    stacked_axes: int  # of layers and experts
    unit_axis: int

    @staticmethod
    def of(shape: tuple[int, ...], sharding: NamedSharding, stacked_axes: int) -> "ReadLayout | None":
        """Returns None if the weight's own shards are as good."""
        layout = ReadLayout(shape, sharding, stacked_axes, stacked_axes)
        if layout._run_length * layout._sharers > _MOST_PADDING * layout._units_in_block:
            layout = ReadLayout(shape, sharding, stacked_axes, stacked_axes + 1)
        return layout if layout._sharers > 1 else None

    def describe(self, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """The array that is read: all the runs, end to end."""
        units = math.prod(self._splits) * self._run_length
        sharding = NamedSharding(self.sharding.mesh, self._read_spec)
        return jax.ShapeDtypeStruct((units, *self.shape[self.unit_axis :]), dtype, sharding=sharding)

    def source(self, run: slice) -> tuple[tuple[slice, ...], int]:
        """For a device's run, returns its block of the weight, and the row of that block at which it starts."""
        block, place = divmod((run.start or 0) // self._run_length, self._sharers)
        corner = np.unravel_index(block, self._splits[: self.unit_axis]) if self.unit_axis else ()
        part = [slice(i * size, (i + 1) * size) for i, size in zip(map(int, corner), self._shard_shape, strict=False)]
        part += [slice(None)] * (len(self.shape) - self.unit_axis)
        rows_in_unit = math.prod(self.shape[self.unit_axis : self.stacked_axes + 1])
        return tuple(part), place * self._run_length * rows_in_unit

    @partial(jax.jit, static_argnums=0)
    def exchange(self, runs: jax.Array) -> jax.Array:
        """Turns the array that was read into the weight.

        The collectives are written out, since the compiler may reshard by way of a whole copy on every device.
        """

        def on_device(units: jax.Array) -> jax.Array:
            for axis in reversed(range(self.unit_axis, len(self.shape))):
                if names := self._mesh_axes[axis]:
                    units = jax.lax.all_to_all(units, names, 1 + axis - self.unit_axis, 0, tiled=True)
            return units[: self._units_in_block].reshape(self._shard_shape)

        mesh = self.sharding.mesh
        return jax.shard_map(
            on_device, mesh=mesh, in_specs=self._read_spec, out_specs=self.sharding.spec, check_vma=False
        )(runs)

    @property
    def _mesh_axes(self) -> list[tuple[str, ...]]:
        """Those that split each axis of the weight."""
        entries = [(entry,) if isinstance(entry, str) else entry or () for entry in self.sharding.spec]
        entries += [()] * (len(self.shape) - len(entries))
        return [tuple(name for name in entry if self.sharding.mesh.shape[name] > 1) for entry in entries]

    @property
    def _read_spec(self) -> PartitionSpec:
        return PartitionSpec(tuple(name for names in self._mesh_axes for name in names))

    @property
    def _shard_shape(self) -> tuple[int, ...]:
        return self.sharding.shard_shape(self.shape)

    @property
    def _splits(self) -> list[int]:
        return [size // part for size, part in zip(self.shape, self._shard_shape, strict=True)]

    @property
    def _sharers(self) -> int:
        """How many shards a block has."""
        return math.prod(self._splits[self.unit_axis :])

    @property
    def _units_in_block(self) -> int:
        return math.prod(self._shard_shape[: self.unit_axis])

    @property
    def _run_length(self) -> int:
        return -(-self._units_in_block // self._sharers)

"""Builds the device mesh, and refuses one that cannot divide the model."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxrl.config import MeshConfig
from jaxrl.errors import UserError
from jaxrl.parallel.sharding import RULES

# From the slowest link to the fastest.
AXES = ("replica", "data", "expert", "context", "tensor")


class Dimension(NamedTuple):
    """A size of the model that the mesh has to divide."""

    axis: str  # the logical axis that splits it
    size: int


# By the name that a refusal gives each.
Dimensions = Mapping[str, Dimension]


def build_mesh(config: MeshConfig, dimensions: Dimensions, devices: Sequence[jax.Device]) -> Mesh:
    """Arranges `devices` as `config` says. Where that cannot work, the error lists the nearest meshes that do."""
    slices = _count_slices(devices)
    sizes = dataclasses.asdict(config) | {"replica": config.replica or slices}
    described = ", ".join(f"mesh.{axis}={sizes[axis]}" for axis in AXES)
    if list(sizes.values()).count(-1) > 1 or 0 in sizes.values():
        raise UserError(f"Mesh sizes must be positive, and at most one may be -1; got {described}.")
    left = max(1, len(devices) // abs(math.prod(sizes.values())))
    sizes = {axis: left if size == -1 else size for axis, size in sizes.items()}
    problem = _why_not_divisible(sizes, dimensions)
    if math.prod(sizes.values()) != len(devices):
        problem = f"The mesh ({described}) does not divide the {len(devices)} device(s) found."
    if problem:
        raise UserError(f"{problem} {_suggest_meshes(sizes, dimensions, len(devices))}")
    shape = [sizes[axis] for axis in AXES]
    if slices > 1:
        # Only the replica and data axes may cross the slow network between slices.
        replicas = math.gcd(slices, sizes["replica"])
        across = [replicas, slices // replicas, 1, 1, 1]
        if sizes["data"] % across[1]:
            raise UserError(f"With {slices} slices, mesh.replica x mesh.data must be a multiple of {slices}.")
        within = [size // parts for size, parts in zip(shape, across, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def _count_slices(devices: Sequence[jax.Device]) -> int:
    # GPUs report each host as a slice, but a model is commonly sharded over hosts.
    if devices[0].platform != "tpu" or not hasattr(devices[0], "slice_index"):
        return 1
    return len({device.slice_index for device in devices})


def _why_not_divisible(sizes: Mapping[str, int], dimensions: Dimensions) -> str | None:
    for name, (axis, size) in dimensions.items():
        used = [mesh_axis for mesh_axis in RULES[axis] if sizes[mesh_axis] > 1]
        parts = math.prod(sizes[mesh_axis] for mesh_axis in used)
        if size % parts:
            product = " x ".join(f"mesh.{mesh_axis}" for mesh_axis in used)
            return f"The model's {name} ({size}) is not divisible by {product} ({parts})."
    return None


def _suggest_meshes(asked: Mapping[str, int], dimensions: Dimensions, count: int) -> str:
    """Lists the flags of the meshes of `count` devices that divide the model and are nearest to the one asked for."""
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    working = []
    for replica, expert, context, tensor in itertools.product(divisors, repeat=4):
        data, remainder = divmod(count, replica * expert * context * tensor)
        mesh = dict(zip(AXES, (replica, data, expert, context, tensor), strict=True))
        if not remainder and not _why_not_divisible(mesh, dimensions):
            working.append(mesh)
    working.sort(key=lambda mesh: sum(abs(math.log(mesh[axis] / asked[axis])) for axis in AXES if axis != "data"))
    lines = []
    for mesh in working[:4]:
        shown = [axis for axis in AXES if axis == "data" or max(mesh[axis], asked[axis]) > 1]
        lines.append(" ".join(f"--config.mesh.{axis}={mesh[axis]}" for axis in shown))
    return f"Meshes that work on {count} device(s), nearest first:\n  " + "\n  ".join(lines)

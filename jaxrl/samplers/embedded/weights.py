"""The sampler's own copy of the weights, and the mesh that it lies on."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jaxtyping import Array, Int

from jaxrl.models.architecture import Architecture
from jaxrl.models.stacks import layer_of
from jaxrl.models.transformer import Params, Transformer, UnstackedParams
from jaxrl.parallel.mesh import AXES
from jaxrl.parallel.sharding import RULES, Layout, gathered

_MOST_TENSOR_SHARDS = 8  # a GPU node; beyond it, two all-reduces in each layer cost more than they save


def sampling_layout(layout: Layout, arch: Architecture, shard_weights: bool) -> Layout:
    """The trainer's devices, as the sampler uses them. Its weights are split over tensor and expert, and never move.

    With `shard_weights`, those two axes grow at the cost of the others, as far as the model can be divided.
    """
    if not shard_weights:
        return dataclasses.replace(layout, for_sampling=True)
    sizes = dict(layout.mesh.shape)
    left = sizes["data"] * sizes["context"]
    more_experts = math.gcd(left, (arch.experts or 1) // sizes["expert"])
    left //= more_experts
    divisible = math.gcd(*(size for axis, size in arch.dimensions().values() if "tensor" in RULES[axis]))
    possible = math.gcd(left, divisible // sizes["tensor"])
    most = max(1, _MOST_TENSOR_SHARDS // sizes["tensor"])
    more_tensor = max(factor for factor in range(1, most + 1) if possible % factor == 0)
    sizes |= {
        "data": left // more_tensor,
        "expert": sizes["expert"] * more_experts,
        "context": 1,
        "tensor": sizes["tensor"] * more_tensor,
    }
    shape = tuple(sizes[axis] for axis in AXES)
    if isinstance(layout.mesh, AbstractMesh):
        return dataclasses.replace(layout, mesh=AbstractMesh(shape, AXES), for_sampling=True)
    mesh = Mesh(layout.mesh.devices.reshape(shape), AXES, axis_types=layout.mesh.axis_types)
    return dataclasses.replace(layout, mesh=mesh, for_sampling=True)


def sampling_model(model: Transformer, shard_weights: bool) -> Transformer:
    return model.on(sampling_layout(model.layout, model.arch, shard_weights))


def describe_weights(model: Transformer) -> UnstackedParams:
    """The shapes, types and shardings of a sampling model's weights."""
    layout = model.layout

    def describe(name: str) -> jax.ShapeDtypeStruct:
        weight = model.weights[name]
        skipped = 1 if weight.axes[0] == "layers" else 0
        dtype = "int32" if weight.integer else "float32" if weight.precise else layout.dtype
        sharding = layout.sharding(*gathered(weight.axes[skipped:]))
        return jax.ShapeDtypeStruct(weight.shape[skipped:], dtype, sharding=sharding)

    embedding_and_head = {name: describe(name) for name in model.weights if not name.startswith("layers.")}
    layers = [{name: describe(name) for name in model.places_in_stacks(layer)} for layer in range(model.arch.layers)]
    return UnstackedParams(embedding_and_head, layers)


class WeightCopier:
    """Casts the trainer's weights and lays them out for sampling. It goes a layer at a time, to bound its scratch."""

    def __init__(self, trainer: Transformer, sampler: Transformer) -> None:
        self._trainer = trainer
        wanted = describe_weights(sampler)
        in_layers = {name: weight for layer in wanted.layers for name, weight in layer.items()}
        self._wanted = wanted.embedding_and_head | in_layers
        self._copy_embedding_and_head = jax.jit(self._cast, out_shardings=_shardings(wanted.embedding_and_head))
        self._copy_layer = {
            stack: jax.jit(
                self._cast_layer, out_shardings=_shardings({name: in_layers[name] for name in stack.weights})
            )
            for stack in trainer.stacks
        }

    def copy(self, params: Params) -> UnstackedParams:
        outside_layers = {name: value for name, value in params.items() if not name.startswith("layers.")}
        embedding_and_head = self._copy_embedding_and_head(outside_layers)
        layers = []
        for layer in range(self._trainer.arch.layers):
            places = self._trainer.places_in_stacks(layer)
            stack = self._trainer.stack_of(layer)
            stacked = {name: params[name] for name in stack.weights}
            copied = self._copy_layer[stack](stacked, {name: places.get(name, 0) for name in stacked})
            layers.append({name: copied[name] for name in places})
        return UnstackedParams(embedding_and_head, layers)

    def _cast_layer(self, stacks: Params, places: dict[str, Int[Array, ""]]) -> Params:
        return self._cast({name: layer_of(stack, places[name]) for name, stack in stacks.items()})

    def _cast(self, params: Params) -> Params:
        """Casts each weight where it lies, so that fewer bytes travel."""
        cast = {}
        for name, value in params.items():
            value = jax.device_put(value, jax.memory.Space.Device).astype(self._wanted[name].dtype)
            cast[name] = self._trainer.layout.constrain(value, *self._trainer.weights[name].axes[-value.ndim :])
        return cast


def _shardings(described: Params) -> dict[str, NamedSharding]:
    return {name: weight.sharding for name, weight in described.items()}

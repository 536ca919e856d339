"""Stacks: the layers that share one module, with each weight of theirs held as one array."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
from flax import nnx, traverse_util
from jax import lax
from jaxtyping import Array, Int

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.parts.linear import add_adapters
from jaxrl.models.parts.weight import Lora, ModuleT, Weight

Tree = TypeVar("Tree")

# Weights by dotted name, as arrays or as `ShapeDtypeStruct`s. Those under `layers.` are stacked along a first axis.
Params = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Stack:
    layers: range
    spec: LayerSpec  # of its first layer
    prefix: str  # of its weights' names: `layers.`, or `layers.from3.` where a model has several stacks
    block: nnx.GraphDef[Any]
    weights: dict[str, Weight]

    def own(self, params: Params) -> Params:
        """Its weights among `params`, by their names in the block."""
        return {name.removeprefix(self.prefix): value for name, value in params.items() if name in self.weights}


def build_stages(family: Family, lora: Lora) -> list[list[Stack]]:
    """For each stage of a model, the stacks that take turns in it."""
    stages = family.stages()
    specs = family.arch.layer_specs
    blocks = {layers: family.block(specs[layers[0]]) for stage in stages for layers in stage.stacks}
    add_adapters(blocks.values(), lora, family.fused)
    return [[_stack(family, layers, blocks[layers]) for layers in stage.stacks] for stage in stages]


def _stack(family: Family, layers: range, block: nnx.Module) -> Stack:
    is_only = len(layers) == family.arch.layers
    prefix = "layers." if is_only else f"layers.from{layers[0]}."
    graph, in_block = split(block)
    weights = {}
    for name, weight in in_block.items():
        weight = family.describe(f"layers.{name}", weight)
        if not is_only:
            weight = dataclasses.replace(weight, layers=tuple(layers), stored=weight.stored or f"model.layers.{name}")
        shape = (len(weight.layers or layers), *weight.shape)
        weights[prefix + name] = dataclasses.replace(weight, shape=shape, axes=("layers", *weight.axes))
    return Stack(layers, family.arch.layer_specs[layers[0]], prefix, graph, weights)


def split(module: ModuleT) -> tuple[nnx.GraphDef[ModuleT], dict[str, Weight]]:
    """A module's structure, and the descriptions of its weights by dotted name."""
    graph, state = nnx.split(module)
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def bind(graph: nnx.GraphDef[ModuleT], params: Params) -> ModuleT:
    """The module with arrays for its weights, ready to call. Those that are kept in host memory are brought over."""
    device = jax.memory.Space.Device
    on_device = {
        name: value if jax.typeof(value).memory_space == device else jax.device_put(value, device)
        for name, value in params.items()
    }
    return nnx.merge(graph, traverse_util.unflatten_dict(on_device, sep="."))


def layer_of(stack: Tree, place: Int[Array, ""]) -> Tree:
    """One layer's part of a stacked array, or of each in a tree of them."""
    take = partial(lax.dynamic_index_in_dim, index=place, axis=0, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(take, stack)

"""A linear projection, with an optional bias and LoRA adapter."""

from collections.abc import Iterable

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrl.errors import UserError
from jaxrl.kernels.matmul import project
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.parts.weight import NO_LORA, Lora, param
from jaxrl.parallel.sharding import Layout, gathered


class Linear(nnx.Module):
    """x W^T + b. `shape` and `axes` are those of W: outputs first, then inputs."""

    def __init__(self, shape: tuple[int, int], axes: tuple[str | None, str | None], bias: bool = False) -> None:
        self.shape = shape
        self.axes = axes
        self.lora = NO_LORA
        self.has_bias = bias
        self.weight = param(shape, *axes)
        if bias:
            self.bias = param(shape[:1], gathered(axes)[0], decayed=False)

    def add_adapter(self, lora: Lora) -> None:
        outputs, inputs = self.shape
        output_axis, input_axis = self.axes
        self.lora = lora
        self.lora_a = param((lora.rank, inputs), None, input_axis, adapter=True)
        self.lora_b = param((outputs, lora.rank), output_axis, None, adapter=True)

    def __call__(self, x: Float[Array, "tokens inputs"], layout: Layout) -> Float[Array, "tokens outputs"]:
        output_axis, input_axis = self.axes
        y = project(x, layout.fetch(self.weight.get_value(), self.axes), layout)
        if self.has_bias:
            y += self.bias.get_value().astype(y.dtype)
        if self.lora.rank:
            low_rank = x @ layout.fetch(self.lora_a.get_value(), (None, input_axis)).T
            y += self.lora.scale * low_rank @ layout.fetch(self.lora_b.get_value(), (output_axis, None)).T
        y = layout.constrain(y, "tokens", gathered(self.axes)[0])
        # Rematerialisation may keep this for the backward pass, in a stack over the layers.
        kept = checkpoint_name(y.astype(jnp.promote_types(y.dtype, layout.stack_dtype)), "matmul")
        return kept.astype(y.dtype)

    def matrix(self, layout: Layout) -> Float[Array, "outputs inputs"]:
        """W with its adapter merged in, for an owner that multiplies by it in another way."""
        output_axis, input_axis = self.axes
        weight = layout.fetch(self.weight.get_value(), self.axes)
        if not self.lora.rank:
            return weight
        lora_a = layout.fetch(self.lora_a.get_value(), (None, input_axis))
        lora_b = layout.fetch(self.lora_b.get_value(), (output_axis, None))
        return weight + self.lora.scale * lora_b @ lora_a


def add_adapters(blocks: Iterable[nnx.Module], lora: Lora, fused: Iterable[Fused]) -> None:
    """Gives an adapter to each trainable projection that `lora` names. As in PEFT, a name is the end of a path.

    The name of a module that checkpoints hold fused stands for all of its parts.
    """
    if not lora.rank:
        return
    projections = [
        (_paths_of(".".join(map(str, path)), fused), node)
        for block in blocks
        for path, node in nnx.iter_graph(block)
        if isinstance(node, Linear) and node.weight.get_value().trained
    ]
    choices = sorted({path for paths, _ in projections for path in paths})
    for name in lora.modules:
        if not _any_ends_with(choices, name):
            raise UserError(
                f"model.lora_modules has {name!r}, which is no projection of this model that can take an adapter. "
                f"Choose from these, or their last parts: {', '.join(choices)}."
            )
    for paths, projection in projections:
        if not lora.modules or any(_any_ends_with(paths, name) for name in lora.modules):
            projection.add_adapter(lora)


def _paths_of(path: str, fused: Iterable[Fused]) -> list[str]:
    """A projection's own path, and that of the fused module that it is a part of."""
    weight = f"{path}.weight"
    wholes = [
        weight.removesuffix(part) + tensor.name
        for tensor in fused
        for part in tensor.parts
        if _any_ends_with([weight], part)
    ]
    return [path, *(whole.removesuffix(".weight") for whole in wholes)]


def _any_ends_with(paths: Iterable[str], name: str) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)

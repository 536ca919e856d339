"""A linear projection, with an optional bias and LoRA adapter."""

import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import project
from jaxrl.models.parts.weight import Lora, param
from jaxrl.parallel.sharding import Layout, gathered


class Linear(nnx.Module):
    """x W^T + b. `shape` and `axes` are those of W: outputs first, then inputs."""

    def __init__(self, shape: tuple[int, int], axes: tuple[str | None, str], lora: Lora, bias: bool) -> None:
        outputs, inputs = shape
        output_axis, input_axis = axes
        self.axes = axes
        self.lora = lora
        self.has_bias = bias
        self.weight = param(shape, *axes)
        if bias:
            self.bias = param((outputs,), gathered(axes)[0], decayed=False)
        if lora.rank:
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

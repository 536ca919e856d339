"""The dense feed-forward layer, and the gated activation that experts share with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture, FeedForwardSpec
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.linear import Linear

# By their names in Hugging Face configs.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
}


@dataclass(frozen=True)
class Activation:
    """function(gate) * up."""

    function: str = "silu"  # a key of `ACTIVATIONS`
    limit: float | None = None  # first bounds `gate` from above, and `up` on both sides

    def __call__(self, gate: Float[Array, "tokens mlp"], up: Float[Array, "tokens mlp"]) -> Float[Array, "tokens mlp"]:
        if self.limit is not None:
            # Not `clip`, which halves the gradient at the limit, where bfloat16 values often land.
            gate = jnp.where(gate > self.limit, self.limit, gate)
            up = jnp.where(abs(up) > self.limit, jnp.sign(up) * self.limit, up)
        return self.combine(gate, up)

    def combine(self, gate: Float[Array, "tokens mlp"], up: Float[Array, "tokens mlp"]) -> Float[Array, "tokens mlp"]:
        return ACTIVATIONS[self.function](gate) * up


@dataclass(frozen=True, kw_only=True)
class MLPSpec(FeedForwardSpec):
    activation: Activation
    bias: bool = False

    def build(self, arch: Architecture) -> "MLP":
        return MLP(arch, self)


class MLP(nnx.Module):
    def __init__(self, arch: Architecture, spec: MLPSpec) -> None:
        self.activation = spec.activation
        self.gate_proj = Linear((spec.width, arch.width), ("mlp", "embed"), spec.bias)
        self.up_proj = Linear((spec.width, arch.width), ("mlp", "embed"), spec.bias)
        self.down_proj = Linear((arch.width, spec.width), ("embed", "mlp"), spec.bias)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        layout = call.layout
        return self.down_proj(self.activation(self.gate_proj(x, layout), self.up_proj(x, layout)), layout)

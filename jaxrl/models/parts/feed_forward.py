"""The dense feed-forward layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.linear import Linear
from jaxrl.parallel.sharding import Layout


def swiglu(
    gate: Float[Array, "tokens mlp"], up: Float[Array, "tokens mlp"], limit: float | None
) -> Float[Array, "tokens mlp"]:
    """silu(gate) * up. A `limit` first bounds `gate` from above, and `up` on both sides."""
    if limit is not None:
        # Not `clip`, which halves the gradient at the limit, where bfloat16 values often land.
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(abs(up) > limit, jnp.sign(up) * limit, up)
    return jax.nn.silu(gate) * up


class MLP(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        self.limit = arch.swiglu_limit
        self.gate_proj = Linear((arch.mlp_width, arch.width), ("mlp", "embed"), arch.mlp_bias)
        self.up_proj = Linear((arch.mlp_width, arch.width), ("mlp", "embed"), arch.mlp_bias)
        self.down_proj = Linear((arch.width, arch.mlp_width), ("embed", "mlp"), arch.mlp_bias)

    def __call__(self, x: Float[Array, "tokens width"], layout: Layout) -> Float[Array, "tokens width"]:
        return self.down_proj(swiglu(self.gate_proj(x, layout), self.up_proj(x, layout), self.limit), layout)

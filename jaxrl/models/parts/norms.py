"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.parts.weight import param


def unit_rms(x: Float[Array, "*batch width"], eps: float) -> Float[Array, "*batch width"]:
    """Scales the last axis to a root mean square of 1. The result is float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = param((width,), None, precise=True, decayed=False)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return (unit_rms(x, self.eps) * self.weight.get_value()).astype(x.dtype)

"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.weight import param


def unit_rms(x: Float[Array, "*batch width"], eps: float) -> Float[Array, "*batch width"]:
    """Scales the last axis to a root mean square of 1. The result is float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, *, zero_centred: bool = False) -> None:
        self.eps = eps
        self.zero_centred = zero_centred
        self.weight = param((width,), None, precise=True, decayed=False)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        gain = self.weight.get_value()
        if self.zero_centred:
            gain = 1 + gain.astype(jnp.float32)
        return (unit_rms(x, self.eps) * gain).astype(x.dtype)


def model_norm(arch: Architecture, width: int | None = None) -> RMSNorm:
    """The model's usual norm, over its hidden size or over `width`."""
    return RMSNorm(width or arch.width, arch.norm_eps, zero_centred=arch.zero_centred_norms)

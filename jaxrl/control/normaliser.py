"""Cumulative means and variances, for observations and returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_EPS = 1e-5
_LIMIT = 5.0  # in standard deviations


class Normaliser(NamedTuple):
    """The mean and variance of all samples so far, after a first one of mean 0 and variance 1."""

    mean: Float[Array, " *shape"]
    variance: Float[Array, " *shape"]
    seen: Float[Array, ""]  # the number of samples

    @staticmethod
    def start(*shape: int) -> "Normaliser":
        return Normaliser(jnp.zeros(shape), jnp.ones(shape), jnp.ones(()))

    def including(
        self, mean: Float[Array, " *shape"], variance: Float[Array, " *shape"], count: Int[Array, ""] | int
    ) -> "Normaliser":
        """Adds `count` samples with this mean and variance. As in Sample Factory, the latter is corrected to n - 1."""
        share = count / (self.seen + count)
        shift = mean - self.mean
        variance = variance * count / jnp.maximum(count - 1, 1)
        merged = self.variance + share * (variance - self.variance) + share * (1 - share) * shift**2
        return Normaliser(self.mean + share * shift, merged, self.seen + count)

    def apply(self, x: Float[Array, " *batch"]) -> Float[Array, " *batch"]:
        """Standardises `x`, and clips it."""
        return jnp.clip((x - self.mean) * jax.lax.rsqrt(self.variance + _EPS), -_LIMIT, _LIMIT)

    def invert(self, x: Float[Array, " *batch"]) -> Float[Array, " *batch"]:
        """Clips a standardised `x`, and returns it to the samples' units."""
        return jnp.clip(x, -_LIMIT, _LIMIT) * jnp.sqrt(self.variance + _EPS) + self.mean

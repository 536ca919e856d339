"""Keeps XLA from fusing a costly result into each of its users."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.parallel.sharding import Layout

Tree = TypeVar("Tree")


def computed_once(arrays: Tree, layout: Layout) -> Tree:
    """Has XLA compute `arrays` once, and store them. They come back unchanged, unless the first holds a NaN.

    Without this, XLA computes the rotary sines again for every head of every layer. On CPU it even fuses through a
    barrier, but not through a branch.
    """
    if layout.platform != "cpu":
        return lax.optimization_barrier(arrays)
    has_nan = jnp.isnan(jax.tree.leaves(arrays)[0]).any()
    return lax.cond(has_nan, lambda: jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), arrays), lambda: arrays)

"""From token losses to one number."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp


def token_weights(
    lengths: jax.Array, reduction: Literal["token_mean", "trajectory_mean"]
) -> tuple[jax.Array, jax.Array]:
    """Each trajectory's weight w_i and the divisor Z of  loss = sum_i w_i sum_t l_it / Z.

    `lengths` counts the loss tokens of every trajectory in the mini-batch. The sum is linear, so it may be
    accumulated over micro-batches and devices and divided once.

    token_mean (DAPO): w = 1, Z = sum of lengths.  trajectory_mean (GRPO): w = 1 / length, Z = trajectories.
    """
    chex.assert_rank(lengths, 1)
    if reduction == "token_mean":
        return jnp.ones(lengths.shape), jnp.maximum(lengths.sum(), 1)
    if reduction == "trajectory_mean":
        return 1 / jnp.maximum(lengths, 1), jnp.maximum((lengths > 0).sum(), 1)
    raise ValueError(f"Unknown reduction {reduction!r}.")

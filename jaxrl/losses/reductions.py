"""From token values to one for each sequence, and from token losses to one number."""

from typing import Literal, SupportsFloat

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real, Shaped


def sequence_sum(
    values: Shaped[Array, "*tokens"], mask: Shaped[Array, "*tokens"], sequences: Int[Array, "*tokens"], count: int
) -> Float[Array, "*tokens"]:
    """Gives each token the sum of its sequence's `values`, over `mask`.

    `sequences` has the number of each token's sequence, which is below `count`.
    """
    chex.assert_equal_shape([values, mask, sequences])
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))  # a bfloat16 sum stops growing at 256
    return jnp.zeros(count, values.dtype).at[sequences].add(jnp.where(mask, values, 0))[sequences]


def sequence_mean(
    values: Shaped[Array, "*tokens"], mask: Shaped[Array, "*tokens"], sequences: Int[Array, "*tokens"], count: int
) -> Float[Array, "*tokens"]:
    """As `sequence_sum`, but the mean."""
    lengths = sequence_sum(jnp.ones_like(values), mask, sequences, count)
    return sequence_sum(values, mask, sequences, count) / jnp.maximum(lengths, 1)


def token_weights(
    lengths: Real[Array, " trajectories"],
    reduction: Literal["token_mean", "trajectory_mean", "constant"],
    *,
    budget: SupportsFloat | None = None,
) -> tuple[Float[Array, " trajectories"], Real[Array, ""]]:
    """Each trajectory's weight w_i and the divisor Z of  loss = sum_i w_i sum_t l_it / Z.

    `lengths` counts the loss tokens of every trajectory in the mini-batch; N of them have any. The sum is linear, so
    it may be accumulated over micro-batches and devices and divided once.

    token_mean (DAPO): w = 1, Z = sum of lengths.  trajectory_mean (GRPO): w = 1 / length, Z = N.
    constant (Dr.GRPO): w = 1, Z = N x `budget`, the most tokens that a trajectory may have.
    """
    chex.assert_rank(lengths, 1)
    trajectories = jnp.maximum((lengths > 0).sum(), 1)
    if reduction == "token_mean":
        return jnp.ones(lengths.shape), jnp.maximum(lengths.sum(), 1)
    if reduction == "trajectory_mean":
        return 1 / jnp.maximum(lengths, 1), trajectories
    if reduction == "constant" and budget:
        return jnp.ones(lengths.shape), trajectories * float(budget)
    raise ValueError(f"Unknown reduction {reduction!r}, or `constant` without a budget.")

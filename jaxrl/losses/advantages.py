"""From outcomes to advantages. The last axis holds the responses to one prompt."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def group_advantages(rewards: ArrayLike, *, eps: float = 1e-6) -> jax.Array:
    """GRPO (arXiv 2402.03300): A = (R - mean) / (std + eps), with the n-1 standard deviation of each group."""
    rewards = jnp.asarray(rewards, float)
    chex.assert_axis_dimension_gt(rewards, -1, 1)
    # Shifting first makes equal rewards give exactly 0; else `eps` would magnify the mean's rounding error.
    shifted = rewards - rewards[..., :1]
    return (shifted - shifted.mean(-1, keepdims=True)) / (shifted.std(-1, ddof=1, keepdims=True) + eps)


def is_informative(correct: ArrayLike) -> jax.Array:
    """DAPO's dynamic sampling (arXiv 2503.14476, eq. 11) keeps a group if 0 < number correct < group size."""
    correct = jnp.asarray(correct, bool)
    return correct.any(-1) & ~correct.all(-1)


def overlong_penalty(lengths: ArrayLike, *, max_length: int, buffer: int) -> jax.Array:
    """DAPO's overlong shaping (eq. 13): max(0, L - (L_max - B)) / B, to subtract from the reward. B = 0 gives 0."""
    excess = jnp.clip(jnp.asarray(lengths) - (max_length - buffer), 0, buffer)
    return excess / max(buffer, 1)

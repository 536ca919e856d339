"""Losses per token. All arguments have one shape."""

import chex
import jax
import jax.numpy as jnp

_MAX_LOG_RATIO = 20.0


def clipped_surrogate(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """PPO's loss -s, with DAPO's clip-higher (arXiv 2503.14476) and the dual clip (arXiv 1912.09729).

    r = exp(log pi - log pi_old);  s = min(r A, clip(r, 1 - clip_low, 1 + clip_high) A);
    where A < 0, s = max(s, dual_clip A).

    Returns the loss, and where a clip removed the gradient.
    """
    chex.assert_equal_shape([logprobs, old_logprobs, advantages])
    ratio = jnp.exp(jnp.clip(logprobs - jax.lax.stop_gradient(old_logprobs), -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    # The same function, as bounds on r by the sign of A: no min() has a tie to halve a gradient.
    lowest = jnp.where(advantages < 0, 1 - clip_low, 0.0)
    highest = jnp.where(advantages < 0, jnp.inf if dual_clip is None else dual_clip, 1 + clip_high)
    clipped = (ratio < lowest) | (ratio > highest)
    bounded = jnp.where(clipped, jnp.clip(ratio, lowest, highest), ratio)
    return -bounded * advantages, clipped & (advantages != 0)


def kl_k3(logprobs: jax.Array, reference_logprobs: jax.Array) -> jax.Array:
    """GRPO's estimate of KL(pi || pi_ref): e^d - d - 1, with d = log pi_ref - log pi."""
    chex.assert_equal_shape([logprobs, reference_logprobs])
    d = jnp.clip(jax.lax.stop_gradient(reference_logprobs) - logprobs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return jnp.expm1(d) - d

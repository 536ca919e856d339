"""Policy and value losses for each token, and importance weights."""

from typing import Literal

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real, Scalar, Shaped

from jaxrl.losses.divergences import MAX_LOG_RATIO
from jaxrl.losses.reductions import sequence_mean


def clipped_surrogate(
    logprobs: Float[Array, "*tokens"],
    old_logprobs: Float[Array, "*tokens"],
    advantages: Real[Array, "*tokens"],
    *,
    clip_low: float | Scalar = 0.2,
    clip_high: float | Scalar = 0.2,
    dual_clip: float | Scalar | None = None,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """PPO's loss -s, with DAPO's clip-higher (arXiv 2503.14476) and the dual clip (arXiv 1912.09729).

    r = exp(log pi - log pi_old);  s = min(r A, clip(r, 1 - clip_low, 1 + clip_high) A);
    where A < 0, s = max(s, dual_clip A).

    Returns the loss, and where a clip removed the gradient.
    """
    chex.assert_equal_shape([logprobs, old_logprobs, advantages])
    ratio = _ratio(logprobs - lax.stop_gradient(old_logprobs))
    # This is the same function, written as bounds on r by the sign of A. At a tie, min() would halve the gradient.
    lowest = jnp.where(advantages < 0, 1 - clip_low, 0.0)
    highest = jnp.where(advantages < 0, jnp.inf if dual_clip is None else dual_clip, 1 + clip_high)
    clipped = (ratio < lowest) | (ratio > highest)
    bounded = jnp.where(clipped, jnp.clip(ratio, lowest, highest), ratio)
    return -bounded * advantages, clipped & (advantages != 0)


def gspo_surrogate(
    logprobs: Float[Array, "*tokens"],
    old_logprobs: Float[Array, "*tokens"],
    advantages: Real[Array, "*tokens"],
    mask: Shaped[Array, "*tokens"],
    sequences: Int[Array, "*tokens"],
    count: int,
    *,
    clip_low: float | Scalar = 3e-4,
    clip_high: float | Scalar = 4e-4,
    dual_clip: float | Scalar | None = None,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """GSPO (arXiv 2507.18071): `clipped_surrogate` with r = exp(the sequence's mean of log pi - log pi_old).

    `sequences` numbers each token's sequence, below `count`. A token's gradient is that of its own log-probability
    (the paper's GSPO-token), so a mean within each sequence gives GSPO's loss and gradient.
    """
    log_ratio = sequence_mean(lax.stop_gradient(logprobs - old_logprobs), mask, sequences, count)
    zero_with_gradient = logprobs - lax.stop_gradient(logprobs)
    return clipped_surrogate(
        zero_with_gradient, -log_ratio, advantages, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip
    )


def cispo(
    logprobs: Float[Array, "*tokens"],
    old_logprobs: Float[Array, "*tokens"],
    advantages: Real[Array, "*tokens"],
    *,
    clip_low: float | Scalar = 1.0,
    clip_high: float | Scalar = 4.0,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """CISPO (arXiv 2506.13585): -sg(clip(r, 1 - clip_low, 1 + clip_high)) A log pi. Every token keeps a gradient.

    Returns the loss, and where the weight was clipped.
    """
    chex.assert_equal_shape([logprobs, old_logprobs, advantages])
    ratio = lax.stop_gradient(_ratio(logprobs - old_logprobs))
    weight = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    return -weight * advantages * logprobs, (weight != ratio) & (advantages != 0)


def value_loss(
    values: Float[Array, "*tokens"],
    old_values: Float[Array, "*tokens"],
    returns: Real[Array, "*tokens"],
    *,
    clip: float | Scalar | None = None,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """PPO's value loss: max((V - R)^2, (V_c - R)^2) / 2, with V_c = V_old + clip(V - V_old, -clip, clip).

    Returns the loss, and where the clip removed the gradient.
    """
    chex.assert_equal_shape([values, old_values, returns])
    old_values, returns = lax.stop_gradient((old_values, returns))
    bounded = values if clip is None else jnp.clip(values, old_values - clip, old_values + clip)
    clipped = jnp.abs(bounded - returns) > jnp.abs(values - returns)
    return jnp.square(jnp.where(clipped, bounded, values) - returns) / 2, clipped


def importance_weights(
    log_ratio: Float[Array, "*tokens"],
    *,
    low: float | Scalar = 0.0,
    high: float | Scalar = 2.0,
    action: Literal["clip", "mask"] = "clip",
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """The weights w = exp(log pi_old - log pi_sampler), without gradient, for tokens that another policy sampled.

    Outside [low, high], `clip` clamps w and `mask` sets it to 0. Returns w, and where it was outside.
    """
    ratio = lax.stop_gradient(_ratio(log_ratio))
    outside = (ratio < low) | (ratio > high)
    return {"clip": jnp.clip(ratio, low, high), "mask": jnp.where(outside, 0, ratio)}[action], outside


def _ratio(log_ratio: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
    return jnp.exp(jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))

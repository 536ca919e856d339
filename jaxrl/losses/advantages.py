"""From rewards to advantages."""

from collections.abc import Sequence
from typing import Literal

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Real, Scalar, Shaped


def group_advantages(
    rewards: Shaped[ArrayLike, "*groups samples"] | Sequence[object],
    baseline: Literal["z_score", "mean", "leave_one_out"] = "z_score",
    *,
    std: Literal["sample", "population"] = "sample",
    eps: float | Scalar = 1e-6,
) -> Float[Array, "*groups samples"]:
    """Each response's advantage over its group. The last axis holds the rewards of the n responses to one prompt.

    z_score (GRPO, arXiv 2402.03300): (R - mean) / (std + eps); the `sample` deviation divides by n - 1.
    mean (Dr.GRPO, arXiv 2503.20783): R - mean.
    leave_one_out (RLOO, arXiv 2402.14740): R - the mean of the others = n / (n - 1) (R - mean).
    """
    rewards = jnp.asarray(rewards, float)
    chex.assert_axis_dimension_gt(rewards, -1, 1)
    # Shifting first makes equal rewards give exactly 0; else `eps` would magnify the mean's rounding error.
    shifted = rewards - rewards[..., :1]
    centred = shifted - shifted.mean(-1, keepdims=True)
    if baseline == "z_score":
        return centred / (shifted.std(-1, ddof={"sample": 1, "population": 0}[std], keepdims=True) + eps)
    n = rewards.shape[-1]
    return centred * {"mean": 1, "leave_one_out": n / (n - 1)}[baseline]


def gae(
    rewards: Real[Array, "*batch time"],
    values: Real[Array, "*batch time"],
    *,
    gamma: Real[ArrayLike, "..."] = 1.0,
    lam: float | Scalar = 1.0,
    last_value: Real[ArrayLike, "..."] = 0.0,
) -> tuple[Float[Array, "*batch time"], Float[Array, "*batch time"]]:
    """Generalised advantage estimation (arXiv 1506.02438), with time on the last axis.

    A_t = r_t + gamma V_{t+1} - V_t + gamma lam A_{t+1}.  Returns A and the returns A + V, without gradient.

    Pad a finished episode with rewards and values of 0, or give a `gamma` for each step that is 0 at its end.
    """
    chex.assert_equal_shape([rewards, values])
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))  # in bfloat16, a gamma of 0.999 is 1
    discounts = jnp.broadcast_to(jnp.asarray(gamma, values.dtype), values.shape)
    last = jnp.broadcast_to(jnp.asarray(last_value, values.dtype), values.shape[:-1])
    next_values = jnp.concatenate([values[..., 1:], last[..., None]], -1)
    errors = rewards + discounts * next_values - values

    def step_back(next_advantage: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = inputs
        advantage = error + lam * discount * next_advantage
        return advantage, advantage

    by_time = (jnp.moveaxis(errors, -1, 0), jnp.moveaxis(discounts, -1, 0))
    _, advantages = lax.scan(step_back, jnp.zeros_like(errors[..., 0]), by_time, reverse=True)
    advantages = jnp.moveaxis(advantages, 0, -1)
    return lax.stop_gradient((advantages, advantages + values))


def vtrace(
    rewards: Real[Array, "*batch time"],
    values: Real[Array, "*batch time"],
    log_ratio: Real[Array, "*batch time"],
    *,
    gamma: Real[ArrayLike, "..."] = 1.0,
    last_value: Real[ArrayLike, "..."] = 0.0,
) -> tuple[Float[Array, "*batch time"], Float[Array, "*batch time"]]:
    """V-trace (arXiv 1802.01561) with rho = c = min(1, pi / pi_behaviour). The other arguments are as in `gae`.

    v_t = V_t + rho (r_t + gamma V_{t+1} - V_t) + gamma c (v_{t+1} - V_{t+1});  A_t = rho (r_t + gamma v_{t+1} - V_t).
    Returns A and the targets v, without gradient.
    """
    chex.assert_equal_shape([rewards, values, log_ratio])
    rho = jnp.exp(jnp.minimum(log_ratio, 0))
    # With rho = c, v_t - V_t = A_t. That is GAE at lambda 1, with these rewards and discounts.
    return gae(rho * rewards + (1 - rho) * values, values, gamma=rho * gamma, last_value=last_value)


def whiten(
    advantages: Real[Array, "*tokens"], mask: Shaped[Array, "*tokens"], *, eps: float | Scalar = 1e-8
) -> Float[Array, "*tokens"]:
    """(A - mean) / sqrt(var + eps) over all of `mask`, with the n-1 variance; 0 elsewhere."""
    chex.assert_equal_shape([advantages, mask])
    count = mask.sum()
    mean = jnp.where(mask, advantages, 0).sum() / jnp.maximum(count, 1)
    centred = jnp.where(mask, advantages - mean, 0)
    variance = jnp.square(centred).sum() / jnp.maximum(count - 1, 1)
    return centred * lax.rsqrt(variance + eps)


def positive_part(advantages: Real[ArrayLike, "*shape"]) -> Real[Array, "*shape"]:
    """max(A, 0): better responses are reinforced, and worse ones are left alone."""
    return jnp.maximum(advantages, 0)


def distillation_advantages(
    logprobs: Float[Array, "*tokens"], teacher_logprobs: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """A = log pi_teacher - log pi. On the policy's own tokens, its policy gradient descends KL(pi || pi_teacher)."""
    chex.assert_equal_shape([logprobs, teacher_logprobs])
    return lax.stop_gradient(teacher_logprobs - logprobs)


def is_informative(correct: Shaped[chex.Array, "*groups samples"]) -> Bool[chex.Array, "*groups"]:
    """Whether 0 < number correct < group size.

    These are the groups that DAPO's dynamic sampling keeps (arXiv 2503.14476, eq. 11).
    A NumPy array stays on the host, where it need not wait for a train step.
    """
    return correct.any(-1) & ~correct.all(-1)


def overlong_penalty(
    lengths: Real[ArrayLike, "*#responses"] | Sequence[object],
    *,
    max_length: Real[ArrayLike, "*#responses"] | Sequence[object],
    buffer: int,
) -> Float[Array, "*#responses"]:
    """DAPO's overlong shaping (eq. 13): max(0, L - (L_max - B)) / B, to subtract from the reward. B = 0 gives 0."""
    excess = jnp.clip(jnp.asarray(lengths) - (jnp.asarray(max_length) - buffer), 0, buffer)
    return excess / max(buffer, 1)

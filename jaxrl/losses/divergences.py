"""KL(pi || pi_ref) and the entropy, for each token.

The estimators take the log-probabilities of tokens sampled from pi, and give the reference no gradient.
With d = log pi_ref - log pi, a `clamp` bounds the estimate's size, and beyond it there is no gradient.
"""

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Real, Scalar

MAX_LOG_RATIO = 20.0  # log-ratios are clamped to this size before `exp`, which could otherwise overflow


def kl_k1(
    logprobs: Float[Array, "*tokens"],
    reference_logprobs: Float[Array, "*tokens"],
    *,
    clamp: float | Scalar | None = None,
) -> Float[Array, "*tokens"]:
    """The k1 estimate of the KL, -d. Unbiased, but its gradient's mean is 0: it belongs in the reward."""
    return _clamped(-_log_ratio(logprobs, reference_logprobs), clamp)


def kl_k2(
    logprobs: Float[Array, "*tokens"],
    reference_logprobs: Float[Array, "*tokens"],
    *,
    clamp: float | Scalar | None = None,
) -> Float[Array, "*tokens"]:
    """The k2 estimate of the KL, d^2 / 2. Biased, but its gradient is not."""
    return _clamped(jnp.square(_log_ratio(logprobs, reference_logprobs)) / 2, clamp)


def kl_k3(
    logprobs: Float[Array, "*tokens"],
    reference_logprobs: Float[Array, "*tokens"],
    *,
    clamp: float | Scalar | None = None,
) -> Float[Array, "*tokens"]:
    """The k3 estimate of the KL, e^d - d - 1, as in GRPO. Unbiased, and never negative."""
    d = jnp.clip(_log_ratio(logprobs, reference_logprobs), -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return _clamped(jnp.expm1(d) - d, clamp)


def kl_exact(
    logits: Real[Array, "*tokens vocab"], reference_logits: Real[Array, "*tokens vocab"]
) -> Float[Array, "*tokens"]:
    """The KL itself, sum_v pi(v) (log pi(v) - log pi_ref(v)), over the last axis."""
    logprobs = jax.nn.log_softmax(logits)
    return -_expectation(logprobs, _log_ratio(logprobs, jax.nn.log_softmax(reference_logits)))


def entropy(logits: Real[Array, "*tokens vocab"]) -> Float[Array, "*tokens"]:
    """-sum_v pi(v) log pi(v), over the last axis. The bonus subtracts a multiple of it from the loss."""
    logprobs = jax.nn.log_softmax(logits)
    return -_expectation(logprobs, logprobs)


def adapt_kl_coef(coef: float, kl: float, *, target: float, samples: int, horizon: int) -> float:
    """The next KL coefficient, from the controller of arXiv 1909.08593.

    coef (1 + clip(kl / target - 1, -0.2, 0.2) samples / horizon).
    A step counts for at most one horizon, so that the coefficient stays positive.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(samples / horizon, 1))


def _expectation(
    logprobs: Float[Array, "*tokens vocab"], values: Float[Array, "*tokens vocab"]
) -> Float[Array, "*tokens"]:
    """The mean of `values` under the distribution. A token masked with a logit of -inf adds 0, not NaN."""
    return (jnp.exp(logprobs) * jnp.where(jnp.isneginf(logprobs), 0, values)).sum(-1)


def _log_ratio(
    logprobs: Float[Array, "*tokens"], reference_logprobs: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    chex.assert_equal_shape([logprobs, reference_logprobs])
    return lax.stop_gradient(reference_logprobs) - logprobs


def _clamped(estimate: Float[Array, "*tokens"], clamp: float | Scalar | None) -> Float[Array, "*tokens"]:
    return estimate if clamp is None else jnp.clip(estimate, -clamp, clamp)

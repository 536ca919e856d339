"""APPO's maths on the network's outputs, as Sample Factory 2.1.1 has it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl import losses
from jaxrl.appo_config import LearnerConfig
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.rollouts import Rollout

_MAX_LOG_RATIO = math.log(20)


class Targets(NamedTuple):
    """What each decision is trained towards."""

    advantages: Float[Array, "*games time"]
    returns: Float[Array, "*games time"]  # in the critic's units
    valid: Bool[Array, "*games time"]  # younger than `appo.max_policy_lag`


def gae_targets(
    batch: Rollout,
    last_values: Float[Array, " *games"],
    valid: Bool[Array, "*games time"],
    normaliser: Normaliser,
    config: LearnerConfig,
) -> tuple[Targets, Normaliser]:
    """Returns GAE's targets, from the stored values, and the returns' normaliser with these returns in it.

    Old decisions come first in a rollout, so they never reach the advantage of a valid one.
    """
    values = batch.values
    if config.normalise_returns:
        values = normaliser.invert(values)
        last_values = normaliser.invert(last_values)
    discounts = _discounts(batch, config.gamma)
    advantages, returns = losses.gae(
        batch.rewards, values, gamma=discounts, lam=config.gae_lambda, last_value=last_values
    )
    if config.normalise_returns:
        mean, variance = jnp.nan_to_num(jnp.stack([returns.mean(where=valid), returns.var(where=valid)]))
        normaliser = normaliser.including(mean, variance, valid.sum())
        returns = normaliser.apply(returns)
    return Targets(advantages, returns, valid), normaliser


def vtrace_targets(
    batch: Rollout,
    logits: Float[Array, "games time actions"],
    values: Float[Array, "games time"],
    last_values: Float[Array, " games"],
    valid: Bool[Array, "games time"],
    gamma: int | float,
) -> Targets:
    """Returns V-trace's targets, from the current policy's logits and values."""
    log_ratio = _log_ratio(batch, logits)
    discounts = _discounts(batch, gamma)
    advantages, returns = losses.vtrace(batch.rewards, values, log_ratio, gamma=discounts, last_value=last_values)
    return Targets(advantages, returns, valid)


def standardise(targets: Targets) -> Targets:
    """Gives the valid advantages a mean of 0 and a variance of 1."""
    return targets._replace(advantages=losses.whiten(targets.advantages, targets.valid, eps=1e-14))


def loss_sums(
    batch: Rollout,
    targets: Targets,
    logits: Float[Array, "games time actions"],
    values: Float[Array, "games time"],
    config: LearnerConfig,
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """Returns the loss and its parts, each summed over valid decisions."""
    log_ratio = _log_ratio(batch, logits)
    clip_low = 1 - 1 / (1 + config.clip)
    policy, clipped = losses.clipped_surrogate(
        log_ratio, jnp.zeros_like(log_ratio), targets.advantages, clip_low=clip_low, clip_high=config.clip
    )
    half_squares, _ = losses.value_loss(values, batch.values, targets.returns, clip=config.value_clip)
    value = 2 * config.value_coef * half_squares
    entropy = losses.entropy(logits)
    parts = {"policy_loss": policy, "value_loss": value, "entropy": entropy, "clip_fraction": clipped}
    parts["loss"] = policy + value - config.entropy_coef * entropy
    sums = {name: part.sum(where=targets.valid, dtype=jnp.float32) for name, part in parts.items()}
    return sums["loss"], sums


def _discounts(batch: Rollout, gamma: int | float) -> Float[Array, "*games time"]:
    return jnp.where(batch.ended, 0.0, gamma)


def _log_ratio(batch: Rollout, logits: Float[Array, "games time actions"]) -> Float[Array, "games time"]:
    """Returns the log of each action's probability now over its probability when it was chosen, clamped."""
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.actions[..., None], -1)[..., 0]
    return jnp.clip(logprobs - batch.logprobs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)

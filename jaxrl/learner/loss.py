"""The policy's loss on one micro-batch: the objective, importance weights, KL terms and the entropy bonus."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real, Shaped

from jaxrl import losses
from jaxrl.config import ImportanceConfig, KLConfig
from jaxrl.learner.objectives import Tokens, apply_objective
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.learner.settings import StepSettings

Metrics = dict[str, Array]

_KL_ESTIMATORS = {"k1": losses.kl_k1, "k2": losses.kl_k2, "k3": losses.kl_k3}


class PolicyOutputs(NamedTuple):
    """What the policy's forward pass gives the loss. All of it has gradients."""

    logprobs: Float[Array, " tokens"]
    entropy: Float[Array, " tokens"]
    # Over the whole vocabulary, and present only where that model's estimator is `exact`.
    reference_kl: Float[Array, " tokens"] | None = None
    teacher_kl: Float[Array, " tokens"] | None = None


def loss_sums(settings: StepSettings, batch: Batch[Array], micro: MicroBatch[Array], policy: PolicyOutputs) -> Metrics:
    """Sums the loss and the metrics over the loss tokens of `micro`, which is one micro-batch of `batch`.

    `loss` is still to be divided by the divisor from `trajectory_weights`. Two entries are not such sums: `max_gap`
    is a maximum, and `rejected` counts the tokens of each trajectory that the importance mask dropped.
    """
    if settings.supervised:
        return _cross_entropy_sums(settings, batch, micro, policy)
    mask = micro.loss_mask
    old_logprobs = lax.stop_gradient(policy.logprobs)
    if micro.old_logprobs is not None:
        old_logprobs = jnp.where(batch.on_policy, old_logprobs, micro.old_logprobs)
    gap = jnp.where(mask, jnp.abs(old_logprobs - micro.sampler_logprobs), 0)
    logged = {"tokens": jnp.ones(mask.shape), "entropy": policy.entropy, "gap": gap}

    advantages = batch.advantages[micro.trajectory] if micro.advantages is None else micro.advantages
    if micro.teacher_logprobs is not None:
        towards_teacher = losses.distillation_advantages(old_logprobs, micro.teacher_logprobs)
        advantages = advantages + settings.distill.coef * towards_teacher
        logged["distill/kl"] = -towards_teacher

    tokens = Tokens(
        logprobs=policy.logprobs,
        old_logprobs=old_logprobs,
        sampler_logprobs=micro.sampler_logprobs,
        reference_logprobs=micro.reference_logprobs,
        advantages=advantages,
        entropy=policy.entropy,
        mask=mask,
        sequences=micro.sequence,
        sequence_count=sequence_count(settings, batch),
    )
    loss, objective_metrics = apply_objective(tokens, settings.algorithm)
    logged |= objective_metrics

    kept = mask
    rejected = jnp.zeros_like(batch.lengths)
    if settings.importance.level != "none":
        log_ratio = old_logprobs - micro.sampler_logprobs
        correction, outside = importance(settings.importance, log_ratio, mask, micro.sequence, tokens.sequence_count)
        logged["mismatch/kl"] = losses.kl_k3(micro.sampler_logprobs, old_logprobs)
        loss *= correction
        if settings.rejects_tokens:
            logged["mismatch/masked"] = outside
            kept = mask & ~outside
            rejected = rejected.at[micro.trajectory].add(mask & outside)
        else:
            logged["mismatch/clipped"] = outside

    if settings.kl_in_reward:  # it is in the advantages already, and only logged here
        logged["kl"] = sampled_kl(settings.kl, old_logprobs, micro)
    elif settings.kl.coef:
        kl = sampled_kl(settings.kl, policy.logprobs, micro) if policy.reference_kl is None else policy.reference_kl
        logged["kl"] = kl
        loss += batch.kl_coef * kl
    if policy.teacher_kl is not None:
        logged["distill/kl"] = policy.teacher_kl
        loss += settings.distill.coef * policy.teacher_kl
    if settings.algorithm.entropy_coef:
        loss -= settings.algorithm.entropy_coef * policy.entropy

    # A trajectory of one sequence lies whole in this micro-batch, so `rejected` has all its rejected tokens.
    # Those of longer trajectories were counted before the step.
    weights, _ = trajectory_weights(settings, batch.lengths - (rejected if batch.rejected is None else batch.rejected))
    sums = masked_sums(logged, mask) | masked_sums({"loss": loss * weights[micro.trajectory]}, kept)
    return sums | {"max_gap": gap.max(), "rejected": rejected}


def _cross_entropy_sums(
    settings: StepSettings, batch: Batch[Array], micro: MicroBatch[Array], policy: PolicyOutputs
) -> Metrics:
    weights, _ = trajectory_weights(settings, batch.lengths)
    per_token = {
        "loss": -policy.logprobs * weights[micro.trajectory],
        "tokens": jnp.ones_like(policy.logprobs),
        "entropy": policy.entropy,
    }
    return masked_sums(per_token, micro.loss_mask) | {"rejected": jnp.zeros_like(batch.lengths)}


def masked_sums(per_token: Mapping[str, Shaped[Array, " tokens"]], mask: Bool[Array, " tokens"]) -> Metrics:
    """Sums each array over `mask`, in float32."""
    return {name: jnp.where(mask, values, 0).sum(dtype=jnp.float32) for name, values in per_token.items()}


def trajectory_weights(
    settings: StepSettings, lengths: Int[Array, " trajectories"]
) -> tuple[Float[Array, " trajectories"], Real[Array, ""]]:
    """Each trajectory's weight in the summed loss, and the divisor of that sum. `lengths` counts the loss tokens."""
    return losses.token_weights(lengths, settings.algorithm.reduction, budget=settings.token_budget)


def sequence_count(settings: StepSettings, batch: Batch[Array]) -> int:
    """The most sequences that `batch` can hold."""
    return len(batch.lengths) * settings.max_sequences


def sampled_kl(kl: KLConfig, logprobs: Float[Array, "*tokens"], micro: MicroBatch[Array]) -> Float[Array, "*tokens"]:
    """Estimates the KL to the reference model from the sampled tokens."""
    assert micro.reference_logprobs is not None
    return _KL_ESTIMATORS[kl.estimator](logprobs, micro.reference_logprobs, clamp=kl.clamp)


def importance(
    config: ImportanceConfig,
    log_ratio: Float[Array, "*tokens"],
    mask: Bool[Array, "*tokens"],
    sequences: Int[Array, "*tokens"],
    count: int,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """Each token's importance weight, and whether it was out of bounds. `log_ratio` is log pi_old - log pi_sampler."""
    if config.level == "sequence":
        log_ratio = losses.sequence_mean(log_ratio, mask, sequences, count)
    elif config.level == "product":
        log_ratio = losses.sequence_sum(log_ratio, mask, sequences, count)
    return losses.importance_weights(log_ratio, low=config.low, high=config.high, action=config.action)

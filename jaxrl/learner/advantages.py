"""Advantages: one for each trajectory from its group's rewards, or one for each token where models are involved."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl import losses
from jaxrl.config import AlgorithmConfig
from jaxrl.learner.loss import importance, sampled_kl, sequence_count
from jaxrl.learner.packing import Batch
from jaxrl.learner.settings import StepSettings

# From rewards to advantages, both [groups, samples], by the name in `algorithm.advantage`.
_GROUP_ESTIMATORS: dict[str, Callable[[ArrayLike, AlgorithmConfig], Array]] = {
    "z_score": lambda rewards, algorithm: losses.group_advantages(rewards, "z_score", std=algorithm.std),
    "mean": lambda rewards, _: losses.group_advantages(rewards, "mean"),
    "leave_one_out": lambda rewards, _: losses.group_advantages(rewards, "leave_one_out"),
    "gae": lambda rewards, _: jnp.zeros_like(rewards),  # `per_token` replaces these, once the critic has run
    "none": lambda rewards, _: jnp.zeros_like(rewards),
}

# A mini-batch's advantages, and the returns that the critic learns if there is one.
TokenAdvantages = tuple[Float[Array, "micro_batches tokens"], Float[Array, "micro_batches tokens"] | None]


def per_trajectory(
    algorithm: AlgorithmConfig, rewards: Float[ArrayLike, "groups samples"]
) -> Float[Array, "groups samples"]:
    """Compares each trajectory's reward with those of its group."""
    return _GROUP_ESTIMATORS[algorithm.advantage](rewards, algorithm)


def per_token(settings: StepSettings, batches: Sequence[Batch[Array]]) -> list[TokenAdvantages]:
    """Advantages with a critic, a KL in the reward or whitening, for all mini-batches of a step.

    They are taken together because whitening spans them all.
    """
    estimates, returns = zip(*(_estimate(settings, batch) for batch in batches), strict=True)
    advantages = jnp.stack(estimates)
    if settings.algorithm.whiten:
        advantages = losses.whiten(advantages, jnp.stack([_loss_tokens(batch) for batch in batches]))
    if settings.algorithm.positive_only:
        advantages = losses.positive_part(advantages)
    return list(zip(advantages, returns, strict=True))


def rejected_tokens(settings: StepSettings, batch: Batch[Array]) -> Int[Array, " trajectories"]:
    """Counts the tokens of each trajectory that the importance mask drops."""
    micro = batch.micro
    assert micro.old_logprobs is not None
    log_ratio = micro.old_logprobs - micro.sampler_logprobs
    count = sequence_count(settings, batch)
    _, outside = importance(settings.importance, log_ratio, micro.loss_mask, micro.sequence, count)
    return jnp.zeros_like(batch.lengths).at[micro.trajectory].add(outside & _loss_tokens(batch))


def _loss_tokens(batch: Batch[Array]) -> Bool[Array, "micro_batches tokens"]:
    """The loss mask, without the micro-batches that are not in use."""
    in_use = jnp.arange(len(batch.micro.targets)) < batch.count
    return batch.micro.loss_mask & in_use[:, None]


def _estimate(settings: StepSettings, batch: Batch[Array]) -> TokenAdvantages:
    micro = batch.micro
    mask = _loss_tokens(batch)
    kl_penalty = jnp.zeros(mask.shape)
    if settings.kl_in_reward:
        assert micro.old_logprobs is not None
        kl_penalty = jnp.where(mask, batch.kl_coef * sampled_kl(settings.kl, micro.old_logprobs, micro), 0)
    if settings.critic.enabled:
        return _gae(settings, batch, mask, kl_penalty)
    rewards = batch.rewards.at[micro.trajectory].add(-kl_penalty).reshape(-1, settings.samples_per_prompt)
    return per_trajectory(settings.algorithm, rewards).reshape(-1)[micro.trajectory], None


def _gae(
    settings: StepSettings,
    batch: Batch[Array],
    mask: Bool[Array, "micro_batches tokens"],
    kl_penalty: Float[Array, "micro_batches tokens"],
) -> TokenAdvantages:
    """Unpacks the tokens to [trajectories, time], runs GAE, and packs the results again.

    Time runs over a trajectory's loss tokens, through all its sequences and past its tools' output. Its last
    token is paid whatever part of its reward no turn has been.
    """
    micro = batch.micro
    assert micro.old_values is not None
    trajectories = len(batch.lengths)
    unpacked = (micro.trajectory, micro.offset)
    zeros = jnp.zeros((trajectories, settings.token_budget))
    last_tokens = (jnp.arange(trajectories), jnp.maximum(batch.lengths - 1, 0))
    paid_early = zeros if micro.turn_rewards is None else zeros.at[unpacked].add(jnp.where(mask, micro.turn_rewards, 0))
    rewards = paid_early.at[unpacked].add(-kl_penalty).at[last_tokens].add(batch.rewards - paid_early.sum(1))
    values = zeros.at[unpacked].add(jnp.where(mask, micro.old_values, 0))
    advantages, returns = losses.gae(rewards, values, gamma=settings.algorithm.gamma, lam=settings.algorithm.gae_lambda)
    return advantages[unpacked], returns[unpacked]

"""Advantages that need the models: a critic's, those with a KL in the reward, and whitened ones. Pure functions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.learner.objective import importance, sampled_kl, sequence_count
from jaxrl.learner.packing import Batch
from jaxrl.rollout.limits import limits


def kl_in_reward(config: Config) -> bool:
    return bool(config.kl.coef) and config.kl.placement == "reward"


def are_per_token(config: Config) -> bool:
    return config.critic.enabled or config.algorithm.whiten or kl_in_reward(config)


def of_groups(config: Config, rewards: ArrayLike) -> jax.Array:
    """`rewards` is [groups, samples]."""
    name = config.algorithm.advantage
    if name == "none" or name == "gae":
        return jnp.zeros_like(rewards)
    return losses.group_advantages(rewards, name, std=config.algorithm.std)


def per_token(config: Config, batches: Sequence[Batch]) -> list[tuple[jax.Array, jax.Array | None]]:
    """Each mini-batch's advantages and the critic's targets. Whitening spans them all."""
    advantages, returns = zip(*(_estimate(config, batch) for batch in batches), strict=True)
    stacked = jnp.stack(advantages)
    if config.algorithm.whiten:
        stacked = losses.whiten(stacked, jnp.stack([_in_use(batch) for batch in batches]))
    return list(zip(losses.positive_part(stacked) if config.algorithm.positive_only else stacked, returns, strict=True))


def rejected_tokens(config: Config, batch: Batch) -> jax.Array:
    """How many of each trajectory's tokens the importance mask drops."""
    _, outside, _ = importance(config, batch.micro, batch.micro.old_logprobs, sequence_count(config, batch))
    return jnp.zeros_like(batch.lengths).at[batch.micro.trajectory].add(outside & _in_use(batch))


def _in_use(batch: Batch) -> jax.Array:
    return batch.micro.loss_mask & (jnp.arange(len(batch.micro.targets)) < batch.count)[:, None]


def _estimate(config: Config, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
    micro, mask, algorithm = batch.micro, _in_use(batch), config.algorithm
    penalty = jnp.zeros(mask.shape)
    if kl_in_reward(config):
        penalty = jnp.where(mask, batch.kl_coef * sampled_kl(config, micro, micro.old_logprobs), 0)
    if not config.critic.enabled:
        rewards = batch.rewards.at[micro.trajectory].add(-penalty).reshape(-1, config.rollout.samples_per_prompt)
        return of_groups(config, rewards).reshape(-1)[micro.trajectory], None

    # Time runs over a trajectory's loss tokens, through its chunks and past its tools' output.
    places, count = (micro.trajectory, micro.offset), len(batch.lengths)
    empty = jnp.zeros((count, limits(config, 0).budget))
    ends = (jnp.arange(count), jnp.maximum(batch.lengths - 1, 0))
    rewards = empty.at[places].add(-penalty).at[ends].add(batch.rewards)
    values = empty.at[places].add(jnp.where(mask, micro.old_values, 0))
    advantages, returns = losses.gae(rewards, values, gamma=algorithm.gamma, lam=algorithm.gae_lambda)
    return advantages[places], returns[places]

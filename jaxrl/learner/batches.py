"""From scored groups to the mini-batches of a step."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float, Int

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.config.tasks import task_configs
from jaxrl.learner.advantages import per_trajectory
from jaxrl.learner.optimizer import learning_rate
from jaxrl.learner.packing import Batch, PackingSpec, pack, prompt_groups
from jaxrl.learner.regrouping import regroup
from jaxrl.rollout.limits import limits
from jaxrl.rollout.turn_rewards import with_turn_rewards
from jaxrl.rollout.types import Group, Trajectory

PackBatch = Callable[[], Batch[np.ndarray]]


def plan_batches(
    groups: Sequence[Group], step: int, config: Config, spec: PackingSpec, kl_coef: float = 0.0
) -> tuple[list[PackBatch], float | None]:
    """Computes the advantages of `groups`, and deals them into the mini-batches of `step`.

    Returns what packs each mini-batch, and the mean overlong penalty, which is None with no groups. There is at least
    one mini-batch, even an empty one.
    """
    algorithm = config.algorithm
    rewards, penalties = _shaped_rewards(groups, config)
    estimates = per_trajectory(algorithm, rewards)
    advantages = np.asarray(losses.positive_part(estimates) if algorithm.positive_only else estimates)

    by_group = [[attempt.trajectory for attempt in group.attempts] for group in groups]
    if config.importance.mask_old_tokens:
        by_group = [[_mask_old_tokens(trajectory) for trajectory in group] for group in by_group]
    if spec.turn_rewards:
        by_group = [
            [with_turn_rewards(own, attempt) for own, attempt in zip(trajectories, group.attempts, strict=True)]
            for trajectories, group in zip(by_group, groups, strict=True)
        ]

    def packing_arguments(
        members: Int[np.ndarray, " groups"],
    ) -> tuple[list[Trajectory], np.ndarray, PackingSpec, list[bool]]:
        trajectories = [trajectory for i in members for trajectory in by_group[i]]
        trained = [not (algorithm.mask_truncated and trajectory.truncated) for trajectory in trajectories]
        return trajectories, advantages[members].ravel(), spec, trained

    mini_batches = np.array_split(np.arange(len(groups)), max(1, min(algorithm.mini_batches, len(groups))))
    if spec.regroup and len(mini_batches) > 1:
        to_place = [prompt_groups(*packing_arguments(np.array([i]))) for i in range(len(groups))]
        mini_batches = regroup(mini_batches, to_place, spec)

    def pack_batch(members: Int[np.ndarray, " groups"]) -> Batch[np.ndarray]:
        batch = pack(*packing_arguments(members))
        batch.rewards[: rewards[members].size] = rewards[members].ravel()
        return _with_schedule(batch, config, step)._replace(kl_coef=np.float32(kl_coef))

    mean_penalty = float(penalties[: len(groups)].mean()) if groups else None
    return [partial(pack_batch, members) for members in mini_batches], mean_penalty


def make_batches(
    groups: Sequence[Group], step: int, config: Config, spec: PackingSpec, kl_coef: float = 0.0
) -> tuple[list[Batch[np.ndarray]], float | None]:
    """`plan_batches`, with every mini-batch packed at once."""
    packers, mean_penalty = plan_batches(groups, step, config, spec, kl_coef)
    return [pack_batch() for pack_batch in packers], mean_penalty


def _shaped_rewards(
    groups: Sequence[Group], config: Config
) -> tuple[Float[np.ndarray, "groups samples"], Float[np.ndarray, "groups samples"]]:
    """The rewards less their overlong penalties, and those penalties.

    A step with too few groups is padded, so that the few JAX operations on these keep their shapes and compile once.
    """
    shape = (config.rollout.prompts_per_step, config.rollout.samples_per_prompt)
    rewards = np.zeros(shape, np.float32)
    lengths = np.zeros(shape, np.float32)
    budgets = np.zeros(shape, np.float32)
    tasks = task_configs(config)
    for i, group in enumerate(groups):
        rewards[i] = [score.reward for score in group.scores]
        lengths[i] = [attempt.trajectory.length for attempt in group.attempts]
        budgets[i] = limits(tasks[group.problem.task], len(group.problem.tokens)).budget
    excess = losses.overlong_penalty(lengths, max_length=budgets, buffer=config.algorithm.overlong_buffer)
    penalties = config.algorithm.overlong_penalty * np.asarray(excess)
    rewards -= penalties
    return rewards, penalties


def _with_schedule(batch: Batch[np.ndarray], config: Config, step: int) -> Batch[np.ndarray]:
    """Sets the learning rates. The policy trains, and its schedule starts, when the critic's warm-up ends."""
    warmup = config.critic.warmup_steps if config.critic.enabled else 0
    train_policy = step > warmup
    rate = learning_rate(config.optimizer, step - warmup, config.steps - warmup) if train_policy else 0
    return batch._replace(
        learning_rate=np.float32(rate),
        critic_rate=np.float32(learning_rate(config.critic.optimizer, step, config.steps)),
        train_policy=np.bool_(train_policy),
    )


def _mask_old_tokens(trajectory: Trajectory) -> Trajectory:
    """Leaves in the loss only the tokens that the trajectory's newest weights sampled."""
    _, newest = trajectory.versions
    sequences = (
        dataclasses.replace(sequence, loss_mask=sequence.loss_mask & (sequence.versions == newest))
        for sequence in trajectory.sequences
    )
    return Trajectory(tuple(sequences))

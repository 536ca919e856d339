"""From scored groups to the mini-batches of a step."""

from collections.abc import Sequence

import numpy as np

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.rollout.types import Group
from jaxrl.train.optimizer import learning_rate
from jaxrl.train.packing import Batch, PackingSpec, pack


def make_batches(
    groups: Sequence[Group], step: int, config: Config, spec: PackingSpec
) -> tuple[list[Batch], float | None]:
    """Returns at least one batch, even an empty one, and the mean overlong penalty."""
    algorithm, rollout = config.algorithm, config.rollout
    # A short batch is padded, so that these few operations keep their shapes and compile once.
    rewards, lengths = np.zeros((2, rollout.prompts_per_step, rollout.samples_per_prompt), np.float32)
    for i, group in enumerate(groups):
        rewards[i] = [score.reward for score in group.scores]
        lengths[i] = [attempt.trajectory.length for attempt in group.attempts]
    excess = losses.overlong_penalty(lengths, max_length=rollout.max_new_tokens, buffer=algorithm.overlong_buffer)
    penalties = algorithm.overlong_penalty * np.asarray(excess)
    advantages = np.asarray(losses.group_advantages(rewards - penalties))

    batches = []
    rate = np.float32(learning_rate(config.optimizer, step, config.steps))
    for members in np.array_split(np.arange(len(groups)), max(1, min(algorithm.mini_batches, len(groups)))):
        trajectories = [attempt.trajectory for i in members.tolist() for attempt in groups[i].attempts]
        trained = [not (algorithm.mask_truncated and trajectory.truncated) for trajectory in trajectories]
        batches.append(pack(trajectories, advantages[members].ravel(), spec, trained)._replace(learning_rate=rate))
    return batches, float(penalties[: len(groups)].mean()) if groups else None

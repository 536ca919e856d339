"""From scored groups to the mini-batches of a step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.learner.advantages import of_groups
from jaxrl.learner.optimizer import learning_rate
from jaxrl.learner.packing import Batch, PackingSpec, footprint, pack
from jaxrl.rollout.limits import limits
from jaxrl.rollout.types import Group, Trajectory


def make_batches(
    groups: Sequence[Group], step: int, config: Config, spec: PackingSpec, kl_coef: float = 0.0
) -> tuple[list[Batch], float | None]:
    """Returns at least one batch, even an empty one, and the mean overlong penalty."""
    algorithm, rollout = config.algorithm, config.rollout
    # A short batch is padded, so that these few operations keep their shapes and compile once.
    rewards, lengths, budgets = np.zeros((3, rollout.prompts_per_step, rollout.samples_per_prompt), np.float32)
    for i, group in enumerate(groups):
        rewards[i] = [score.reward for score in group.scores]
        lengths[i] = [attempt.trajectory.length for attempt in group.attempts]
        budgets[i] = limits(config, len(group.problem.tokens)).budget
    excess = losses.overlong_penalty(lengths, max_length=budgets, buffer=algorithm.overlong_buffer)
    penalties = algorithm.overlong_penalty * np.asarray(excess)
    rewards -= penalties
    estimate = of_groups(config, rewards)
    advantages = np.asarray(losses.positive_part(estimate) if algorithm.positive_only else estimate)

    attempts = [[attempt.trajectory for attempt in group.attempts] for group in groups]
    if config.importance.mask_old_tokens:
        attempts = [list(map(_newest_only, group)) for group in attempts]

    def contents(members: np.ndarray) -> tuple[list[Trajectory], np.ndarray, PackingSpec, list[bool]]:
        trajectories = [trajectory for i in members for trajectory in attempts[i]]
        trained = [not (algorithm.mask_truncated and trajectory.truncated) for trajectory in trajectories]
        return trajectories, advantages[members].ravel(), spec, trained

    parts = np.array_split(np.arange(len(groups)), max(1, min(algorithm.mini_batches, len(groups))))
    if spec.regroup and len(parts) > 1:
        parts = _regrouped(parts, lambda members: footprint(*contents(members)), spec.rows)
    batches = []
    for members in parts:
        batch = pack(*contents(members))
        batch.rewards[: rewards[members].size] = rewards[members].ravel()
        batches.append(batch._replace(kl_coef=np.float32(kl_coef), **_schedule(config, step)))
    return batches, float(penalties[: len(groups)].mean()) if groups else None


def _regrouped(drawn: list[np.ndarray], needs: Callable[[np.ndarray], tuple[int, int]], rows: int) -> list[np.ndarray]:
    """Each mini-batch swaps a few groups with later ones, to end just short of a whole number of micro-batches.

    That number is the nearest, up or down, so that long responses drift neither to the early updates nor to the late.
    `needs` gives the tokens and the rows of some groups, and a micro-batch has `rows`.
    """
    order = np.concatenate(drawn)
    sizes = np.array([needs(group)[0] for group in order[:, None]])
    ends = np.cumsum([len(members) for members in drawn])[:-1]
    for start, end in zip([0, *ends], ends, strict=False):
        tokens, used = needs(order[start:end])
        wanted = max(1, round(used / rows)) * rows
        for spare in (0, 1, 2, 4, 8) if used % rows else ():
            trial = order.copy()
            _swap_towards((wanted - spare - 0.5) * tokens / used, trial[start:end], trial[end:], sizes, tokens / used)
            if needs(trial[start:end])[1] <= wanted:
                order = trial
                break
    return min(drawn, np.split(order, ends), key=lambda parts: sum(-(-needs(part)[1] // rows) for part in parts))


def _swap_towards(target: float, own: np.ndarray, others: np.ndarray, sizes: np.ndarray, row: float) -> None:
    """Swaps in place, until the sizes of `own` add up to within half a `row` of `target` or can get no nearer."""
    while abs(gap := target - sizes[own].sum()) > row / 2:
        gaps = np.abs(gap + sizes[own][:, None] - sizes[others])
        if gaps.min() > abs(gap) - 1:
            return
        i, j = np.unravel_index(gaps.argmin(), gaps.shape)
        own[i], others[j] = others[j], own[i]


def _schedule(config: Config, step: int) -> dict[str, Any]:
    """The policy's schedule starts when the critic's warm-up ends."""
    waits = config.critic.warmup_steps if config.critic.enabled else 0
    rate = learning_rate(config.optimizer, step - waits, config.steps - waits) if step > waits else 0
    return {
        "learning_rate": np.float32(rate),
        "critic_rate": np.float32(learning_rate(config.critic.optimizer, step, config.steps)),
        "train_policy": np.bool_(step > waits),
    }


def _newest_only(trajectory: Trajectory) -> Trajectory:
    newest = trajectory.versions[1]
    masked = (dataclasses.replace(s, loss_mask=s.loss_mask & (s.versions == newest)) for s in trajectory.sequences)
    return Trajectory(tuple(masked))

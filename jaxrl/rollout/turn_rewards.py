"""Finds the model's turns in a trajectory, and pays each its reward."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxrl.rollout.types import Attempt, Trajectory
from jaxrl.samplers.types import Sequence


def count_turns(trajectory: Trajectory) -> int:
    return sum(len(_turn_ends(sequence)) for sequence in trajectory.sequences)


def in_order_of_sequences(rewards: tuple[float, ...], trajectory: Trajectory) -> tuple[float, ...]:
    """A harness gives its turns' rewards in the order of its answers, and its conversations may have alternated."""
    numbers = [number for sequence in trajectory.sequences for number in sequence.turn_numbers]
    if len(set(numbers)) != len(rewards):  # They are not all from one chat.
        return rewards
    by_number = dict(zip(sorted(numbers), rewards, strict=True))
    return tuple(by_number[number] for number in numbers)


def with_turn_rewards(trained: Trajectory, attempt: Attempt) -> Trajectory:
    """Puts each turn's reward on the last loss token up to its end. `trained` is the attempt's, with its final mask.

    A turn with no such token is left out, and so its reward is paid at the trajectory's end.
    """
    if not attempt.score or not attempt.score.turn_rewards:
        return trained
    turn_rewards = iter(attempt.score.turn_rewards)
    sequences = []
    for sequence, sampled in zip(trained.sequences, attempt.trajectory.sequences, strict=True):
        rewards = np.zeros(len(sequence.response), np.float32)
        loss_tokens = np.flatnonzero(sequence.loss_mask)
        for count in np.searchsorted(loss_tokens, _turn_ends(sampled), side="right"):
            reward = next(turn_rewards)
            if count:
                rewards[loss_tokens[count - 1]] += reward
        sequences.append(replace(sequence, rewards=rewards))
    return replace(trained, sequences=tuple(sequences))


def _turn_ends(sequence: Sequence) -> Int[np.ndarray, " turns"]:
    """The last token of each stretch that the model wrote."""
    written = sequence.written
    return np.flatnonzero(written & ~np.append(written[1:], False))

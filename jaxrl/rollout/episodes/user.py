"""An episode that the user wrote. Nothing is known of it in advance, so its results are checked."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxrl.config.values import FunctionSpec, function_name
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped, UserError
from jaxrl.rewards.results import to_score
from jaxrl.rollout.episodes.failures import failing_the_episode
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory
from jaxrl.samplers.types import EpisodeFailed, Sequence
from jaxrl.user_code import load_function


class UserEpisode(EpisodeKind):
    def load(self, *, evaluating: bool = False) -> Episode:
        spec = self.config.rollout.episode
        function = load_function(spec)
        # Whether a lambda or an object returns something to await shows only when it is called.
        is_named_def = isinstance(spec, str) and inspect.isfunction(function) and function.__name__ != "<lambda>"
        if is_named_def and not inspect.iscoroutinefunction(function):
            raise _not_async(spec)
        return partial(_run_checked, spec, self.bind_arguments(function), self.limits(0, evaluating=evaluating))

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        """Bounds the sequences by `data.max_prompt_tokens`, not `prompt`, since the episode may write prompts."""
        response = self.max_new_tokens(evaluating=evaluating)
        longest = self.config.data.max_prompt_tokens + response
        sequences = self.config.rollout.max_sequences
        return Limits(prompt=longest - 1, sequence=longest, sequences=sequences, budget=sequences * response)


async def _run_checked(
    spec: FunctionSpec, function: Callable[..., object], limits: Limits, sampler: Turns, problem: Problem
) -> Trajectory:
    """Runs the episode. An error in the user's code costs one group; a result that cannot be trained stops the run."""
    with failing_the_episode(spec):
        running = function(sampler, problem)
        if not inspect.isawaitable(running):
            raise _not_async(spec)
        result = await running
    trajectory = _as_trajectory(result, function_name(spec))
    if fault := _trajectory_fault(trajectory, limits):
        raise Stopped(f"Error: the episode {function_name(spec)} {fault}.")
    return dataclasses.replace(trajectory, sequences=tuple(map(_without_greedy_tokens, trajectory.sequences)))


def _as_trajectory(result: Any, name: str) -> Trajectory:
    """Takes what an episode returned: its sequences, or a pair of those and their reward."""
    is_pair = isinstance(result, list | tuple) and len(result) == 2 and not isinstance(result[1], Sequence)
    sequences, reward = result if is_pair else (result, None)
    trajectory = sequences
    if not isinstance(sequences, Trajectory):
        trajectory = Trajectory(tuple(sequences) if isinstance(sequences, list | tuple) else (sequences,))
    if not is_pair:
        return trajectory
    # These two depend on what the model and the environment did, so they cost only the group.
    if not trajectory.sequences:
        raise EpisodeFailed(f"{name} returned a reward, but no sequence")
    try:
        return dataclasses.replace(trajectory, score=to_score(reward))
    except Exception as error:  # The user's own kind of number can raise anything.
        raise EpisodeFailed(f"{name} returned a bad reward: {error}") from None


def _not_async(spec: FunctionSpec) -> UserError:
    return UserError(f"The episode {function_name(spec)} must be an `async def`.")


def _without_greedy_tokens(sequence: Sequence) -> Sequence:
    """Takes tokens that were chosen at temperature 0 out of the loss, since they are no sample of the policy."""
    if sequence.temperatures is None:
        return sequence
    return dataclasses.replace(sequence, loss_mask=sequence.loss_mask & (sequence.temperatures > 0))


def _trajectory_fault(trajectory: Trajectory, limits: Limits) -> str | None:
    """Says why the trajectory cannot be trained on, or returns None if it can."""
    sequences = trajectory.sequences
    if not sequences or not all(isinstance(sequence, Sequence) for sequence in sequences):
        return f"must return a sequence, a list of them or a trajectory; got {list(sequences)!r:.80}"
    if len(sequences) > limits.sequences:
        return f"returned {len(sequences)} sequences. Raise rollout.max_sequences to that"
    for sequence in sequences:
        if fault := _sequence_fault(sequence, limits.sequence):
            return fault
    if trajectory.length > limits.budget:
        return (
            f"made {trajectory.length} response tokens, but rollout.max_sequences x max_new_tokens is {limits.budget}"
        )
    return None


def _sequence_fault(sequence: Sequence, longest: int) -> str | None:
    if not len(sequence.prompt) or not len(sequence.response):
        return "made a sequence with an empty prompt or response"
    optional = () if sequence.temperatures is None else ("temperatures",)
    for field in ("response", "logprobs", "loss_mask", "versions", *optional):
        value = getattr(sequence, field)
        if not isinstance(value, np.ndarray) or value.shape != (len(sequence.response),):
            return f"made a sequence whose `{field}` is not a NumPy array with one entry for each response token"
    if sequence.loss_mask.dtype != bool:
        return f"made a `loss_mask` of {sequence.loss_mask.dtype}, not of bool"
    length = len(sequence.prompt) + len(sequence.response)
    if length > longest:
        return f"made a sequence of {length} tokens, but data.max_prompt_tokens + max_new_tokens is {longest}"
    return None

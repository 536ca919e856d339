"""Episodes: async functions from a sampler and a problem to a trajectory."""

import dataclasses
import inspect
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl.config import Config, DelethinkConfig
from jaxrl.config.values import FunctionSpec, is_user_function
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped, UserError
from jaxrl.rollout.calculator import calculator
from jaxrl.rollout.limits import Limits
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Trajectory
from jaxrl.samplers.types import EpisodeFailed, Sequence
from jaxrl.user_code import describe_error, load_function


async def single_turn(sampler: Turns, problem: Problem) -> Trajectory:
    return Trajectory((await sampler.generate(problem.tokens),))


async def delethink(sampler: Turns, problem: Problem, config: DelethinkConfig, chunks: int) -> Trajectory:
    """The Markovian thinker (arXiv 2510.06557): each chunk sees only the prompt and the trace's head and tail."""
    context = sampler.max_new_tokens - len(problem.tokens) * (config.budget == "context")
    carry, made = np.zeros(0, np.int32), list[Sequence]()
    while True:
        made.append(await sampler.generate(np.concatenate([problem.tokens, carry]), context - len(carry)))
        seen = np.concatenate([carry, made[-1].response])
        if made[-1].finish_reason == "stop" or len(made) == chunks:
            trace = np.concatenate([chunk.response for chunk in made])
            return Trajectory(tuple(made), shown=trace if config.reward_sees == "trace" else seen)
        carry = np.concatenate([seen[: config.keep_head], seen[len(seen) - config.keep_tail :]])


def load_episode(config: Config, limits: Limits, *, evaluating: bool = False) -> Episode:
    name, args = config.rollout.episode, config.rollout.episode_args
    if name in ("single_turn", "delethink") and args:
        raise UserError(f"The episode `{name}` takes no rollout.episode_args.")
    if name == "delethink":
        chunks = (evaluating and config.eval.chunks) or config.delethink.chunks
        return partial(delethink, config=config.delethink, chunks=chunks)
    built_in: dict[str, Any] = {"single_turn": single_turn, "calculator": calculator}
    function = load_function(name) if is_user_function(name) else built_in[str(name)]
    if not inspect.iscoroutinefunction(function):
        raise UserError(f"The episode {name} must be an `async def`.")
    try:
        inspect.signature(function).bind(None, None, **args)
    except TypeError as error:
        raise UserError(
            f"Cannot call {name} with a sampler, a problem and rollout.episode_args={args}: {error}."
        ) from None
    episode = partial(function, **args)
    return partial(_users, name, episode, limits) if is_user_function(name) else episode


async def _users(name: FunctionSpec, function: Any, limits: Limits, sampler: Turns, problem: Problem) -> Trajectory:
    """An error in the user's code costs one group. A result that cannot be trained on stops the run."""
    try:
        result = await function(sampler, problem)
    except (EpisodeFailed, Stopped, UserError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise EpisodeFailed(describe_error(error, name)) from None
    if not isinstance(result, Trajectory):
        result = Trajectory(tuple(result) if isinstance(result, list | tuple) else (result,))
    if fault := _fault(result, limits):
        raise Stopped(f"Error: the episode {name} {fault}.")
    return dataclasses.replace(result, sequences=tuple(map(_without_greedy_tokens, result.sequences)))


def _without_greedy_tokens(sequence: Sequence) -> Sequence:
    """Tokens taken at temperature 0 are no sample of the policy, so they leave the loss."""
    if sequence.temperatures is None:
        return sequence
    return dataclasses.replace(sequence, loss_mask=sequence.loss_mask & (sequence.temperatures > 0))


def _fault(trajectory: Trajectory, limits: Limits) -> str | None:
    made = trajectory.sequences
    if not made or not all(isinstance(sequence, Sequence) for sequence in made):
        return f"must return a sequence, a list of them or a trajectory; got {list(made)!r:.80}"
    if len(made) > limits.sequences:
        return f"returned {len(made)} sequences. Raise rollout.max_sequences to that"
    for sequence in made:
        if not len(sequence.prompt) or not len(sequence.response):
            return "made a sequence with an empty prompt or response"
        optional = () if sequence.temperatures is None else ("temperatures",)
        for field in ("response", "logprobs", "loss_mask", "versions", *optional):
            value = getattr(sequence, field)
            if not isinstance(value, np.ndarray) or value.shape != (len(sequence.response),):
                return f"made a sequence whose `{field}` is not a NumPy array with one entry for each response token"
        if sequence.loss_mask.dtype != bool:
            return f"made a `loss_mask` of {sequence.loss_mask.dtype}, not of bool"
        if (length := len(sequence.prompt) + len(sequence.response)) > limits.sequence:
            return (
                f"made a sequence of {length} tokens, but data.max_prompt_tokens + max_new_tokens is {limits.sequence}"
            )
    if trajectory.length > limits.budget:
        return (
            f"made {trajectory.length} response tokens, but rollout.max_sequences x max_new_tokens is {limits.budget}"
        )
    return None

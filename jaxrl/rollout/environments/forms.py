"""The forms in which Gymnasium's and the older Gym's environments take a seed and return their results."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np

from jaxrl.data.types import Message
from jaxrl.rollout.environments.instance import Instance
from jaxrl.samplers.types import EpisodeFailed


class WrongForm(Exception):
    """An environment does not follow the protocol. The message goes on from "the environment"."""


@dataclass(frozen=True)
class Step:
    """What an action led to."""

    observation: list[Message]  # empty if the episode is over
    reward: float
    is_success: bool


async def reset(instance: Instance, seed: int) -> list[Message]:
    """Starts the environment, with the seed if it can take one. Returns the first observation."""
    environment = instance.environment
    for name in ("reset", "step"):
        if not callable(getattr(environment, name, None)):
            raise WrongForm(
                f"must be an object with `reset` and `step`; got {environment!r:.80}, which has no `{name}`"
            )
    parameters = _parameters(environment.reset)
    takes_seed = "seed" in parameters
    if not takes_seed and callable(getattr(environment, "seed", None)):
        # Before `**kwargs` is tried: the older Gym's wrappers hand those to a `reset` that takes none.
        await instance.call("seed", seed)
    elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        takes_seed = True
    result = await instance.call("reset", **({"seed": seed} if takes_seed else {}))
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None):
        result = result[0]
    messages = _messages(result, "reset")
    if all(message["role"] != "user" for message in messages):
        raise WrongForm("must have a `user` message in the observation that `reset` returns")
    return messages


async def step(instance: Instance, action: str) -> Step:
    result = await instance.call("step", action)
    match result:
        case (observation, reward, terminated, truncated, Mapping() | None as info):
            terminated = _flag(terminated, "terminated")
            truncated = _flag(truncated, "truncated")
        case (observation, reward, done, Mapping() | None as info):
            done = _flag(done, "done")
            truncated = done and bool((info or {}).get("TimeLimit.truncated"))
            terminated = done and not truncated
        case _:
            raise WrongForm(
                "must return (observation, reward, terminated, truncated, info) or (observation, reward, done, info) "
                f"from `step`; got {result!r:.120}"
            )
    number = _reward(reward)
    stated = (info or {}).get("is_success")
    return Step(
        observation=[] if terminated or truncated else _messages(observation, "step"),
        reward=number,
        is_success=terminated and number > 0 if stated is None else _flag(stated, 'info["is_success"]'),
    )


def _parameters(method: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(method).parameters
    except ValueError:  # It is not written in Python.
        return {}


def _messages(observation: object, method: str) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if isinstance(observation, list) and observation and all(map(_is_message, observation)):
        return observation
    raise WrongForm(
        f"must return text from `{method}` as its observation, or a list of messages with `content` as text and the "
        f"`role` system, user or tool; got {observation!r:.120}"
    )


def _is_message(value: object) -> bool:
    match value:
        case {"role": "system" | "user" | "tool", "content": str()}:
            return True
    return False


def _reward(value: object) -> float:
    # NumPy's arrays and texts have `__float__` too.
    if not isinstance(value, SupportsFloat) or isinstance(value, str) or getattr(value, "ndim", 0) > 0:
        raise WrongForm(f"must return a number from `step` as its reward; got {value!r:.80}")
    if not math.isfinite(value):
        raise EpisodeFailed(f"the environment's `step` returned the reward {value}")
    return float(value)


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, int | float | np.bool_ | np.number) or value not in (0, 1):
        raise WrongForm(f"must return true or false from `step` as `{name}`; got {value!r:.80}")
    return bool(value)

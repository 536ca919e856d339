"""AdamW with clipping, and its schedule."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl.config import OptimizerConfig
from jaxrl.models.transformer import Params


class TrainState(NamedTuple):
    params: Params  # the trained weights, in float32
    adam: optax.ScaleByAdamState


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. It is data to the train step, so changing it compiles nothing."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.learning_rate * (config.final_fraction + (1 - config.final_fraction) * left)


def apply_gradients(
    state: TrainState, grads: Params, rate: jax.Array, config: OptimizerConfig
) -> tuple[TrainState, jax.Array]:
    """Returns the new state and the norm before clipping. A gradient that is not finite changes nothing."""
    norm = optax.tree.norm(grads)
    if config.clip_norm is not None:
        grads = optax.tree.scale(config.clip_norm / jnp.maximum(norm, config.clip_norm), grads)
    matrices = {name: not name.endswith(("norm.weight", ".bias")) for name in grads}
    updates, adam = optax.scale_by_adam(config.b1, config.b2, config.eps).update(grads, state.adam)
    params = {
        name: weight - rate * (updates[name] + config.weight_decay * matrices[name] * weight)
        for name, weight in state.params.items()
    }
    return optax.tree.where(jnp.isfinite(norm), TrainState(params, adam), state), norm

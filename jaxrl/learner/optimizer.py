"""AdamW with gradient clipping, and its learning-rate schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl.config import OptimizerConfig
from jaxrl.models.transformer import Params


class TrainState(NamedTuple):
    """Everything that an update changes."""

    params: Params  # the trained weights, in float32
    adam: optax.ScaleByAdamState
    critic: "TrainState | None" = None


class _WeightState(NamedTuple):
    """One weight and Adam's two moments for it."""

    weight: Float[Array, "*shape"]
    mu: Float[Array, "*shape"]
    nu: Float[Array, "*shape"]


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. It is an input of the train step, so changing it compiles nothing."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
    return config.learning_rate * (config.final_fraction + (1 - config.final_fraction) * decay)


def apply_gradients(
    state: TrainState,
    grads: Params,
    rate: Float[ArrayLike, ""],
    config: OptimizerConfig,
    enabled: Bool[ArrayLike, ""] = True,
    *,
    decayed: Callable[[str], bool] = lambda _: True,
) -> tuple[TrainState, Float[Array, ""]]:
    """Makes one AdamW update. Returns the new state, and the gradient's norm before clipping.

    Nothing changes if the gradient is not finite, or if not `enabled`. `decayed` says which weights decay, by name.
    """
    norm = optax.tree.norm(grads)
    applies = jnp.isfinite(norm) & enabled
    scale = 1 if config.clip_norm is None else config.clip_norm / jnp.maximum(norm, config.clip_norm)

    def adamw(decay: float, grad: Float[Array, "..."], old: _WeightState) -> _WeightState:
        adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
        direction, moments = adam.update(scale * grad, optax.ScaleByAdamState(state.adam.count, old.mu, old.nu))
        new = _WeightState(old.weight - rate * (direction + decay * old.weight), moments.mu, moments.nu)
        return optax.tree.where(applies, new, old)

    params, mu, nu = {}, {}, {}
    for name, weight in state.params.items():
        update = partial(adamw, config.weight_decay if decayed(name) else 0.0)
        old = _WeightState(weight, state.adam.mu[name], state.adam.nu[name])
        if jax.typeof(old.mu).memory_space == jax.memory.Space.Host:
            params[name], mu[name], nu[name] = _update_from_host(update, grads[name], old)
        else:
            params[name], mu[name], nu[name] = update(grads[name], old)
    count = jnp.where(applies, state.adam.count + 1, state.adam.count)
    return state._replace(params=params, adam=optax.ScaleByAdamState(count, mu, nu)), norm


def _update_from_host(
    update: Callable[[Array, _WeightState], _WeightState], grad: Float[Array, "..."], state: _WeightState
) -> _WeightState:
    """Updates a weight whose moments are in host memory.

    Those of a stack of layers come to the device one layer at a time. All at once, they would raise the peak of
    memory instead of lowering it.
    """
    device = jax.memory.Space.Device
    if grad.ndim < 3:
        return update(grad, jax.device_put(state, device))

    def update_layer(layer: Int[Array, ""], stacks: _WeightState) -> _WeightState:
        def read(stack: Array) -> Array:
            return lax.dynamic_slice_in_dim(stack, layer, 1, allow_negative_indices=False)

        def write(stack: Array, new: Array) -> Array:
            new = jax.device_put(new, jax.typeof(stack).memory_space)
            return lax.dynamic_update_slice_in_dim(stack, new, layer, 0, allow_negative_indices=False)

        updated = update(read(grad), jax.device_put(jax.tree.map(read, stacks), device))
        return jax.tree.map(write, stacks, updated)

    return lax.fori_loop(0, len(grad), update_layer, state)

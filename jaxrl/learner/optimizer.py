"""AdamW with clipping, and its schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxrl.config import OptimizerConfig
from jaxrl.models.transformer import Params

_Entry = tuple[Any, ...]  # a weight and its two moments


class TrainState(NamedTuple):
    params: Params  # the trained weights, in float32
    adam: optax.ScaleByAdamState
    critic: Any = None  # its own TrainState


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. It is data to the train step, so changing it compiles nothing."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return config.learning_rate * (config.final_fraction + (1 - config.final_fraction) * left)


def apply_gradients(
    state: TrainState,
    grads: Params,
    rate: jax.Array,
    config: OptimizerConfig,
    enabled: Any = True,
    *,
    decayed: Callable[[str], bool] = lambda _: True,
) -> tuple[TrainState, jax.Array]:
    """Returns the new state and the norm before clipping. A gradient that is not finite changes nothing."""
    norm = optax.tree.norm(grads)
    finite, count = jnp.isfinite(norm) & enabled, state.adam.count
    scale = 1 if config.clip_norm is None else config.clip_norm / jnp.maximum(norm, config.clip_norm)

    def adamw(decay: float, grad: jax.Array, old: _Entry) -> _Entry:
        adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
        update, moments = adam.update(scale * grad, optax.ScaleByAdamState(count, old[1], old[2]))
        return optax.tree.where(finite, (old[0] - rate * (update + decay * old[0]), *moments[1:]), old)

    new = {}
    for name, weight in state.params.items():
        update = partial(adamw, config.weight_decay if decayed(name) else 0.0)
        entry = (weight, state.adam.mu[name], state.adam.nu[name])
        on_host = jax.typeof(entry[1]).memory_space == jax.memory.Space.Host
        new[name] = _update_from_host(update, grads[name], entry) if on_host else update(grads[name], entry)
    params, mu, nu = ({name: entry[i] for name, entry in new.items()} for i in range(3))
    return state._replace(params=params, adam=optax.ScaleByAdamState(count + finite, mu, nu)), norm


def _update_from_host(update: Callable[[jax.Array, _Entry], _Entry], grad: jax.Array, entry: _Entry) -> _Entry:
    """Brings a stack's moments over one layer at a time. All at once, they would raise the peak, not lower it."""
    device = jax.memory.Space.Device
    if grad.ndim < 3:
        return update(grad, jax.device_put(entry, device))

    def one_layer(i: jax.Array, entry: _Entry) -> _Entry:
        layer = [lax.dynamic_slice_in_dim(x, i, 1, allow_negative_indices=False) for x in (grad, *entry)]
        new = update(layer[0], jax.device_put(tuple(layer[1:]), device))
        new = tuple(jax.device_put(x, jax.typeof(old).memory_space) for x, old in zip(new, entry, strict=True))
        return jax.tree.map(
            lambda old, x: lax.dynamic_update_slice_in_dim(old, x, i, 0, allow_negative_indices=False), entry, new
        )

    return lax.fori_loop(0, len(grad), one_layer, entry)

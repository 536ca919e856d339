"""The exact KL between two models' next-token distributions, without ever holding tokens x vocabulary."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.kernels.head import precision_of
from jaxrl.losses import kl_exact
from jaxrl.parallel.sharding import Layout

_TOKENS_PER_TILE = {"cpu": 128, "gpu": 512, "tpu": 512}

# A model's head input [tokens, width] and its output table [vocab, width].
Head = tuple[jax.Array, jax.Array]


def exact_kl(policy: Head, other: Head, needed: jax.Array, temperature: float | jax.Array, layout: Layout) -> jax.Array:
    """KL(policy || other) at each token; 0 where not `needed`. Each device takes its needed tokens first."""
    shards = layout.shards("tokens")
    local = needed.reshape(shards, -1)
    height = math.gcd(_TOKENS_PER_TILE[layout.platform], local.shape[1])
    order = jnp.argsort(~local, axis=1, stable=True)
    tables = [replace(layout, dtype=hidden.dtype).fetch(table, ("vocab", "embed")) for hidden, table in (policy, other)]

    def tiles(hidden: jax.Array) -> jax.Array:
        ordered = jnp.take_along_axis(hidden.reshape(*local.shape, -1), order[..., None], 1)
        return layout.constrain(ordered.reshape(shards, -1, height, hidden.shape[1]).swapaxes(0, 1), None, "tokens")

    def divergence(temperatures: jax.Array, *hidden: jax.Array) -> jax.Array:
        logits = [
            jnp.einsum(
                "std,vd->stv", rows, table, precision=precision_of(rows.dtype), preferred_element_type=jnp.float32
            )
            / temperatures
            for rows, table in zip(hidden, tables, strict=True)
        ]
        return kl_exact(*(layout.constrain(x, "tokens", None, "vocab") for x in logits))

    @jax.checkpoint
    def one_tile(inputs: tuple[jax.Array, ...]) -> jax.Array:
        return lax.cond(inputs[0], divergence, lambda *_: jnp.zeros((shards, height), jnp.float32), *inputs[1:])

    in_use = jnp.arange(0, local.shape[1], height) < local.sum(1).max()
    temperatures = tiles(jnp.full(needed.shape, temperature, jnp.float32)[:, None])
    inputs = (in_use, temperatures, tiles(policy[0]), tiles(other[0]))
    values = lax.map(one_tile, inputs).swapaxes(0, 1).reshape(local.shape)
    return jnp.where(needed, jnp.take_along_axis(values, jnp.argsort(order, axis=1), 1).reshape(-1), 0)

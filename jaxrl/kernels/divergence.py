"""The exact KL between two models' next-token distributions, without ever holding tokens x vocabulary."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxrl.kernels.head import precision_of, soft_capped
from jaxrl.losses import kl_exact
from jaxrl.parallel.sharding import Layout

_TOKENS_PER_TILE = {"cpu": 128, "gpu": 512, "tpu": 512}


def exact_kl(
    policy: tuple[Float[Array, "tokens width"], Float[Array, "vocab width"]],
    other: tuple[Float[Array, "tokens other_width"], Float[Array, "vocab other_width"]],
    needed: Bool[Array, " tokens"],
    temperature: Float[Array, " tokens"] | float,
    layout: Layout,
    *,
    softcaps: tuple[float | None, float | None] = (None, None),
) -> Float[Array, " tokens"]:
    """KL(policy || other) at each token, and 0 where not `needed`. Each model gives its hidden states and output table.

    `softcaps` has each model's cap on its logits, in the same order.

    Each device sorts its needed tokens first and takes them a tile at a time. Tiles that no device needs are skipped.
    """
    shards = layout.shards("tokens")
    needed_by_shard = needed.reshape(shards, -1)
    shard_tokens = needed_by_shard.shape[1]
    tile_size = math.gcd(_TOKENS_PER_TILE[layout.platform], shard_tokens)
    order = jnp.argsort(~needed_by_shard, axis=1, stable=True)
    tables = [replace(layout, dtype=hidden.dtype).fetch(table, ("vocab", "embed")) for hidden, table in (policy, other)]

    def to_tiles(x: Float[Array, "tokens width"]) -> Float[Array, "tiles shards tile width"]:
        ordered = jnp.take_along_axis(x.reshape(shards, shard_tokens, -1), order[..., None], 1)
        return layout.constrain(ordered.reshape(shards, -1, tile_size, x.shape[1]).swapaxes(0, 1), None, "tokens")

    def tile_kl(temperatures: Float[Array, "shards tile 1"], *hidden: Array) -> Float[Array, "shards tile"]:
        logits = []
        for rows, table, cap in zip(hidden, tables, softcaps, strict=True):
            precision = precision_of(rows.dtype)
            products = jnp.einsum("std,vd->stv", rows, table, precision=precision, preferred_element_type=jnp.float32)
            logits.append(soft_capped(products, cap) / temperatures)
        return kl_exact(*(layout.constrain(x, "tokens", None, "vocab") for x in logits))

    @jax.checkpoint
    def tile_kl_if_needed(inputs: tuple[Array, ...]) -> Float[Array, "shards tile"]:
        is_needed, *operands = inputs
        return lax.cond(is_needed, tile_kl, lambda *_: jnp.zeros((shards, tile_size), jnp.float32), *operands)

    tile_is_needed = jnp.arange(0, shard_tokens, tile_size) < needed_by_shard.sum(1).max()
    temperatures = to_tiles(jnp.full(needed.shape, temperature, jnp.float32)[:, None])
    by_tile = lax.map(tile_kl_if_needed, (tile_is_needed, temperatures, to_tiles(policy[0]), to_tiles(other[0])))
    kl = by_tile.swapaxes(0, 1).reshape(shards, shard_tokens)
    return jnp.where(needed, jnp.take_along_axis(kl, jnp.argsort(order, axis=1), 1).reshape(-1), 0)

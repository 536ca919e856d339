"""Paged attention on GPU. The fused kernel takes one query for each sequence, so it decodes, and XLA prefills."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged import tiled
from jaxrl.kernels.paged.types import LayerCache, PagedBatch, Scoring
from jaxrl.parallel.sharding import Layout


class Sequences(NamedTuple):
    page_tables: Int[Array, "tokens columns"]
    lengths: Int[Array, " tokens"]


def plan(batch: PagedBatch[Array], cache: LayerCache, window: int | None, layout: Layout) -> Sequences | tiled.Plan:
    if not (batch.is_decoding and layout.fused_on_gpu):
        return tiled.plan(batch, cache, window, layout)
    return Sequences(batch.page_tables, jnp.where(batch.live, batch.positions + 1, 0))


def attend(
    queries: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    scoring: Scoring,
    plan: Sequences | tiled.Plan,
    layout: Layout,
) -> Float[Array, "tokens heads value_dim"]:
    if isinstance(plan, tiled.Plan):
        return tiled.attend(queries, cache, scoring, plan, layout)
    from jaxrl.kernels.gpu.decoding import decode

    return decode(queries, tiled.keys_of(cache), cache.get("values"), scoring, plan.page_tables, plan.lengths)

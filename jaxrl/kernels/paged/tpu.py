"""Paged attention on TPU, by JAX's `ragged_paged_attention`, for both prefill and decoding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged.types import (
    CacheArray,
    CacheSize,
    LayerCache,
    PagedBatch,
    Scoring,
    page_to_write,
    span_of_slots,
)
from jaxrl.parallel.sharding import Layout, round_up

_LANES = 128
_KEYS_PER_TURN = 1024  # of 128 lanes; of wider ones, as many bytes
_PREFILL_QUERIES_PER_TURN = 32
_DECODING_QUERIES_PER_TURN = 8
_VMEM_BYTES = 32 * 2**20


def describe(size: CacheSize, kv_heads: int, head_dim: int, layout: Layout) -> dict[str, CacheArray]:
    """Each head's key and value lie side by side. The kernel needs whole tiles, so odd sizes are padded."""
    shards = layout.shards("heads")
    on_device = kv_heads // shards
    padded = pl.next_power_of_2(on_device) if on_device <= 8 else round_up(on_device, 8)
    shape = (size.pages, size.page_size, 2 * padded * shards, round_up(head_dim, _LANES))
    return {"keys_and_values": CacheArray(shape, ("pages", None, "heads", None), layout.dtype)}


def write(
    cache: LayerCache,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"],
    batch: PagedBatch,
) -> LayerCache:
    stored = cache["keys_and_values"]
    pages, page_size, heads, dim = stored.shape
    paired = jnp.stack([keys, values], axis=2).reshape(len(keys), -1, keys.shape[2]).astype(stored.dtype)
    where = (page_to_write(batch, page_size, pages), batch.positions % page_size)
    return {"keys_and_values": stored.at[where].set(_padded(paired, heads, dim), mode="drop")}


class Plan(NamedTuple):
    page_tables: Int[Array, "slots columns"]
    lengths: Int[Array, " slots"]
    first_tokens: Int[Array, " bounds"]  # of each slot, and then the end of the last
    slots_in_use: Int[Array, "1"]


def plan(batch: PagedBatch[Array], cache: LayerCache, window: int | None, layout: Layout) -> Plan:
    added, lengths = span_of_slots(batch)
    # The kernel takes no empty sequence, and at least one, so an idle slot attends to a key that nobody needs.
    added = jnp.ones_like(added) if batch.is_decoding else added.at[0].max(1)
    first_tokens = jnp.cumulative_sum(added, include_initial=True)
    return Plan(batch.page_tables, jnp.maximum(lengths, 1), first_tokens, jnp.count_nonzero(added).reshape(1))


def attend(
    queries: Float[Array, "tokens heads dim"], cache: LayerCache, scoring: Scoring, plan: Plan, layout: Layout
) -> Float[Array, "tokens heads dim"]:
    stored = cache["keys_and_values"]
    tokens, heads, dim = queries.shape
    is_decoding = tokens <= len(plan.lengths)
    queries_per_turn = _DECODING_QUERIES_PER_TURN if is_decoding else _PREFILL_QUERIES_PER_TURN
    keys_per_turn = _KEYS_PER_TURN * _LANES // stored.shape[3]
    assert scoring.sinks is None, "`describe_pages` has to be told of sinks"
    attended = ragged_paged_attention(
        _padded(queries, heads // scoring.kv_heads * stored.shape[2] // 2, stored.shape[3]),
        stored,
        kv_lens=plan.lengths,
        page_indices=plan.page_tables,
        cu_q_lens=plan.first_tokens,
        num_seqs=plan.slots_in_use,
        sm_scale=scoring.scale,
        sliding_window=scoring.window,
        num_kv_pages_per_block=min(max(1, keys_per_turn // stored.shape[1]), plan.page_tables.shape[1]),
        num_queries_per_block=min(queries_per_turn, tokens),
        vmem_limit_bytes=_VMEM_BYTES,
    )
    return attended[:, :heads, :dim]


def _padded(x: Array, heads: int, dim: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, heads - x.shape[1]), (0, dim - x.shape[2])))

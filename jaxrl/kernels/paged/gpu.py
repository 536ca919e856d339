"""Paged attention on GPU. The kernels take one query for each sequence, so they decode, and XLA prefills.

JAX's kernel has no window, sinks or latent cache, and JAX 0.12 no longer has it. `gpu_decoding.py` does those.
"""

from importlib.util import find_spec
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged import gpu_decoding, tiled
from jaxrl.kernels.paged.types import LayerCache, PagedBatch, Scoring
from jaxrl.parallel.sharding import Layout, round_up

JAX_HAS_KERNEL = find_spec("jax.experimental.pallas.ops.gpu.paged_attention") is not None
_ENOUGH_BLOCKS = 512  # thread blocks, to keep every multiprocessor busy
_MOST_SPLITS = 16
_BYTES_PER_TURN = 2**15  # of keys; with as many values, in two stages, they fit in shared memory


class Sequences(NamedTuple):
    page_tables: Int[Array, "tokens columns"]
    lengths: Int[Array, " tokens"]


def plan(batch: PagedBatch[Array], cache: LayerCache, window: int | None, layout: Layout) -> Sequences | tiled.Plan:
    suits_triton = tiled.keys_of(cache).shape[3] % gpu_decoding.LEAST_TILE == 0
    if not (batch.is_decoding and suits_triton):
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
    tokens, _, dim = queries.shape
    # A narrow batch splits each sequence's pages over several thread blocks.
    splits = min(_MOST_SPLITS, pl.next_power_of_2(-(-_ENOUGH_BLOCKS // (tokens * scoring.kv_heads))))
    is_plain = "values" in cache and not scoring.window and scoring.sinks is None
    if not (JAX_HAS_KERNEL and is_plain and dim == pl.next_power_of_2(dim)):
        return gpu_decoding.decode(queries, cache, scoring, plan.page_tables, plan.lengths, splits, layout.interpret)
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    keys = cache["keys"]
    page_bytes = keys.shape[2] * dim * keys.dtype.itemsize
    pages_per_turn = max(1, _BYTES_PER_TURN // page_bytes)
    columns = plan.page_tables.shape[1]
    padded = pl.next_power_of_2(round_up(columns, splits * pages_per_turn))
    return paged_attention(
        (queries.astype(jnp.float32) * scoring.scale).astype(keys.dtype),
        keys,
        cache["values"],
        jnp.pad(plan.page_tables, ((0, 0), (0, padded - columns))),
        plan.lengths,
        pages_per_compute_block=pages_per_turn,
        k_splits=splits,
        num_warps=4,
        interpret=layout.interpret,
    )

"""Paged attention on GPU. JAX's kernel takes one query for each sequence, so it decodes, and XLA prefills.

JAX 0.12 no longer has that kernel. There XLA decodes too.
"""

from importlib.util import find_spec
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged import tiled
from jaxrl.kernels.paged.types import LayerCache, PagedBatch
from jaxrl.parallel.sharding import Layout, round_up

JAX_HAS_KERNEL = find_spec("jax.experimental.pallas.ops.gpu.paged_attention") is not None
_ENOUGH_BLOCKS = 512  # thread blocks, to keep every multiprocessor busy
_MOST_SPLITS = 16
_BYTES_PER_TURN = 2**15  # of keys; with as many values, in two stages, they fit in shared memory


class Sequences(NamedTuple):
    page_tables: Int[Array, "tokens columns"]
    lengths: Int[Array, " tokens"]


def plan(batch: PagedBatch[Array], cache: LayerCache, layout: Layout) -> Sequences | tiled.Plan:
    dim = cache["keys"].shape[3]
    suits_triton = dim == pl.next_power_of_2(dim)
    if not (JAX_HAS_KERNEL and batch.is_decoding and suits_triton):
        return tiled.plan(batch, cache, layout)
    return Sequences(batch.page_tables, jnp.where(batch.live, batch.positions + 1, 0))


def attend(
    queries: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    kv_heads: int,
    plan: Sequences | tiled.Plan,
    layout: Layout,
) -> Float[Array, "tokens heads dim"]:
    if isinstance(plan, tiled.Plan):
        return tiled.attend(queries, cache, kv_heads, plan, layout)
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    tokens, _, dim = queries.shape
    keys = cache["keys"]
    page_bytes = keys.shape[2] * dim * keys.dtype.itemsize
    pages_per_turn = max(1, _BYTES_PER_TURN // page_bytes)
    # A narrow batch splits each sequence's pages over several thread blocks.
    splits = min(_MOST_SPLITS, pl.next_power_of_2(-(-_ENOUGH_BLOCKS // (tokens * kv_heads))))
    columns = plan.page_tables.shape[1]
    padded = pl.next_power_of_2(round_up(columns, splits * pages_per_turn))
    return paged_attention(
        (queries.astype(jnp.float32) * dim**-0.5).astype(keys.dtype),
        keys,
        cache["values"],
        jnp.pad(plan.page_tables, ((0, 0), (0, padded - columns))),
        plan.lengths,
        pages_per_compute_block=pages_per_turn,
        k_splits=splits,
        num_warps=4,
        interpret=layout.interpret,
    )

"""Decoding on GPU with a window, sinks or a latent cache, in Pallas on Triton.

A program takes a few query heads that share a key head, over one part of one sequence's pages. XLA joins the parts.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jaxrl.kernels.blockwise import MASKED, add_sinks
from jaxrl.kernels.flash import tile_dot
from jaxrl.kernels.paged.tiled import keys_of
from jaxrl.kernels.paged.types import LayerCache, Scoring
from jaxrl.parallel.sharding import round_up

LEAST_TILE = 16  # Triton's products need this many rows and columns


def decode(
    queries: Float[Array, "tokens heads dim"],
    cache: LayerCache,
    scoring: Scoring,
    page_tables: Int[Array, "tokens columns"],
    lengths: Int[Array, " tokens"],
    splits: int,
    interpret: bool,
) -> Float[Array, "tokens heads value_dim"]:
    """Each sequence's last token attends to its `lengths` keys, in `splits` parts."""
    tokens, heads, dim = queries.shape
    keys = keys_of(cache)
    group = heads // scoring.kv_heads
    rows = round_up(group, LEAST_TILE)
    grouped = queries.reshape(tokens, scoring.kv_heads, group, dim).astype(keys.dtype)
    grouped = jnp.pad(grouped, ((0, 0), (0, 0), (0, rows - group), (0, 0)))
    value_dim = round_up(scoring.value_dim, LEAST_TILE)
    by_part = (tokens, scoring.kv_heads, splits, rows)
    parts, log_zs = pl.pallas_call(
        partial(_kernel, scale=scoring.scale, window=scoring.window),
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*by_part, value_dim), by_part)],
        grid=(tokens, scoring.kv_heads, splits * rows // LEAST_TILE),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="paged_decoding",
    )(grouped, keys, cache.get("values"), page_tables, lengths)
    out = (jax.nn.softmax(log_zs, axis=2)[..., None] * parts).sum(2)[:, :, :group, : scoring.value_dim]
    log_z = jax.nn.logsumexp(log_zs, axis=2)[:, :, :group]
    sinks = None if scoring.sinks is None else scoring.sinks[None]
    return add_sinks(out.reshape(tokens, heads, -1), log_z.reshape(tokens, heads), sinks)[0]


def _tiles(width: int) -> list[pl.Slice]:
    """Cuts a width into powers of two, as Triton needs: 576 into 512 and 64."""
    sizes = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return [pl.Slice(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _kernel(*refs: Any, scale: float, window: int | None) -> None:
    queries_ref, keys_ref, values_ref, tables_ref, lengths_ref, out_ref, log_z_ref = refs
    splits = out_ref.shape[2]
    page_size = keys_ref.shape[2]
    token = pl.program_id(0)
    head = pl.program_id(1)
    split = lax.rem(pl.program_id(2), splits)
    rows = pl.ds(lax.div(pl.program_id(2), splits) * LEAST_TILE, LEAST_TILE)
    key_tiles = _tiles(keys_ref.shape[3])
    value_tiles = _tiles(out_ref.shape[4])
    queries = [queries_ref[token, head, rows, tile] for tile in key_tiles]
    length = lengths_ref[token]
    oldest = length - window if window else 0
    pages = lax.div(length + page_size - 1, page_size)
    pages_per_split = lax.div(pages + splits - 1, splits)

    def add_page(column: Array, softmax: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        old_max, total, outs = softmax
        page = tables_ref[token, column]
        keys = [keys_ref[head, page, :, tile] for tile in key_tiles]
        if values_ref is None and value_tiles == key_tiles[: len(value_tiles)]:
            values = keys[: len(value_tiles)]
        else:
            values = [(keys_ref if values_ref is None else values_ref)[head, page, :, tile] for tile in value_tiles]
        products = sum(tile_dot(*pair, (1, 1)) for pair in zip(queries, keys, strict=True))
        positions = (column * page_size + jnp.arange(page_size))[None, :]
        scores = jnp.where((positions >= oldest) & (positions < length), products * scale, MASKED)
        new_max = jnp.maximum(old_max, scores.max(1))
        weights = jnp.exp(scores - new_max[:, None])
        rescale = jnp.exp(old_max - new_max)
        outs = [out * rescale[:, None] + tile_dot(weights, value) for out, value in zip(outs, values, strict=True)]
        return new_max, total * rescale + weights.sum(1), outs

    # The total starts at 1, which the first key scales to nothing, so that a part with no key gives no NaN.
    empty = (
        jnp.full(LEAST_TILE, MASKED, jnp.float32),
        jnp.ones(LEAST_TILE, jnp.float32),
        [jnp.zeros((LEAST_TILE, tile.size), jnp.float32) for tile in value_tiles],
    )
    first = split * pages_per_split
    highest, total, outs = lax.fori_loop(first, jnp.minimum(first + pages_per_split, pages), add_page, empty)
    for tile, out in zip(value_tiles, outs, strict=True):
        out_ref[token, head, split, rows, tile] = out / total[:, None]
    log_z_ref[token, head, split, rows] = highest + jnp.log(total)

"""Paged attention in plain XLA: everything on CPU, and prefill on GPU.

Adjacent queries form a tile, which reads each page that they share once and multiplies it by all of them: a group's
prompt in decoding, and every page in prefill. In decoding, each query then reads its own pages. Both loops stop at
the last page in use, so a long limit costs nothing.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.blockwise import MASKED, Softmax, extend_softmax, start_softmax
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch, page_to_write
from jaxrl.parallel.sharding import Layout, round_up

_DECODING_TILE = 8  # queries; the usual size of a group
_PREFILL_TILE = {"cpu": 32, "gpu": 256}
_SHARED_KEYS_PER_TURN = {"cpu": 64, "gpu": 2048}
_OWN_KEYS_PER_TURN = 32
_NO_PAGE = -1


def describe(size: CacheSize, kv_heads: int, head_dim: int, layout: Layout) -> dict[str, CacheArray]:
    shape = (kv_heads, size.pages, size.page_size, head_dim)
    pages = CacheArray(shape, ("heads", "pages", None, None), layout.stack_dtype)
    return {"keys": pages, "values": pages}


def write(
    cache: LayerCache,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"],
    batch: PagedBatch,
) -> LayerCache:
    kv_heads, pages, page_size, _ = cache["keys"].shape
    page = page_to_write(batch, page_size, pages)
    where = (jnp.arange(kv_heads), page[:, None], batch.positions[:, None] % page_size)
    new = {"keys": keys, "values": values}
    return {name: old.at[where].set(new[name].astype(old.dtype), mode="drop") for name, old in cache.items()}


def attend(
    queries: Float[Array, "tokens heads dim"], cache: LayerCache, kv_heads: int, batch: PagedBatch, layout: Layout
) -> Float[Array, "tokens heads dim"]:
    tokens, _, dim = queries.shape
    page_size = cache["keys"].shape[2]
    grouped = queries.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1).astype(cache["keys"].dtype)
    tables = batch.page_tables[batch.slots]
    positions = jnp.where(batch.live, batch.positions, -1)
    if batch.shared_pages is not None:
        shared = jnp.where(batch.live, batch.shared_pages, 0)
        softmax = _shared_pages(grouped, cache, tables, shared, positions, _DECODING_TILE, layout)
        softmax = _own_pages(softmax, grouped, cache, tables, shared, positions)
    else:
        in_use = positions // page_size + 1
        softmax = _shared_pages(grouped, cache, tables, in_use, positions, _PREFILL_TILE[layout.platform], layout)
    _, total, weighted = softmax
    return (weighted / total[..., None]).swapaxes(0, 1).reshape(queries.shape)


def _shared_pages(
    queries: Float[Array, "kv_heads tokens group dim"],
    cache: LayerCache,
    tables: Int[Array, "tokens columns"],
    counts: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    tile: int,
    layout: Layout,
) -> Softmax:
    """Attends to each query's first `counts` pages."""
    kv_heads, tokens, group, dim = queries.shape
    page_size = cache["keys"].shape[2]
    tile = math.gcd(tokens, tile)
    tiles = tokens // tile
    per_turn = max(1, _SHARED_KEYS_PER_TURN[layout.platform] // page_size)
    tables = jnp.where(jnp.arange(tables.shape[1]) < counts[:, None], tables, _NO_PAGE).reshape(tiles, tile, -1)
    pages, columns = _distinct_pages(tables, per_turn)
    tiled = queries.reshape(kv_heads, tiles, tile * group, dim)

    def turn(number: Array, softmax: Softmax) -> Softmax:
        page = lax.dynamic_slice_in_dim(pages, number * per_turn, per_turn, axis=1)[:, None]
        column = lax.dynamic_slice_in_dim(columns, number * per_turn, per_turn, axis=1)[:, None]
        reads = (jnp.take_along_axis(tables, column, axis=2, mode="promise_in_bounds") == page) & (page != _NO_PAGE)
        key_positions = column[..., None] * page_size + jnp.arange(page_size)
        visible = reads[..., None] & (key_positions <= positions.reshape(tiles, tile, 1, 1))
        visible = jnp.repeat(visible.reshape(tiles, tile, -1), group, axis=1)
        return _take_in(softmax, tiled, cache, jnp.maximum(page[:, 0], 0), visible)

    turns = -(-(pages != _NO_PAGE).sum(1).max() // per_turn)
    top, total, weighted = lax.fori_loop(0, turns, turn, start_softmax(tiled.shape))
    return top.reshape(queries.shape[:3]), total.reshape(queries.shape[:3]), weighted.reshape(queries.shape)


def _distinct_pages(
    tables: Int[Array, "tiles tile columns"], multiple: int
) -> tuple[Int[Array, "tiles listed"], Int[Array, "tiles listed"]]:
    """Lists each tile's pages once each, and the column where each stands. `_NO_PAGE` fills the rest."""
    tiles, tile, width = tables.shape
    earlier = jnp.tri(tile, k=-1, dtype=bool)[..., None]
    repeated = ((tables[:, :, None] == tables[:, None]) & earlier).any(2)
    pages = jnp.where(repeated, _NO_PAGE, tables).reshape(tiles, -1)
    pages = jnp.pad(pages, ((0, 0), (0, round_up(tile * width, multiple) - tile * width)), constant_values=_NO_PAGE)
    order = jnp.argsort(pages == _NO_PAGE, axis=1, stable=True)
    return jnp.take_along_axis(pages, order, axis=1), order % width


def _own_pages(
    softmax: Softmax,
    queries: Float[Array, "kv_heads tokens group dim"],
    cache: LayerCache,
    tables: Int[Array, "tokens columns"],
    first: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
) -> Softmax:
    """Goes on with each query's pages from column `first`."""
    page_size = cache["keys"].shape[2]
    per_turn = max(1, _OWN_KEYS_PER_TURN // page_size)

    def turn(number: Array, softmax: Softmax) -> Softmax:
        column = (first + number * per_turn)[:, None]
        pages = jnp.take_along_axis(tables, column + jnp.arange(per_turn), axis=1, mode="clip")
        visible = column * page_size + jnp.arange(per_turn * page_size) <= positions[:, None]
        return _take_in(softmax, queries, cache, pages, visible[:, None])

    turns = (positions // page_size - first).max() // per_turn + 1
    return lax.fori_loop(0, turns, turn, softmax)


def _take_in(
    softmax: Softmax,
    queries: Float[Array, "kv_heads tiles rows dim"],
    cache: LayerCache,
    pages: Int[Array, "tiles per_turn"],
    visible: Bool[Array, "tiles rows_or_one keys"],
) -> Softmax:
    """Adds a few pages for each tile to the running softmax."""
    kv_heads, tiles, _, dim = queries.shape
    # With one index, each page of each head is a single contiguous copy.
    rows = jnp.arange(kv_heads)[:, None, None] * cache["keys"].shape[1] + pages

    def gathered(stored: Array) -> Array:
        flat = stored.reshape(-1, stored.shape[2] * dim)
        return flat.at[rows].get(mode="promise_in_bounds").reshape(kv_heads, tiles, -1, dim)

    scores = jnp.einsum("htqd,htkd->htqk", queries, gathered(cache["keys"]), preferred_element_type=jnp.float32)
    return extend_softmax(softmax, jnp.where(visible, scores * dim**-0.5, MASKED), gathered(cache["values"]))

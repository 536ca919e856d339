"""Paged attention in plain XLA: everything on CPU, and prefill on GPU.

Adjacent queries form a tile, which reads each page that they share once and multiplies it by all of them: a group's
prompt in decoding, and every page in prefill. In decoding, each query then reads its own pages. Both loops stop at
the last page in use, so a long limit costs nothing.

A latent cache has only keys. The beginning of each is its value.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.blockwise import MASKED, Softmax, add_sinks, extend_softmax, start_softmax
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch, Scoring, page_to_write
from jaxrl.parallel.sharding import Layout, round_up

_DECODING_TILE = 8  # queries; the usual size of a group
_PREFILL_TILE = {"cpu": 32, "gpu": 256}
SHARED_KEYS_PER_TURN = {"cpu": 64, "gpu": 2048}
_OWN_KEYS_PER_TURN = {"cpu": 32, "gpu": 256}
_NO_PAGE = -1


def describe(size: CacheSize, kv_heads: int, head_dim: int, layout: Layout) -> dict[str, CacheArray]:
    shape = (kv_heads, size.pages, size.page_size, head_dim)
    pages = CacheArray(shape, ("heads", "pages", None, None), layout.stack_dtype)
    return {"keys": pages, "values": pages}


def write(
    cache: LayerCache,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"] | None,
    batch: PagedBatch,
) -> LayerCache:
    if values is None:
        return {"latents": write_rows(cache["latents"], keys, batch)}
    return {"keys": write_rows(cache["keys"], keys, batch), "values": write_rows(cache["values"], values, batch)}


def write_rows(
    stored: Float[Array, "kv_heads pages page_size dim"], new: Float[Array, "tokens kv_heads dim"], batch: PagedBatch
) -> Float[Array, "kv_heads pages page_size dim"]:
    kv_heads, pages, page_size, _ = stored.shape
    page = page_to_write(batch, page_size, pages)
    where = (jnp.arange(kv_heads), page[:, None], batch.positions[:, None] % page_size)
    return stored.at[where].set(new.astype(stored.dtype), mode="drop")


def keys_of(cache: LayerCache) -> Float[Array, "kv_heads pages page_size dim"]:
    return cache["latents"] if "latents" in cache else cache["keys"]


class SharedPages(NamedTuple):
    """The pages that each tile reads once for all its queries."""

    tables: Int[Array, "tiles tile columns"]  # of each query; `_NO_PAGE` for a page that it reads on its own
    pages: Int[Array, "tiles turns per_turn"]  # each once, and then `_NO_PAGE`
    columns: Int[Array, "tiles turns per_turn"]  # where each stands in the tables
    turns: Int[Array, "1"]  # in use


class OwnPages(NamedTuple):
    """The pages that each query reads on its own."""

    pages: Int[Array, "tokens own_turns own_per_turn"]
    keys: Int[Array, " tokens"]  # how many of their keys there are, up to its own
    turns: Int[Array, "1"]  # in use


class Plan(NamedTuple):
    positions: Int[Array, "tiles tile"]  # -1 for padding
    shared: SharedPages
    own: OwnPages | None  # in decoding


def plan(batch: PagedBatch[Array], cache: LayerCache, window: int | None, layout: Layout) -> Plan:
    page_size = keys_of(cache).shape[2]
    tables = batch.page_tables[batch.slots]
    positions = jnp.where(batch.live, batch.positions, -1)
    if batch.shared_pages is None:
        tile = _PREFILL_TILE[layout.platform]
        shared = positions // page_size + 1
        own = None
    else:
        tile = _DECODING_TILE
        shared = jnp.where(batch.live, batch.shared_pages, 0)
        own = _list_own_pages(tables, shared, positions, page_size, layout)
    columns = jnp.arange(tables.shape[1])
    tables = jnp.where(columns < shared[:, None], tables, _NO_PAGE)
    if window:
        tables = jnp.where(columns >= (positions[:, None] - window + 1) // page_size, tables, _NO_PAGE)
    positions = positions.reshape(-1, math.gcd(len(tables), tile))
    per_turn = max(1, SHARED_KEYS_PER_TURN[layout.platform] // page_size)
    return Plan(positions, _list_shared_pages(tables.reshape(*positions.shape, -1), per_turn), own)


def attend(
    queries: Float[Array, "tokens heads dim"], cache: LayerCache, scoring: Scoring, plan: Plan, layout: Layout
) -> Float[Array, "tokens heads value_dim"]:
    tokens, heads, dim = queries.shape
    grouped = queries.reshape(tokens, scoring.kv_heads, -1, dim).swapaxes(0, 1).astype(keys_of(cache).dtype)
    top, total, weighted = _attend_to_shared(grouped, cache, scoring, plan.shared, plan.positions)
    if plan.own is not None:
        # The two loops do not depend on each other, so they can run side by side.
        own_top, own_total, own_weighted = _attend_to_own(grouped, cache, scoring, plan.own)
        share = jax.nn.sigmoid(top - own_top)
        own_share = jax.nn.sigmoid(own_top - top)
        top = jnp.logaddexp(top, own_top)
        total = share * total + own_share * own_total
        weighted = share[..., None] * weighted + own_share[..., None] * own_weighted
    sinks = None if scoring.sinks is None else scoring.sinks.reshape(scoring.kv_heads, 1, -1)
    out, _ = add_sinks(weighted / total[..., None], top + jnp.log(total), sinks)
    return out.swapaxes(0, 1).reshape(tokens, heads, -1)


def _list_shared_pages(tables: Int[Array, "tiles tile columns"], per_turn: int) -> SharedPages:
    tiles, tile, width = tables.shape
    earlier = jnp.tri(tile, k=-1, dtype=bool)[..., None]
    repeated = ((tables[:, :, None] == tables[:, None]) & earlier).any(2)
    pages = jnp.where(repeated, _NO_PAGE, tables).reshape(tiles, -1)
    pages = jnp.pad(pages, ((0, 0), (0, -(tile * width) % per_turn)), constant_values=_NO_PAGE)
    order = jnp.argsort(pages == _NO_PAGE, axis=1, stable=True)
    listed = jnp.take_along_axis(pages, order, axis=1).reshape(tiles, -1, per_turn)
    turns = (listed[:, :, 0] != _NO_PAGE).sum(1).max(keepdims=True)
    return SharedPages(tables, listed, (order % width).reshape(listed.shape), turns)


def _list_own_pages(
    tables: Int[Array, "tokens columns"],
    first: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    page_size: int,
    layout: Layout,
) -> OwnPages:
    """Each query's pages from column `first` on."""
    per_turn = max(1, _OWN_KEYS_PER_TURN[layout.platform] // page_size)
    columns = first[:, None] + jnp.arange(round_up(tables.shape[1], per_turn))
    pages = jnp.take_along_axis(tables, columns, axis=1, mode="clip").reshape(len(tables), -1, per_turn)
    keys = positions + 1 - first * page_size
    return OwnPages(pages, keys, -(-keys.max(keepdims=True) // (per_turn * page_size)))


def _attend_to_shared(
    queries: Float[Array, "kv_heads tokens group dim"],
    cache: LayerCache,
    scoring: Scoring,
    shared: SharedPages,
    positions: Int[Array, "tiles tile"],
) -> Softmax:
    kv_heads, _, group, dim = queries.shape
    tiles, tile = positions.shape
    page_size = keys_of(cache).shape[2]
    tiled = queries.reshape(kv_heads, tiles, tile * group, dim)

    def turn(number: Array, softmax: Softmax) -> Softmax:
        pages = shared.pages[:, number, None]
        columns = shared.columns[:, number, None]
        in_table = jnp.take_along_axis(shared.tables, columns, axis=2, mode="promise_in_bounds")
        reads = (in_table == pages) & (pages != _NO_PAGE)
        key_positions = columns[..., None] * page_size + jnp.arange(page_size)
        visible = reads[..., None] & _in_sight(positions[..., None, None] - key_positions, scoring.window)
        visible = jnp.repeat(visible.reshape(tiles, tile, -1), group, axis=1)
        return _take_in(softmax, tiled, cache, scoring, jnp.maximum(pages[:, 0], 0), visible)

    empty = start_softmax((*tiled.shape[:3], scoring.value_dim))
    top, total, weighted = lax.fori_loop(0, shared.turns[0], turn, empty)
    by_query = queries.shape[:3]
    return top.reshape(by_query), total.reshape(by_query), weighted.reshape(*by_query, -1)


def _attend_to_own(
    queries: Float[Array, "kv_heads tokens group dim"], cache: LayerCache, scoring: Scoring, own: OwnPages
) -> Softmax:
    keys_per_turn = own.pages.shape[2] * keys_of(cache).shape[2]

    def turn(number: Array, softmax: Softmax) -> Softmax:
        behind = own.keys[:, None, None] - 1 - (number * keys_per_turn + jnp.arange(keys_per_turn))
        return _take_in(softmax, queries, cache, scoring, own.pages[:, number], _in_sight(behind, scoring.window))

    return lax.fori_loop(0, own.turns[0], turn, start_softmax((*queries.shape[:3], scoring.value_dim)))


def _in_sight(behind: Int[Array, "*shape"], window: int | None) -> Bool[Array, "*shape"]:
    """Whether a query sees a key that lies so many tokens before it."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def _take_in(
    softmax: Softmax,
    queries: Float[Array, "kv_heads tiles rows dim"],
    cache: LayerCache,
    scoring: Scoring,
    pages: Int[Array, "tiles per_turn"],
    visible: Bool[Array, "tiles rows_or_one keys"],
) -> Softmax:
    """Adds a few pages for each tile to the running softmax."""
    kv_heads, tiles, _, dim = queries.shape
    # With one index, each page of each head is a single contiguous copy.
    rows = jnp.arange(kv_heads)[:, None, None] * keys_of(cache).shape[1] + pages

    def gathered(stored: Array) -> Array:
        flat = stored.reshape(-1, stored.shape[2] * dim)
        return flat.at[rows].get(mode="promise_in_bounds").reshape(kv_heads, tiles, -1, dim)

    keys = gathered(keys_of(cache))
    values = gathered(cache["values"]) if "values" in cache else keys[..., : scoring.value_dim]
    scores = jnp.einsum("htqd,htkd->htqk", queries, keys, preferred_element_type=jnp.float32)
    return extend_softmax(softmax, jnp.where(visible, scores * scoring.scale, MASKED), values)

"""Attention on GPU: the visible blocks of a packed row are gathered into small tiles, for a dense kernel.

No library's kernel can take the row as it is. tokamax's build the whole mask from `visible_until`, and their backward
passes visit every block whatever ranges they are given. cuDNN's packing cannot share a prompt.

A tile is one block of queries with some of the key blocks that it sees. A loop takes a few tiles in each turn, for as
many turns as this row needs, and joins their softmaxes. So time follows the visible blocks, and memory the row.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.kernels.blockwise import MASKED, add_sinks, sinks_gradient
from jaxrl.kernels.mask import Queries, is_visible, visible_blocks
from jaxrl.kernels.tiles import TileKernel, Tiles

KEY_BLOCK = 128
# Queries and keys. A larger tile wastes more on masked pairs, and a smaller one on moving its inputs.
_SMALL_TILE = (256, 512)
_LARGE_TILE = (512, 1024)
_LONGEST_FOR_SMALL_TILES = 8192  # keys in a row

_Queries = Float[Array, "query_blocks queries heads _dim"]
_Keys = Float[Array, "key_blocks block kv_heads _dim"]
_Sinks = Float[Array, " heads"] | None


class Schedule(NamedTuple):
    """The tiles of a row, listed by block of queries."""

    key_blocks: Int[Array, "query_blocks most_tiles per_tile"]  # one past the last block where there is none
    tile_counts: Int[Array, " query_blocks"]
    turns: Int[Array, ""]
    first_tiles: Int[Array, " per_turn"]  # those of turn 0. Each later turn takes the next ones


class _Row(NamedTuple):
    """A row's mask, in blocks."""

    queries: Queries
    visible_until: Int[Array, "key_blocks block"]
    schedule: Schedule


def gathered_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    visible_until: Int[Array, " keys"],
    queries: Queries,
    scale: float,
    window: int | None,
    kernel: TileKernel,
) -> Float[Array, "queries heads value_dim"]:
    """Attention of one context shard's queries over the keys of the whole row. `queries` has the `window` in it."""
    count, heads, _ = q.shape
    row = lay_out(queries, visible_until, window, kernel.rows_per_call // heads)
    q = _in_blocks(q, row.queries.places.shape[1])
    k, v = (_in_blocks(x, KEY_BLOCK) for x in (k, v))
    out = _attend(kernel, scale, q, k, v, None if sinks is None else sinks.astype(jnp.float32), row)
    return out.reshape(-1, *out.shape[2:])[:count]


def lay_out(queries: Queries, visible_until: Int[Array, " keys"], window: int | None, queries_per_turn: int) -> _Row:
    """Cuts a row's mask into blocks, and lists the tiles that hold its visible pairs."""
    is_short = len(visible_until) <= _LONGEST_FOR_SMALL_TILES or (window and window <= _LARGE_TILE[1])
    tile_queries, tile_keys = _SMALL_TILE if is_short else _LARGE_TILE
    # An added query sees what the last one does, so its softmax is not empty. An added key is seen by none.
    queries = jax.tree.map(lambda x: _in_blocks(x, tile_queries, x[-1]), queries)
    visible_until = _in_blocks(visible_until, KEY_BLOCK, -1)
    # A block of queries may span both chunks of a context shard, and must not count the keys between them.
    visible = visible_blocks(jax.tree.map(jnp.ravel, queries), visible_until.ravel(), KEY_BLOCK, KEY_BLOCK)
    visible = visible.reshape(len(queries.places), -1, len(visible_until)).any(1)
    # In one long sequence, the last block has twice the mean count of tiles. More than half the blocks would idle.
    per_turn = max(1, min(queries_per_turn // tile_queries, len(visible) // 2))
    return _Row(queries, visible_until, _schedule(visible, tile_keys // KEY_BLOCK, per_turn))


def _in_blocks(
    x: Shaped[Array, " tokens *rest"], block: int, padding: Int[Array, ""] | int = 0
) -> Shaped[Array, "blocks {block} *rest"]:
    x = jnp.pad(x, [(0, -len(x) % block)] + [(0, 0)] * (x.ndim - 1), constant_values=padding)
    return x.reshape(-1, block, *x.shape[1:])


def _schedule(visible: Bool[Array, "query_blocks key_blocks"], per_tile: int, per_turn: int) -> Schedule:
    """Deals the tiles out to the turns like cards, so that no turn has two of one block (McNaughton's rule)."""
    none = visible.shape[1]
    key_blocks = jnp.sort(jnp.where(visible, jnp.arange(none), none), axis=1)
    key_blocks = jnp.pad(key_blocks, ((0, 0), (0, -none % per_tile)), constant_values=none)
    tile_counts = -(-visible.sum(1) // per_tile)
    turns = jnp.maximum(tile_counts.max(), -(-tile_counts.sum() // per_turn))
    return Schedule(key_blocks.reshape(len(visible), -1, per_tile), tile_counts, turns, turns * jnp.arange(per_turn))


def _gather(
    turn: Int[Array, ""], q: _Queries, k: _Keys, v: _Keys, row: _Row
) -> tuple[Tiles, Int[Array, " tiles"], Int[Array, "tiles per_tile"]]:
    """A turn's tiles, and the numbers of their query and key blocks. Those of an idle tile are out of range."""
    schedule = row.schedule
    tiles = schedule.first_tiles + turn
    ends = jnp.cumsum(schedule.tile_counts)
    q_blocks = (tiles[:, None] >= ends).sum(1)
    in_block = tiles - _take(ends - schedule.tile_counts, q_blocks)
    k_blocks = schedule.key_blocks.at[q_blocks, in_block].get(mode="fill", fill_value=len(k))

    def joined(blocks: Array) -> Array:
        return blocks.reshape(len(tiles), -1, *blocks.shape[3:])

    places = joined(k_blocks[..., None] * KEY_BLOCK + jnp.arange(KEY_BLOCK))
    visible_until = joined(row.visible_until.at[k_blocks].get(mode="fill", fill_value=-1))
    queries = jax.tree.map(lambda x: _take(x, q_blocks)[..., None], row.queries)
    mask = jax.vmap(is_visible)(places[:, None], visible_until[:, None], queries)
    return Tiles(_take(q, q_blocks), joined(_take(k, k_blocks)), joined(_take(v, k_blocks)), mask), q_blocks, k_blocks


def _take(blocks: Array, numbers: Array) -> Array:
    return blocks.at[numbers].get(mode="clip")


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernel: TileKernel, scale: float, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, row: _Row) -> _Queries:
    return _forward(kernel, scale, q, k, v, sinks, row)[0]


def _forward(
    kernel: TileKernel, scale: float, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, row: _Row
) -> tuple[_Queries, tuple]:
    def add_tiles(turn: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        tiles, blocks, _ = _gather(turn, q, k, v, row)
        old_out, old_log_z = (_take(x, blocks) for x in so_far)
        new_out, new_log_z = kernel.forward(tiles, scale)
        log_z = jnp.logaddexp(old_log_z, new_log_z)
        out = jnp.exp(old_log_z - log_z)[..., None] * old_out + jnp.exp(new_log_z - log_z)[..., None] * new_out
        return so_far[0].at[blocks].set(out, mode="drop"), so_far[1].at[blocks].set(log_z, mode="drop")

    empty = (jnp.zeros((*q.shape[:3], v.shape[3]), jnp.float32), jnp.full(q.shape[:3], MASKED, jnp.float32))
    out, log_z = lax.fori_loop(0, row.schedule.turns, add_tiles, empty)
    out, log_z = add_sinks(out, log_z, None if sinks is None else sinks[None, None])
    out, log_z = (checkpoint_name(x, "attention") for x in (out.astype(q.dtype), log_z))
    return out, (q, k, v, sinks, row, out, log_z)


def _backward(
    kernel: TileKernel, scale: float, residuals: tuple, d_out: _Queries
) -> tuple[_Queries, _Keys, _Keys, _Sinks, None]:
    q, k, v, sinks, row, out, log_z = residuals

    def add_tiles(turn: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        tiles, q_blocks, k_blocks = _gather(turn, q, k, v, row)
        terms = kernel.backward(tiles, scale, *(_take(x, q_blocks) for x in (out, log_z, d_out)))
        return tuple(
            total.at[blocks].add(term.reshape(*blocks.shape, *total.shape[1:]).astype(total.dtype), mode="drop")
            for total, term, blocks in zip(sums, terms, (q_blocks, k_blocks, k_blocks), strict=True)
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
    d_q, d_k, d_v = lax.fori_loop(0, row.schedule.turns, add_tiles, zeros)
    d_sinks = None
    if sinks is not None:
        d_sinks = sinks_gradient(sinks[None, None], log_z, (out.astype(jnp.float32) * d_out).sum(-1)).sum((0, 1))
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), d_sinks, None


_attend.defvjp(_forward, _backward)

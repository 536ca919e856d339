"""Log-probabilities of target tokens, without ever holding tokens x vocabulary.

The outer loop gathers one piece of the vocabulary at a time. The inner loop visits only the tokens that are
needed; it has no collective in it, so each device makes its own number of turns. The backward pass recomputes
each tile of logits. Products are taken in the type of the hidden states, and summed in float32.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.kernels.matmul import transposed
from jaxrl.parallel.sharding import Layout, round_up, spec

_TOKENS_PER_TILE = {"cpu": 256, "gpu": 2048, "tpu": 1024}
_VOCAB_PIECES = 16
_TOKENS, _HIDDEN, _TABLE = spec("tokens"), spec("tokens", None), spec("vocab", "embed")

Pair = tuple[jax.Array, jax.Array]


def precision_of(dtype: Any) -> lax.Precision | None:
    """By default an accelerator rounds float32 operands, which would undo a float32 head."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def reference_logprobs(hidden: jax.Array, table: jax.Array, targets: jax.Array, temperature: float) -> Pair:
    logprobs = jax.nn.log_softmax(hidden @ table.T / temperature)
    return jnp.take_along_axis(logprobs, targets[:, None], 1)[:, 0], -(jnp.exp(logprobs) * logprobs).sum(1)


def target_logprobs(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    needed: jax.Array,
    temperature: float | jax.Array,
    layout: Layout,
) -> Pair:
    """log softmax(hidden table^T / temperature)[target] and the entropy, in float32; 0 where not `needed`."""
    return _logprobs(hidden, table, targets, needed, jnp.full(needed.shape, temperature, jnp.float32), layout)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _logprobs(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, needed: jax.Array, temperature: jax.Array, layout: Layout
) -> Pair:
    return _forward(hidden, table, targets, needed, temperature, layout)[0]


class _Tiles:
    """One device's tokens, needed ones first, and its part of the vocabulary, cut into tiles."""

    def __init__(self, needed: jax.Array, table: jax.Array, temperature: jax.Array, dtype: Any, layout: Layout) -> None:
        self.table, self.dtype = table, dtype
        self.split_over = layout.mesh_axes("embed")
        self.height = min(_TOKENS_PER_TILE[layout.platform], len(needed))
        self.count = (needed.sum() + self.height - 1) // self.height
        self.pieces = math.gcd(len(table), _VOCAB_PIECES)
        self.width = len(table) // self.pieces
        order = jnp.argsort(~needed, stable=True)
        self.place = jnp.argsort(order)
        self.order = jnp.pad(order, (0, round_up(len(order), self.height) - len(order)))
        self.temperature = temperature[self.order][:, None]

    def rows(self, x: jax.Array, tile: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, tile * self.height, self.height)

    def with_rows(self, x: jax.Array, tile: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, rows, tile * self.height, 0)

    def weights(self, piece: jax.Array) -> jax.Array:
        shard = lax.dynamic_slice_in_dim(self.table, piece * self.width, self.width).astype(self.dtype)
        return lax.all_gather(shard, self.split_over, axis=1, tiled=True) if self.split_over else shard

    def dot(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, a, b, precision=precision_of(self.dtype), preferred_element_type=jnp.float32)

    def logits(self, hidden: jax.Array, weights: jax.Array, tile: jax.Array) -> jax.Array:
        return self.dot("td,vd->tv", hidden, weights) / self.rows(self.temperature, tile)

    def column(self, targets: jax.Array, piece: jax.Array) -> jax.Array:
        return targets - lax.axis_index("tensor") * len(self.table) - piece * self.width


def _forward(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, needed: jax.Array, temperature: jax.Array, layout: Layout
) -> tuple[Pair, Any]:
    def local(
        hidden: jax.Array, table: jax.Array, targets: jax.Array, needed: jax.Array, temperature: jax.Array
    ) -> tuple[jax.Array, ...]:
        tiles = _Tiles(needed, table, temperature, hidden.dtype, layout)
        hidden, targets = hidden[tiles.order], targets[tiles.order]

        def one_piece(_: None, piece: jax.Array) -> tuple[None, jax.Array]:
            weights, columns = tiles.weights(piece), tiles.column(targets, piece)

            def one_tile(tile: jax.Array, stats: jax.Array) -> jax.Array:
                logits, column = tiles.logits(tiles.rows(hidden, tile), weights, tile), tiles.rows(columns, tile)
                top = logits.max(1, keepdims=True)
                mass = jnp.exp(logits - top)
                total = mass.sum(1)
                picked = jnp.where(column[:, None] == jnp.arange(tiles.width), logits, 0).sum(1)
                new = [top[:, 0] + jnp.log(total), (mass * logits).sum(1) / total, picked]
                return tiles.with_rows(stats, tile, jnp.stack(new, 1))

            return None, lax.fori_loop(0, tiles.count, one_tile, jnp.zeros((len(hidden), 3), jnp.float32)).T

        stats = lax.all_gather(lax.scan(one_piece, None, jnp.arange(tiles.pieces))[1], "tensor", tiled=True)
        piece_log_z, piece_mean_logit, picked = stats.swapaxes(0, 1)
        log_z = jax.nn.logsumexp(piece_log_z, axis=0)
        entropy = (jax.nn.softmax(piece_log_z, axis=0) * (log_z - piece_mean_logit)).sum(0)
        return tuple(jnp.where(needed, x[tiles.place], 0) for x in (picked.sum(0) - log_z, entropy, log_z))

    run = layout.per_device(local, (_HIDDEN, _TABLE, _TOKENS, _TOKENS, _TOKENS), (_TOKENS,) * 3)
    logprobs, entropy, log_z = run(hidden, table, targets, needed, temperature)
    return (logprobs, entropy), (hidden, table, targets, needed, temperature, entropy, log_z)


def _backward(layout: Layout, saved: Any, cotangents: Pair) -> tuple[Any, ...]:
    def local(
        hidden: jax.Array,
        table: jax.Array,
        targets: jax.Array,
        needed: jax.Array,
        temperature: jax.Array,
        *per_token: jax.Array,
    ) -> Pair:
        tiles = _Tiles(needed, table, temperature, hidden.dtype, layout)
        hidden, targets = hidden[tiles.order], targets[tiles.order]
        live = jnp.arange(len(hidden)) < needed.sum()
        scalars = jnp.stack(per_token, 1)[tiles.order]

        def one_piece(d_hidden: jax.Array, piece: jax.Array) -> Pair:
            weights, columns = tiles.weights(piece), tiles.column(targets, piece)

            def one_tile(tile: jax.Array, sums: Pair) -> Pair:
                rows = tiles.rows(hidden, tile)
                entropy, log_z, d_logprob, d_entropy = tiles.rows(scalars, tile).T[:, :, None]
                logprobs = tiles.logits(rows, weights, tile) - log_z
                is_target = tiles.rows(columns, tile)[:, None] == jnp.arange(tiles.width)
                d_logits = d_logprob * is_target - jnp.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
                d_logits /= tiles.rows(tiles.temperature, tile)
                d_logits = jnp.where(tiles.rows(live, tile)[:, None], d_logits, 0).astype(tiles.dtype)
                d_rows = tiles.dot("tv,vd->td", d_logits, weights)
                if layout.platform == "cpu" and tiles.dtype == jnp.bfloat16:
                    d_weights = tiles.dot("vt,td->vd", transposed(d_logits), rows)
                else:
                    d_weights = tiles.dot("tv,td->vd", d_logits, rows)
                return tiles.with_rows(sums[0], tile, tiles.rows(sums[0], tile) + d_rows), sums[1] + d_weights

            d_hidden, d_weights = lax.fori_loop(
                0, tiles.count, one_tile, (d_hidden, jnp.zeros(weights.shape, jnp.float32))
            )
            if tiles.split_over:
                d_weights = lax.psum_scatter(d_weights, tiles.split_over, scatter_dimension=1, tiled=True)
            return d_hidden, d_weights

        d_hidden, d_table = lax.scan(one_piece, jnp.zeros(hidden.shape, jnp.float32), jnp.arange(tiles.pieces))
        d_hidden = lax.psum(d_hidden[tiles.place], "tensor").astype(hidden.dtype)
        return d_hidden, lax.psum(d_table.reshape(table.shape), layout.mesh_axes("copies")).astype(table.dtype)

    run = layout.per_device(local, (_HIDDEN, _TABLE, *(_TOKENS,) * 7), (_HIDDEN, _TABLE))
    return *run(*saved, *cotangents), None, None, None


_logprobs.defvjp(_forward, _backward)

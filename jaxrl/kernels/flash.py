"""Attention on GPU: FlashAttention-2 (arXiv 2307.08691) in Pallas on Triton, under the `visible_until` mask.

cuDNN's kernel takes neither a shared prompt nor the scattered queries of a context shard. Here a program owns one
block of queries, and loops over a list of the key blocks that it can see. For the gradient of the keys and values, it
owns one block of keys, and loops over the query blocks that see it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.blockwise import MASKED, Softmax, add_sinks, sinks_gradient, start_softmax
from jaxrl.kernels.mask import Queries, is_visible, visible_blocks
from jaxrl.parallel.sharding import Layout

# Inside the kernels, heads come first.
_Queries = Float[Array, "heads queries _dim"]
_Keys = Float[Array, "kv_heads keys _dim"]
_Sinks = Float[Array, "heads 1"] | None


def flash_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    visible_until: Int[Array, " keys"],
    queries: Queries,
    scale: float,
    window: int | None,
    layout: Layout,
) -> Float[Array, "queries heads value_dim"]:
    """Attention of one context shard's queries over the keys of the whole row. `queries` has the `window` in it."""

    def heads_first(x: Array) -> Array:
        # Triton's tiles are powers of two, and at least 16 wide.
        padding = max(16, pl.next_power_of_2(x.shape[2])) - x.shape[2]
        return jnp.pad(x, ((0, 0), (0, 0), (0, padding))).swapaxes(0, 1)

    if sinks is not None:
        sinks = sinks.astype(jnp.float32)[:, None]
    out = _attend(scale, layout.interpret, *map(heads_first, (q, k, v)), sinks, visible_until, queries)
    return out.swapaxes(0, 1)[..., : v.shape[2]]


def tile_dot(a: Float[Array, "_ _"], b: Float[Array, "_ _"], contract: tuple[int, int] = (1, 0)) -> Float[Array, "_ _"]:
    """A product of two tiles inside a kernel, in `b`'s type, summed in float32. `contract` names an axis of each."""
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, dimensions, preferred_element_type=jnp.float32)


def _block_sizes(q: _Queries, *, backward: bool) -> tuple[int, int]:
    """Queries and keys in a tile, sized so that the tiles of a pipelined loop fit in shared memory."""
    keys = 64 if q.shape[-1] * q.dtype.itemsize <= 256 else 32 if q.shape[-1] <= 256 else 16
    queries = keys if backward else 2 * keys
    return math.gcd(q.shape[1], queries), math.gcd(q.shape[1], keys)


def _scores(
    q: Float[Array, "queries dim"],
    k: Float[Array, "keys dim"],
    queries: Queries,
    first_key: Int[Array, ""],
    visible_until: Int[Array, " keys"],
    scale: float,
) -> Float[Array, "queries keys"]:
    keys = first_key + jnp.arange(len(k))
    mask = is_visible(keys[None, :], visible_until[None, :], jax.tree.map(lambda x: x[:, None], queries))
    return jnp.where(mask, tile_dot(q, k, (1, 1)) * scale, MASKED)


def _load_queries(refs: tuple, which: pl.Slice | slice = slice(None)) -> Queries:
    return jax.tree.map(lambda ref: ref[which], refs)


def _forward_kernel(*refs: Any, block: int, scale: float) -> None:
    q_ref, query_refs, k_ref, v_ref, until_ref, visits_ref, counts_ref, out_ref, log_z_ref = refs
    q = q_ref[...]
    queries = _load_queries(query_refs)
    own_block = pl.program_id(0)

    def key_block(i: Array, state: Softmax) -> Softmax:
        old_max, total, out = state
        start = visits_ref[own_block, i] * block
        keys = pl.ds(start, block)
        scores = _scores(q, k_ref[keys, :], queries, start, until_ref[keys], scale)
        new_max = jnp.maximum(old_max, scores.max(1))
        weights = jnp.exp(scores - new_max[:, None])
        rescale = jnp.exp(old_max - new_max)
        return new_max, total * rescale + weights.sum(1), out * rescale[:, None] + tile_dot(weights, v_ref[keys, :])

    empty = start_softmax(out_ref.shape)
    highest, total, out = lax.fori_loop(0, counts_ref[own_block], key_block, empty)
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    log_z_ref[...] = highest + jnp.log(total)


def _query_gradient_kernel(*refs: Any, block: int, scale: float) -> None:
    q_ref, d_out_ref, log_z_ref, delta_ref, query_refs, k_ref, v_ref, until_ref, visits_ref, counts_ref, d_q_ref = refs
    q, d_out, log_z, delta = (ref[...] for ref in (q_ref, d_out_ref, log_z_ref, delta_ref))
    queries = _load_queries(query_refs)
    own_block = pl.program_id(0)

    def key_block(i: Array, d_q: Array) -> Array:
        start = visits_ref[own_block, i] * block
        keys = pl.ds(start, block)
        k = k_ref[keys, :]
        probs = jnp.exp(_scores(q, k, queries, start, until_ref[keys], scale) - log_z[:, None])
        d_scores = probs * (tile_dot(d_out, v_ref[keys, :], (1, 1)) - delta[:, None])
        return d_q + tile_dot(d_scores, k)

    d_q = lax.fori_loop(0, counts_ref[own_block], key_block, jnp.zeros(q.shape, jnp.float32))
    d_q_ref[...] = (d_q * scale).astype(d_q_ref.dtype)


def _key_gradient_kernel(*refs: Any, block: int, scale: float) -> None:
    *inputs, d_k_ref, d_v_ref = refs
    q_ref, d_out_ref, log_z_ref, delta_ref, query_refs, k_ref, v_ref, until_ref, visits_ref, counts_ref = inputs
    k, v, visible_until = (ref[...] for ref in (k_ref, v_ref, until_ref))
    own_block = pl.program_id(0)

    def query_block(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        d_k, d_v = sums
        queries = pl.ds(visits_ref[own_block, i] * block, block)
        q = q_ref[queries, :]
        d_out = d_out_ref[queries, :]
        scores = _scores(q, k, _load_queries(query_refs, queries), own_block * len(k), visible_until, scale)
        probs = jnp.exp(scores - log_z_ref[queries][:, None])
        d_scores = probs * (tile_dot(d_out, v, (1, 1)) - delta_ref[queries][:, None])
        return d_k + tile_dot(d_scores.T, q), d_v + tile_dot(probs.T, d_out)

    zeros = (jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32))
    d_k, d_v = lax.fori_loop(0, counts_ref[own_block], query_block, zeros)
    d_k_ref[...] = d_k * scale
    d_v_ref[...] = d_v


def _block_spec(shape: tuple[int, ...], block: int | None, heads_per_kv_head: int = 1) -> pl.BlockSpec:
    """What program (block, head) gets of [heads, tokens, ...] or [tokens]: its `block` of tokens, or else all."""
    if len(shape) == 1:
        return pl.BlockSpec((block or shape[0],), lambda i, head: (i if block else 0,))
    block_shape = (None, block or shape[1], *shape[2:])
    return pl.BlockSpec(
        block_shape, lambda i, head: (lax.div(head, heads_per_kv_head), i if block else 0, 0)[: len(shape)]
    )


def _launch(
    kernel: partial[None],
    by_query: tuple[Any, ...],
    by_key: tuple[Array, ...],
    outputs: Sequence[jax.ShapeDtypeStruct],
    visible: Bool[Array, "own_blocks other_blocks"],
    *,
    name: str,
    interpret: bool,
    q_block: int | None = None,
    k_block: int | None = None,
) -> Sequence[Array]:
    """Runs one program for each row of `visible` and each query head.

    Give `q_block` if a program owns a block of queries, or `k_block` if it owns one of keys. It gets all of the other
    side, and then the numbers of the blocks there to visit, and their count.
    """
    heads = len(by_query[0])
    heads_per_kv_head = heads // len(by_key[0])
    visits = jnp.argsort(~visible, axis=1, stable=True).astype(jnp.int32)
    counts = visible.sum(1, dtype=jnp.int32)
    return pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid=(len(visible), heads),
        in_specs=[
            *jax.tree.map(lambda x: _block_spec(x.shape, q_block), by_query),
            *(_block_spec(x.shape, k_block, heads_per_kv_head) for x in by_key),
            pl.no_block_spec,
            pl.no_block_spec,
        ],
        out_specs=[_block_spec(x.shape, q_block or k_block) for x in outputs],
        compiler_params=triton.CompilerParams(num_warps=8 if q_block and q_block > 64 else 4, num_stages=2),
        interpret=interpret,
        name=name,
    )(*by_query, *by_key, visits, counts)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    scale: float, interpret: bool, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, until: Array, queries: Queries
) -> _Queries:
    return _forward(scale, interpret, q, k, v, sinks, until, queries)[0]


def _forward(
    scale: float, interpret: bool, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, until: Array, queries: Queries
) -> tuple[_Queries, tuple[Any, ...]]:
    q_block, k_block = _block_sizes(q, backward=False)
    out, log_z = _launch(
        partial(_forward_kernel, block=k_block, scale=scale),
        by_query=(q, queries),
        by_key=(k, v, until),
        outputs=[
            jax.ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype),
            jax.ShapeDtypeStruct(q.shape[:2], jnp.float32),
        ],
        visible=visible_blocks(queries, until, q_block, k_block),
        name="forward_flash",
        interpret=interpret,
        q_block=q_block,
    )
    out, log_z = (checkpoint_name(x, "attention") for x in add_sinks(out, log_z, sinks))
    return out, (q, k, v, sinks, until, queries, out, log_z)


def _backward(
    scale: float, interpret: bool, residuals: tuple[Any, ...], d_out: _Queries
) -> tuple[_Queries, _Keys, _Keys, _Sinks, None, None]:
    q, k, v, sinks, until, queries, out, log_z = residuals
    q_block, k_block = _block_sizes(q, backward=True)
    visible = visible_blocks(queries, until, q_block, k_block)
    delta = (out.astype(jnp.float32) * d_out).sum(-1)
    launch = partial(_launch, by_query=(q, d_out, log_z, delta, queries), by_key=(k, v, until), interpret=interpret)
    (d_q,) = launch(
        partial(_query_gradient_kernel, block=k_block, scale=scale),
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        visible=visible,
        name="query_gradient_flash",
        q_block=q_block,
    )
    # Each query head writes its own term of these, so that no atomic add makes the result vary.
    by_query_head = launch(
        partial(_key_gradient_kernel, block=q_block, scale=scale),
        outputs=[jax.ShapeDtypeStruct((len(q), *x.shape[1:]), jnp.float32) for x in (k, v)],
        visible=visible.T,
        name="key_gradient_flash",
        k_block=k_block,
    )
    d_k, d_v = (terms.reshape(len(k), -1, *terms.shape[1:]).sum(1).astype(k.dtype) for terms in by_query_head)
    d_sinks = None if sinks is None else sinks_gradient(sinks, log_z, delta).sum(1, keepdims=True)
    return d_q, d_k, d_v, d_sinks, None, None


_attend.defvjp(_forward, _backward)

"""Attention on GPU: FlashAttention-2 (arXiv 2307.08691) in Pallas on Triton, under the `visible_until` mask.

cuDNN's kernel takes neither a shared prompt nor the scattered queries of a context shard. Here a program owns
one block of queries (of keys, for their gradient) and loops over a list of the opposite blocks that it can see.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxrl.kernels.blockwise import MASKED, visible_blocks
from jaxrl.parallel.sharding import Layout


def flash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, places: jax.Array, layout: Layout
) -> jax.Array:
    head_dim = q.shape[-1]
    # Triton's tiles are powers of two, and at least 16 wide.
    padding = ((0, 0), (0, 0), (0, max(16, pl.next_power_of_2(head_dim)) - head_dim))
    q, k, v = (jnp.pad(x, padding).swapaxes(0, 1) for x in (q, k, v))
    return _attend(q, k, v, visible_until, places, head_dim**-0.5, layout.interpret).swapaxes(0, 1)[..., :head_dim]


def tile_dot(a: jax.Array, b: jax.Array, contract: tuple[int, int] = (1, 0)) -> jax.Array:
    """A product of two tiles inside a kernel, in `b`'s type, summed in float32."""
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, dimensions, preferred_element_type=jnp.float32)


def _blocks(q: jax.Array, *, backward: bool) -> tuple[int, int]:
    """Queries and keys in a tile, sized so that the tiles of a pipelined loop fit in shared memory."""
    keys = 64 if q.shape[-1] * q.dtype.itemsize <= 256 else 32
    return math.gcd(q.shape[1], keys if backward else 2 * keys), math.gcd(q.shape[1], keys)


def _visits(visible: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.argsort(~visible, axis=1, stable=True).astype(jnp.int32), visible.sum(1, dtype=jnp.int32)


def _scores(
    q: jax.Array, k: jax.Array, places: jax.Array, first_key: jax.Array, until: jax.Array, scale: float
) -> jax.Array:
    keys = first_key + jnp.arange(len(k))
    mask = (keys[None, :] <= places[:, None]) & (places[:, None] <= until[None, :])
    return jnp.where(mask, tile_dot(q, k, (1, 1)) * scale, MASKED)


def _forward_kernel(*refs: Any, block: int, scale: float) -> None:
    q_ref, places_ref, k_ref, v_ref, until_ref, visits_ref, counts_ref, out_ref, log_z_ref = refs
    q, places, i = q_ref[...], places_ref[...], pl.program_id(0)

    def key_block(turn: jax.Array, state: Any) -> Any:
        old_top, total, out = state
        start = visits_ref[i, turn] * block
        keys = pl.ds(start, block)
        scores = _scores(q, k_ref[keys, :], places, start, until_ref[keys], scale)
        top = jnp.maximum(old_top, scores.max(1))
        mass, decay = jnp.exp(scores - top[:, None]), jnp.exp(old_top - top)
        return top, total * decay + mass.sum(1), out * decay[:, None] + tile_dot(mass, v_ref[keys, :])

    start = (jnp.full(len(q), MASKED, jnp.float32), jnp.zeros(len(q), jnp.float32), jnp.zeros(q.shape, jnp.float32))
    top, total, out = lax.fori_loop(0, counts_ref[i], key_block, start)
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    log_z_ref[...] = top + jnp.log(total)


def _query_gradient_kernel(*refs: Any, block: int, scale: float) -> None:
    q_ref, d_out_ref, log_z_ref, delta_ref, places_ref, k_ref, v_ref, until_ref, visits_ref, counts_ref, d_q_ref = refs
    q, d_out, log_z, delta, places = q_ref[...], d_out_ref[...], log_z_ref[...], delta_ref[...], places_ref[...]
    i = pl.program_id(0)

    def key_block(turn: jax.Array, d_q: jax.Array) -> jax.Array:
        start = visits_ref[i, turn] * block
        keys = pl.ds(start, block)
        k = k_ref[keys, :]
        probs = jnp.exp(_scores(q, k, places, start, until_ref[keys], scale) - log_z[:, None])
        return d_q + tile_dot(probs * (tile_dot(d_out, v_ref[keys, :], (1, 1)) - delta[:, None]), k)

    d_q = lax.fori_loop(0, counts_ref[i], key_block, jnp.zeros(q.shape, jnp.float32))
    d_q_ref[...] = (d_q * scale).astype(d_q_ref.dtype)


def _key_gradient_kernel(*refs: Any, block: int, scale: float) -> None:
    q_ref, d_out_ref, log_z_ref, delta_ref, places_ref, k_ref, v_ref, until_ref, visits_ref, counts_ref = refs[:-2]
    k, v, until, j = k_ref[...], v_ref[...], until_ref[...], pl.program_id(0)

    def query_block(turn: jax.Array, sums: Any) -> Any:
        queries = pl.ds(visits_ref[j, turn] * block, block)
        q, d_out = q_ref[queries, :], d_out_ref[queries, :]
        probs = jnp.exp(_scores(q, k, places_ref[queries], j * len(k), until, scale) - log_z_ref[queries][:, None])
        d_scores = probs * (tile_dot(d_out, v, (1, 1)) - delta_ref[queries][:, None])
        return sums[0] + tile_dot(d_scores.T, q), sums[1] + tile_dot(probs.T, d_out)

    d_k, d_v = lax.fori_loop(0, counts_ref[j], query_block, (jnp.zeros(k.shape, jnp.float32),) * 2)
    refs[-2][...], refs[-1][...] = d_k * scale, d_v


def _part(x: Any, rows: int | None, group: int = 1) -> pl.BlockSpec:
    """What program (block, head) gets of [heads, tokens, ...] or [tokens]: its block of `rows`, or else all."""
    if x.ndim == 1:
        return pl.BlockSpec((rows or x.shape[0],), lambda i, h: (i if rows else 0,))
    shape = (None, rows or x.shape[1], *x.shape[2:])
    return pl.BlockSpec(shape, lambda i, h: (lax.div(h, group), i if rows else 0, 0)[: x.ndim])


def _launch(
    kernel: Any, by_query: Any, by_key: Any, outputs: Any, visible: jax.Array, rows: Any, interpret: bool
) -> Any:
    """Runs one program for each row of `visible` and each query head. `rows` has the block of the owned side."""
    heads, group = len(by_query[0]), len(by_query[0]) // len(by_key[0])
    visits = _visits(visible)
    return pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid=(len(visible), heads),
        in_specs=[_part(x, rows[0]) for x in by_query]
        + [_part(x, rows[1], group) for x in by_key]
        + [pl.no_block_spec] * 2,
        out_specs=[_part(x, rows[0] or rows[1]) for x in outputs],
        compiler_params=triton.CompilerParams(num_warps=8 if (rows[0] or 0) > 64 else 4, num_stages=2),
        interpret=interpret,
        name=kernel.func.__name__.strip("_").replace("kernel", "flash"),
    )(*by_query, *by_key, *visits)


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array, places: jax.Array, scale: float, interpret: bool
) -> jax.Array:
    return _forward(q, k, v, until, places, scale, interpret)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array, places: jax.Array, scale: float, interpret: bool
) -> Any:
    q_block, k_block = _blocks(q, backward=False)
    outputs = [jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)]
    kernel, visible = (
        partial(_forward_kernel, block=k_block, scale=scale),
        visible_blocks(places, until, q_block, k_block),
    )
    results = _launch(kernel, (q, places), (k, v, until), outputs, visible, (q_block, None), interpret)
    out, log_z = (checkpoint_name(x, "attention") for x in results)
    return out, (q, k, v, until, places, out, log_z)


def _backward(scale: float, interpret: bool, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, until, places, out, log_z = saved
    q_block, k_block = _blocks(q, backward=True)
    visible = visible_blocks(places, until, q_block, k_block)
    inputs = (q, d_out, log_z, (out.astype(jnp.float32) * d_out).sum(-1), places), (k, v, until)

    kernel = partial(_query_gradient_kernel, block=k_block, scale=scale)
    (d_q,) = _launch(kernel, *inputs, [jax.ShapeDtypeStruct(q.shape, q.dtype)], visible, (q_block, None), interpret)
    # Each query head writes its own share, so that no atomic add makes the result vary.
    kernel = partial(_key_gradient_kernel, block=q_block, scale=scale)
    outputs = [jax.ShapeDtypeStruct((len(q), *k.shape[1:]), jnp.float32)] * 2
    shares = _launch(kernel, *inputs, outputs, visible.T, (None, k_block), interpret)
    d_k, d_v = (share.reshape(len(k), -1, *k.shape[1:]).sum(1).astype(k.dtype) for share in shares)
    return d_q, d_k, d_v, None, None


_attend.defvjp(_forward, _backward)

"""Flash attention in plain XLA. Each block of queries visits only the blocks of keys that it can see."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrl.kernels.mask import Queries, is_visible, visible_blocks
from jaxrl.parallel.sharding import Layout

_BLOCK = 64
MASKED = -1e30  # the score of a hidden key: finite, so that a block with nothing visible gives no NaN

# The state of an online softmax: the highest score so far, the sum of exponentials, and the weighted sum of values.
# The second and third are relative to the first. The result is the third divided by the second.
Softmax = tuple[Float[Array, "*queries"], Float[Array, "*queries"], Float[Array, "*queries value_dim"]]

# Inside the kernel, the query heads that share a key head are folded into the rows of a block, to share one matmul.
_Queries = Float[Array, "query_blocks kv_heads rows _dim"]
_Keys = Float[Array, "key_blocks kv_heads block _dim"]
_Sinks = Float[Array, "kv_heads rows"] | None
_VisibleUntil = Int[Array, "key_blocks block"]


def start_softmax(shape: tuple[int, ...]) -> Softmax:
    """An online softmax that has seen no keys. `shape` is that of its result."""
    return jnp.full(shape[:-1], MASKED, jnp.float32), jnp.zeros(shape[:-1], jnp.float32), jnp.zeros(shape, jnp.float32)


def extend_softmax(
    state: Softmax, scores: Float[Array, "*queries keys"], values: Float[Array, "... keys value_dim"]
) -> Softmax:
    """Adds one more block of keys to an online softmax."""
    old_max, total, out = state
    new_max = jnp.maximum(old_max, scores.max(-1))
    weights = jnp.exp(scores - new_max[..., None])
    rescale = jnp.exp(old_max - new_max)
    update = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return new_max, total * rescale + weights.sum(-1), out * rescale[..., None] + update


def add_sinks(
    out: Float[Array, "*queries dim"], log_z: Float[Array, "*queries"], sinks: Float[Array, "*#queries"] | None
) -> tuple[Float[Array, "*queries dim"], Float[Array, "*queries"]]:
    """Adds one more score, whose value is 0, to a finished softmax. `log_z` is the log of its divisor."""
    if sinks is None:
        return out, log_z
    return (out * jax.nn.sigmoid(log_z - sinks)[..., None]).astype(out.dtype), jnp.logaddexp(log_z, sinks)


def sinks_gradient(
    sinks: Float[Array, "*#queries"], log_z: Float[Array, "*queries"], delta: Float[Array, "*queries"]
) -> Float[Array, "*queries"]:
    """Each query's term. `delta` is the product of its output and that output's gradient."""
    return -jnp.exp(sinks - log_z) * delta


class _Visits(NamedTuple):
    """What each block of queries attends to. Inside the loop over those blocks, the first axis is gone."""

    queries: Queries  # [*query_blocks, rows, 1]
    key_blocks: Int[Array, "*query_blocks key_blocks"]  # their numbers, the visible ones first
    visible_count: Int[Array, "*query_blocks"]


class _Residuals(NamedTuple):
    q: _Queries
    k: _Keys
    v: _Keys
    sinks: _Sinks
    visible_until: _VisibleUntil
    visits: _Visits
    out: _Queries
    log_z: Float[Array, "query_blocks kv_heads rows"]  # the log of the softmax's divisor


def blockwise_attention(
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
    tokens, heads, _ = q.shape
    kv_heads = k.shape[1]
    block = math.gcd(tokens, _BLOCK)

    def to_blocks(x: Float[Array, "tokens heads dim"]) -> Float[Array, "blocks kv_heads rows dim"]:
        x = x.reshape(-1, block, kv_heads, x.shape[1] // kv_heads, x.shape[2]).transpose(0, 2, 3, 1, 4)
        return x.reshape(len(x), kv_heads, -1, x.shape[-1]).astype(layout.stack_dtype)

    visible = visible_blocks(queries, visible_until, block, block)
    visits = _Visits(
        queries=jax.tree.map(lambda x: jnp.tile(x.reshape(-1, block, 1), (1, heads // kv_heads, 1)), queries),
        key_blocks=jnp.argsort(~visible, axis=1, stable=True),
        visible_count=visible.sum(1),
    )
    if sinks is not None:
        sinks = jnp.repeat(sinks.astype(jnp.float32), block).reshape(kv_heads, -1)
    out = _attend(scale, to_blocks(q), to_blocks(k), to_blocks(v), sinks, visible_until.reshape(-1, block), visits)
    return out.reshape(-1, heads, block, v.shape[2]).swapaxes(1, 2).reshape(tokens, heads, -1).astype(q.dtype)


def _scores(
    q: Float[Array, "kv_heads rows dim"],
    queries: Queries,
    k: _Keys,
    visible_until: _VisibleUntil,
    j: Int[Array, ""],
    scale: float,
) -> Float[Array, "kv_heads rows block"]:
    """The masked scores of one block of queries against block `j` of the keys."""
    block = visible_until.shape[1]
    mask = is_visible(j * block + jnp.arange(block)[None], visible_until[j][None], queries)
    scores = jnp.einsum("hqd,hkd->hqk", q, k[j], preferred_element_type=jnp.float32) * scale
    return jnp.where(mask, scores, MASKED)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    scale: float, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, visible_until: _VisibleUntil, visits: _Visits
) -> _Queries:
    return _forward(scale, q, k, v, sinks, visible_until, visits)[0]


def _forward(
    scale: float, q: _Queries, k: _Keys, v: _Keys, sinks: _Sinks, visible_until: _VisibleUntil, visits: _Visits
) -> tuple[_Queries, _Residuals]:
    def query_block(inputs: tuple[Array, _Visits]) -> tuple[Array, Array]:
        q, visits = inputs

        def key_block(i: Array, state: Softmax) -> Softmax:
            j = visits.key_blocks[i]
            return extend_softmax(state, _scores(q, visits.queries, k, visible_until, j, scale), v[j])

        empty = start_softmax((*q.shape[:2], v.shape[-1]))
        highest, total, out = lax.fori_loop(0, visits.visible_count, key_block, empty)
        return add_sinks((out / total[..., None]).astype(q.dtype), highest + jnp.log(total), sinks)

    out, log_z = (checkpoint_name(x, "attention") for x in lax.map(query_block, (q, visits)))
    return out, _Residuals(q, k, v, sinks, visible_until, visits, out, log_z)


def _backward(
    scale: float, residuals: _Residuals, d_out: _Queries
) -> tuple[_Queries, _Keys, _Keys, _Sinks, None, None]:
    q, k, v, sinks, visible_until, visits, out, log_z = residuals

    def dot(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)

    def query_block(
        d_kv: tuple[Array, Array], inputs: tuple[tuple[Array, ...], _Visits]
    ) -> tuple[tuple[Array, Array], Array]:
        (q, d_out, q_transposed, d_out_transposed, delta, log_z), visits = inputs

        def key_block(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = sums
            j = visits.key_blocks[i]
            probs = jnp.exp(_scores(q, visits.queries, k, visible_until, j, scale) - log_z[..., None])
            d_scores = probs * (dot("hqd,hkd->hqk", d_out, v[j]) - delta[..., None]) * scale
            return (
                d_q + dot("hqk,hkd->hqd", d_scores, k[j]),
                lax.dynamic_update_index_in_dim(d_k, d_k[j] + dot("hdq,hqk->hdk", q_transposed, d_scores), j, 0),
                lax.dynamic_update_index_in_dim(d_v, d_v[j] + dot("hdq,hqk->hdk", d_out_transposed, probs), j, 0),
            )

        d_q, d_k, d_v = lax.fori_loop(0, visits.visible_count, key_block, (jnp.zeros(q.shape, jnp.float32), *d_kv))
        return (d_k, d_v), d_q.astype(q.dtype)

    delta = (out.astype(jnp.float32) * d_out).sum(-1)
    # The keys' and values' gradients are summed transposed: a product over the left operand's rows is slow on CPU.
    by_query_block = (q, d_out, q.mT, d_out.mT, delta, log_z)
    zeros = (jnp.zeros(k.mT.shape, jnp.float32), jnp.zeros(v.mT.shape, jnp.float32))
    (d_k, d_v), d_q = lax.scan(query_block, zeros, (by_query_block, visits))
    d_sinks = None if sinks is None else sinks_gradient(sinks[None], log_z, delta).sum(0)
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), d_sinks, None, None


_attend.defvjp(_forward, _backward)

"""Flash attention in plain XLA. Each block of queries visits only the blocks of keys that it can see."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxrl.parallel.sharding import Layout

_BLOCK = 32
MASKED = -1e30  # the score of a hidden key: finite, so that a block with nothing visible gives no NaN

# The state of an online softmax: the highest score so far, the sum of exponentials, and the weighted sum of values.
# The second and third are relative to the first. The result is the third divided by the second.
Softmax = tuple[Float[Array, "*queries"], Float[Array, "*queries"], Float[Array, "*queries dim"]]

# Inside the kernel, the query heads that share a key head are folded into the rows of a block, to share one matmul.
_Queries = Float[Array, "query_blocks kv_heads rows dim"]
_Keys = Float[Array, "key_blocks kv_heads block dim"]
_VisibleUntil = Int[Array, "key_blocks block"]


def start_softmax(shape: tuple[int, ...]) -> Softmax:
    """An online softmax that has seen no keys. `shape` is that of its result."""
    return jnp.full(shape[:-1], MASKED, jnp.float32), jnp.zeros(shape[:-1], jnp.float32), jnp.zeros(shape, jnp.float32)


def extend_softmax(
    state: Softmax, scores: Float[Array, "*queries keys"], values: Float[Array, "... keys dim"]
) -> Softmax:
    """Adds one more block of keys to an online softmax."""
    old_max, total, out = state
    new_max = jnp.maximum(old_max, scores.max(-1))
    weights = jnp.exp(scores - new_max[..., None])
    rescale = jnp.exp(old_max - new_max)
    update = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return new_max, total * rescale + weights.sum(-1), out * rescale[..., None] + update


def visible_blocks(
    places: Int[Array, " queries"], visible_until: Int[Array, " keys"], q_block: int, k_block: int
) -> Bool[Array, "query_blocks key_blocks"]:
    """Whether any query of a block may see any key of a block. `places` are the queries' places in the row."""
    queries = places.reshape(-1, q_block)
    last_viewer = visible_until.reshape(-1, k_block).max(1)
    first_key = jnp.arange(len(last_viewer)) * k_block
    return (first_key <= queries.max(1)[:, None]) & (queries.min(1)[:, None] <= last_viewer)


class _Visits(NamedTuple):
    """What each block of queries attends to. Inside the loop over those blocks, the first axis is gone."""

    places: Int[Array, "*query_blocks rows"]  # of its queries, in the row
    key_blocks: Int[Array, "*query_blocks key_blocks"]  # their numbers, the visible ones first
    visible_count: Int[Array, "*query_blocks"]


class _Residuals(NamedTuple):
    q: _Queries
    k: _Keys
    v: _Keys
    visible_until: _VisibleUntil
    visits: _Visits
    out: _Queries
    log_z: Float[Array, "query_blocks kv_heads rows"]  # the log of the softmax's divisor


def blockwise_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads dim"],
    visible_until: Int[Array, " keys"],
    places: Int[Array, " queries"],
    layout: Layout,
) -> Float[Array, "queries heads dim"]:
    """Attention of one context shard's queries, which lie at `places` in their row, over the keys of the whole row."""
    tokens, heads, head_dim = q.shape
    kv_heads = k.shape[1]
    block = math.gcd(tokens, _BLOCK)

    def to_blocks(x: Float[Array, "tokens heads dim"]) -> Float[Array, "blocks kv_heads rows dim"]:
        x = x.reshape(-1, block, kv_heads, x.shape[1] // kv_heads, head_dim).transpose(0, 2, 3, 1, 4)
        return x.reshape(len(x), kv_heads, -1, head_dim).astype(layout.stack_dtype)

    visible = visible_blocks(places, visible_until, block, block)
    visits = _Visits(
        places=jnp.tile(places.reshape(-1, block), (1, heads // kv_heads)),
        key_blocks=jnp.argsort(~visible, axis=1, stable=True),
        visible_count=visible.sum(1),
    )
    out = _attend(to_blocks(q), to_blocks(k), to_blocks(v), visible_until.reshape(-1, block), visits)
    return out.reshape(-1, heads, block, head_dim).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)


def _scores(
    q: Float[Array, "kv_heads rows dim"],
    places: Int[Array, " rows"],
    k: _Keys,
    visible_until: _VisibleUntil,
    j: Int[Array, ""],
) -> Float[Array, "kv_heads rows block"]:
    """The masked scores of one block of queries against block `j` of the keys."""
    block = visible_until.shape[1]
    mask = (j * block + jnp.arange(block) <= places[:, None]) & (places[:, None] <= visible_until[j])
    scores = jnp.einsum("hqd,hkd->hqk", q, k[j], preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    return jnp.where(mask, scores, MASKED)


@jax.custom_vjp
def _attend(q: _Queries, k: _Keys, v: _Keys, visible_until: _VisibleUntil, visits: _Visits) -> _Queries:
    return _forward(q, k, v, visible_until, visits)[0]


def _forward(
    q: _Queries, k: _Keys, v: _Keys, visible_until: _VisibleUntil, visits: _Visits
) -> tuple[_Queries, _Residuals]:
    def query_block(inputs: tuple[Array, _Visits]) -> tuple[Array, Array]:
        q, visits = inputs

        def key_block(i: Array, state: Softmax) -> Softmax:
            j = visits.key_blocks[i]
            return extend_softmax(state, _scores(q, visits.places, k, visible_until, j), v[j])

        highest, total, out = lax.fori_loop(0, visits.visible_count, key_block, start_softmax(q.shape))
        return (out / total[..., None]).astype(q.dtype), highest + jnp.log(total)

    out, log_z = (checkpoint_name(x, "attention") for x in lax.map(query_block, (q, visits)))
    return out, _Residuals(q, k, v, visible_until, visits, out, log_z)


def _backward(residuals: _Residuals, d_out: _Queries) -> tuple[_Queries, _Keys, _Keys, None, None]:
    q, k, v, visible_until, visits, out, log_z = residuals

    def dot(subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)

    def query_block(
        d_kv: tuple[Array, Array], inputs: tuple[tuple[Array, ...], _Visits]
    ) -> tuple[tuple[Array, Array], Array]:
        (q, d_out, q_transposed, d_out_transposed, delta, log_z), visits = inputs

        def key_block(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = sums
            j = visits.key_blocks[i]
            probs = jnp.exp(_scores(q, visits.places, k, visible_until, j) - log_z[..., None])
            d_scores = probs * (dot("hqd,hkd->hqk", d_out, v[j]) - delta[..., None]) * q.shape[-1] ** -0.5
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
    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    (d_k, d_v), d_q = lax.scan(query_block, (zeros, zeros), (by_query_block, visits))
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None


_attend.defvjp(_forward, _backward)

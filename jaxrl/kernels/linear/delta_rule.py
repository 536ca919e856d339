"""The gated delta rule (arXiv 2412.06464), over packed rows and over the sampler's states.

Each head has a state S of [key_dim, value_dim], which is 0 where a sequence starts. For each token:

    S = exp(log_decay) S
    S = S + beta k (v - S^T k)^T
    out = S^T q

The caller normalises and scales q and k. Adjacent heads share a key head. States are float32.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.context import own_places, whole_row
from jaxrl.kernels.linear import fused
from jaxrl.kernels.linear.chunks import CHUNK, Chunk, State, Tokens, advance, into_chunks, prepare, run_span
from jaxrl.kernels.linear.decoding import States, decode
from jaxrl.kernels.paged.types import CacheArray, CacheSize, PagedBatch
from jaxrl.parallel.sharding import Layout, spec

_MOST_CHUNKS_AT_ONCE = 16  # the backward pass keeps one state for so many, and works out the rest again

_BY_HEAD = spec("tokens", "heads")
_STATE_AXES = ("states", "heads", None, None)


def reference_delta_rule(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    positions: Int[Array, " tokens"],
) -> Float[Array, "tokens heads value_dim"]:
    """The formula, a token at a time, over one row in its natural order. The kernels are tested against it."""

    def step(state: State, inputs: tuple[Array, ...]) -> tuple[State, Array]:
        q, k, v, log_decay, beta, position = inputs
        state = jnp.where(position > 0, jnp.exp(log_decay)[:, None, None] * state, 0)
        state += jnp.einsum("h,hk,hv->hkv", beta, k, v - jnp.einsum("hkv,hk->hv", state, k))
        return state, jnp.einsum("hkv,hk->hv", state, q)

    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    return lax.scan(step, jnp.zeros((*k.shape[1:], v.shape[2])), (q, k, v, log_decay, beta, positions))[1]


def packed_delta_rule(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    positions: Int[Array, " tokens"],
    layout: Layout,
) -> Float[Array, "tokens heads value_dim"]:
    """Runs all rows, each laid out in `row_order`. A sequence starts wherever `positions` is 0."""

    def on_device(tokens: Tokens, positions: Array) -> Array:
        if layout.context > 1:
            return _over_context(tokens, positions == 0, layout)
        empty = jnp.zeros((tokens.v.shape[1], k.shape[2], v.shape[2]), jnp.float32)
        return _run(tokens, positions == 0, empty, layout)[1]

    run = layout.per_device(on_device, (_BY_HEAD, spec("tokens")), _BY_HEAD)
    return run(Tokens(q, k, v, log_decay, beta), positions).astype(v.dtype)


def describe_delta_rule(size: CacheSize, heads: int, key_dim: int, value_dim: int) -> CacheArray:
    """The state of each sequence."""
    return CacheArray((size.states, heads, key_dim, value_dim), _STATE_AXES, jnp.float32)


def cached_delta_rule(
    q: Float[Array, "tokens key_heads key_dim"],
    k: Float[Array, "tokens key_heads key_dim"],
    v: Float[Array, "tokens heads value_dim"],
    log_decay: Float[Array, "tokens heads"],
    beta: Float[Array, "tokens heads"],
    batch: PagedBatch,
    states: States,
    layout: Layout,
) -> tuple[Float[Array, "tokens heads value_dim"], States]:
    """Runs the sampler's new tokens. Returns their outputs, which are 0 for padding, and the states after them."""

    def on_device(tokens: Tokens, batch: PagedBatch, states: States) -> tuple[Array, States]:
        out, states = (decode if batch.is_decoding else _prefill)(tokens, batch, states, layout)
        return jnp.where(batch.live[:, None, None], out, 0).astype(v.dtype), states

    stored = spec(*_STATE_AXES)
    run = layout.per_device(on_device, (_BY_HEAD, spec("tokens"), stored), (_BY_HEAD, stored))
    return run(Tokens(q, k, v, log_decay, beta), batch, states)


def _run(
    tokens: Tokens, starts: Bool[Array, " tokens"], state: State, layout: Layout
) -> tuple[State, Float[Array, "tokens heads value_dim"]]:
    """Runs adjacent tokens from `state`. Returns the state after them, and their outputs."""
    chunks = -(-len(starts) // CHUNK)
    spans = -(-chunks // _MOST_CHUNKS_AT_ONCE)
    chunks_in_span = -(-chunks // spans)

    def into_spans(x: Array) -> Array:
        return into_chunks(x, spans * chunks_in_span).reshape(spans, chunks_in_span, CHUNK, *x.shape[1:])

    is_fused = layout.platform == "tpu" and fused.can_run(*state.shape[1:])
    kernel = partial(fused.run_span if is_fused else run_span, dtype=layout.stack_dtype)

    def next_span(state: State, inputs: tuple[Tokens, Array]) -> tuple[State, Array]:
        return jax.checkpoint(kernel, prevent_cse=False)(checkpoint_name(state, "attention"), *inputs)

    # Where a layer keeps the output of attention, these names spare its backward pass a run over the row.
    results = lax.scan(next_span, state, jax.tree.map(into_spans, (tokens, starts)))
    state, out = (checkpoint_name(x, "attention") for x in results)
    return state, out.reshape(-1, *tokens.v.shape[1:])[: len(starts)]


def _over_context(
    tokens: Tokens, starts: Bool[Array, " tokens"], layout: Layout
) -> Float[Array, "tokens heads value_dim"]:
    """Runs a context shard's two parts of a row, without waiting for the parts before them.

    A part's outputs and last state are affine in its first state. It runs from [0 | 1], with zeros added to its values,
    which gives the constant and the linear term side by side. Shards then exchange one state for each part, however
    long the row is.
    """
    _, heads, value_dim = tokens.v.shape
    key_dim = tokens.k.shape[2]
    dtype = layout.stack_dtype
    widened = tokens._replace(v=jnp.pad(tokens.v, ((0, 0), (0, 0), (0, key_dim))))
    identity = jnp.tile(jnp.eye(key_dim, value_dim + key_dim, value_dim, jnp.float32), (heads, 1, 1))
    parts = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), (widened, starts))

    def run_part(part: tuple[Tokens, Array]) -> tuple[State, Array]:
        return _run(*part, identity, layout)

    # One after the other, because tokamax's kernel does not lower under `vmap`.
    ends, outputs = lax.map(run_part, parts)

    def next_part(state: State, end: Array) -> tuple[State, State]:
        return end[..., :value_dim] + jnp.matmul(end[..., value_dim:], state, precision="highest"), state

    empty = jnp.zeros((heads, key_dim, value_dim), jnp.float32)
    _, first_states = lax.scan(next_part, empty, whole_row(ends, layout.context))
    own = first_states[own_places(2, layout.context)].astype(dtype)
    carried_over = jnp.einsum("pthk,phkv->pthv", outputs[..., value_dim:], own, preferred_element_type=jnp.float32)
    return (outputs[..., :value_dim] + carried_over).reshape(tokens.v.shape).astype(dtype)


def _prefill(
    tokens: Tokens, batch: PagedBatch, states: States, layout: Layout
) -> tuple[Float[Array, "tokens heads value_dim"], States]:
    """Takes one piece of a chunk at a time, from its sequence's state and back into it."""
    count = len(batch.live)
    chunks = -(-count // CHUNK)
    starts = (batch.slots != jnp.roll(batch.slots, 1)) | (jnp.arange(count) % CHUNK == 0) | ~batch.live
    (first_tokens,) = jnp.nonzero(starts & batch.live, size=min(count, chunks + len(batch.states)))
    tokens, chunk_starts = jax.tree.map(partial(into_chunks, chunks=chunks), (tokens, starts))
    prepared = prepare(tokens, chunk_starts, layout.stack_dtype)
    pieces = jnp.cumsum(chunk_starts, axis=1)

    def run_piece(number: Array, carried: tuple[Array, States]) -> tuple[Array, States]:
        out, states = carried
        token = first_tokens[number]
        chunk = token // CHUNK
        own = pieces[chunk] == pieces[chunk, token % CHUNK]
        place = batch.states[batch.slots[token]]
        # Without the barrier, XLA may fuse the read into the write, and then copy all states to keep them apart.
        state = lax.optimization_barrier(jnp.where(batch.positions[token] > 0, states[place], 0))
        state, new = advance(state, Chunk(*(x[chunk] for x in prepared)), own, own)
        out = lax.dynamic_update_index_in_dim(out, jnp.where(own[:, None], new, out[chunk]), chunk, 0)
        return out, lax.dynamic_update_index_in_dim(states, state, place, 0)

    out, states = lax.fori_loop(0, (starts & batch.live).sum(), run_piece, (jnp.zeros_like(prepared.values), states))
    return out.swapaxes(1, 2).reshape(-1, *tokens.v.shape[2:])[:count], states

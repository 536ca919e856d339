"""The gated delta rule a chunk of tokens at a time, as matrix products (arXiv 2412.06464, section 3.3).

A chunk may hold parts of several sequences, here called pieces. Most of the work depends on no state, and is done for
many chunks at once. What is left is four products for each state that passes through a chunk.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

CHUNK = 64  # tokens

State = Float[Array, "heads key_dim value_dim"]


class Tokens(NamedTuple):
    """The rule's inputs."""

    q: Float[Array, "*tokens key_heads key_dim"]
    k: Float[Array, "*tokens key_heads key_dim"]
    v: Float[Array, "*tokens heads value_dim"]
    log_decay: Float[Array, "*tokens heads"]
    beta: Float[Array, "*tokens heads"]


class Chunk(NamedTuple):
    """All that does not depend on S, the state that a token's piece starts from.

    A token writes `values - erasers S` to the state. It reads `queries S`, and `scores` times what its chunk writes.
    """

    values: Float[Array, "*chunks heads chunk value_dim"]
    erasers: Float[Array, "*chunks heads chunk key_dim"]
    queries: Float[Array, "*chunks heads chunk key_dim"]  # decayed from the start of their piece
    keys: Float[Array, "*chunks heads chunk key_dim"]  # decayed to the end of their piece
    scores: Float[Array, "*chunks heads chunk chunk"]
    decays: Float[Array, "*chunks heads chunk"]  # over the whole of each token's piece


def into_chunks(x: Array, chunks: int) -> Array:
    """[tokens, ...] as [chunks, CHUNK, ...]. The zeros that fill the last leave a state as it is."""
    padding = [(0, chunks * CHUNK - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(chunks, CHUNK, *x.shape[1:])


def prepare(tokens: Tokens, starts: Bool[Array, "chunks chunk"], dtype: DTypeLike) -> Chunk:
    """Works out chunks in which a piece begins at each of `starts`. Products take operands of `dtype`."""
    q, k, v, log_decay, beta = (x.swapaxes(1, 2) for x in tokens)
    log_decay = log_decay.astype(jnp.float32)
    beta = beta.astype(jnp.float32)[..., None]
    piece = jnp.cumsum(starts, axis=1)[:, None]
    same_piece = piece[..., None] == piece[..., None, :]
    sees = same_piece & np.tri(CHUNK, dtype=bool)

    def for_each_head(x: Array) -> Array:
        return jnp.repeat(x, v.shape[1] // k.shape[1], axis=1)

    # Each piece is summed by itself, so that not even rounding depends on its neighbours.
    from_start = jnp.where(sees, log_decay[..., None, :], 0).sum(-1)
    to_end = jnp.where(same_piece & ~sees, log_decay[..., None, :], 0).sum(-1)
    between = jnp.exp(jnp.where(sees, from_start[..., None] - from_start[..., None, :], -jnp.inf))
    overlaps = beta * for_each_head(_dot(k, k.mT, dtype)) * between * np.tri(CHUNK, k=-1, dtype=np.float32)
    inverse = _invert(overlaps, lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.HIGH)
    decayed = jnp.exp(from_start)[..., None]
    return Chunk(
        values=_dot(inverse, beta * v, dtype),
        erasers=_dot(inverse, beta * decayed * for_each_head(k), dtype).astype(dtype),
        queries=(decayed * for_each_head(q)).astype(dtype),
        keys=(jnp.exp(to_end)[..., None] * for_each_head(k)).astype(dtype),
        scores=(for_each_head(_dot(q, k.mT, dtype)) * between).astype(dtype),
        decays=jnp.exp(from_start + to_end),
    )


def advance(
    state: State, chunk: Chunk, first: Bool[Array, " chunk"], last: Bool[Array, " chunk"]
) -> tuple[State, Float[Array, "heads chunk value_dim"]]:
    """Runs a chunk in which the piece `first` starts from `state`, and any other from 0.

    Returns the state after the piece `last`, and the outputs.
    """
    dtype = chunk.keys.dtype
    written = chunk.values - jnp.where(first[:, None], _dot(chunk.erasers, state, dtype), 0)
    out = jnp.where(first[:, None], _dot(chunk.queries, state, dtype), 0) + _dot(chunk.scores, written, dtype)
    end = CHUNK - 1 - jnp.argmax(last[::-1])
    kept = jnp.where(first[end], chunk.decays[:, end, None, None] * state, 0)
    return kept + _dot(chunk.keys.mT, jnp.where(last[:, None], written, 0), dtype), out


def run_span(
    state: State, tokens: Tokens, starts: Bool[Array, "chunks chunk"], dtype: DTypeLike
) -> tuple[State, Float[Array, "chunks chunk heads value_dim"]]:
    """Runs adjacent chunks from `state`, with a new sequence at each of `starts`. Returns the last state too."""
    piece = jnp.cumsum(starts, axis=1)
    by_chunk = (prepare(tokens, starts, dtype), piece == 0, piece == piece[:, -1:])
    state, out = lax.scan(lambda state, inputs: advance(state, *inputs), state, by_chunk)
    return state, out.swapaxes(1, 2).astype(dtype)


def _dot(a: Array, b: Array, dtype: DTypeLike) -> Array:
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _invert(lower: Float[Array, "*batch chunk chunk"], precision: lax.Precision) -> Float[Array, "*batch chunk chunk"]:
    """(1 + lower)^-1, for a strictly lower triangle.

    The inverses of the blocks on the diagonal give those of blocks twice as large. That needs only products, where a
    triangular solve takes a step for each row; and unlike a series of powers, it stays exact when keys repeat.
    """
    row, column = np.indices((CHUNK, CHUNK))
    inverse = jnp.eye(CHUNK, dtype=lower.dtype) - jnp.where(row // 2 == column // 2, lower, 0)
    for size in 2 ** np.arange(1, CHUNK.bit_length() - 1):
        joins = (row // (2 * size) == column // (2 * size)) & (row // size != column // size)
        inverse -= _between(inverse, jnp.where(joins, lower, 0), precision)
    return inverse


@_invert.defjvp
def _invert_jvp(precision: lax.Precision, inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*inputs, precision)
    return inverse, -_between(inverse, *tangents, precision)


def _between(outer: Array, inner: Array, precision: lax.Precision) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision=precision), outer, precision=precision)

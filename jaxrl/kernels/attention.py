"""Attention over packed rows, by the platform's kernel.

One integer for each token describes the mask: key j of a row is visible to that row's queries j to `visible_until[j]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels import splash, tiles
from jaxrl.kernels.blockwise import blockwise_attention
from jaxrl.kernels.context import own_places, whole_row
from jaxrl.kernels.gathered import gathered_attention
from jaxrl.kernels.gpu_libraries import uses_tokamax
from jaxrl.kernels.mask import Queries, window_starts
from jaxrl.parallel.sharding import Layout, spec

# A context chunk is a multiple of this many tokens. Every kernel relies on that to find the blocks that it can skip.
ALIGNMENT = 128


class Kernel(NamedTuple):
    """A platform's attention over one row."""

    name: str
    run: Callable[..., Array]  # with the arguments of `blockwise_attention`


def _gpu_attention(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    visible_until: Array,
    queries: Queries,
    scale: float,
    window: int | None,
    layout: Layout,
) -> Array:
    kernel = tiles.PLAIN
    if uses_tokamax(layout, k.shape[2], v.shape[2]):
        from jaxrl.kernels.gpu.attention import FUSED

        kernel = FUSED
    return gathered_attention(q, k, v, sinks, visible_until, queries, scale, window, kernel)


KERNELS = {
    "cpu": Kernel("blockwise", blockwise_attention),
    "gpu": Kernel("gathered tiles", _gpu_attention),
    "tpu": Kernel("splash", splash.splash_attention),
}


def reference_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    visible_until: Int[Array, " tokens"],
    *,
    scale: float | None = None,
    window: int | None = None,
    positions: Int[Array, " tokens"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Plain attention over one row in its natural order, with the whole mask. The kernels are tested against it."""
    index = jnp.arange(len(q))
    mask = (index <= index[:, None]) & (index[:, None] <= visible_until)
    if window:
        assert positions is not None
        mask &= positions[:, None] - positions < window
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.where(mask, jnp.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5), -jnp.inf)
    log_z = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        log_z = jnp.logaddexp(log_z, sinks[:, None, None])
    return jnp.einsum("hqk,khd->qhd", jnp.exp(scores - log_z), v)


def packed_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads value_dim"],
    visible_until: Int[Array, " tokens"],
    layout: Layout,
    *,
    scale: float | None = None,
    window: int | None = None,
    positions: Int[Array, " tokens"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attention over all rows, each laid out in `row_order`.

    A context shard keeps its own queries, and gathers the keys and values of its whole row.

    The scores are multiplied by `scale`, or else by dim^-0.5. With a `window`, which needs `positions`, a query sees
    that many keys, its own included. A head's sink is one more score in each of its softmaxes, with a value of 0.
    """
    shards = layout.context
    scale = scale or q.shape[-1] ** -0.5

    def local(q: Array, k: Array, v: Array, until: Array, positions: Array | None, sinks: Array | None) -> Array:
        places = own_places(len(q), shards)
        queries = Queries(places)
        if window:
            assert positions is not None, "a window counts positions"
            queries = Queries(places, window_starts(whole_row(positions, shards), window)[places])
        k, v, until = (whole_row(x, shards) for x in (k, v, until))
        return KERNELS[layout.platform].run(q, k, v, sinks, until, queries, scale, window, layout)

    heads = spec("tokens", "heads", None)
    run = layout.per_device(local, (heads, heads, heads, spec("tokens"), spec("tokens"), spec("heads")), heads)
    return run(q, k, v, visible_until, positions, sinks)


def keys_scored(row_length: int, sequence_length: int, window: int | None, layout: Layout) -> float:
    """The keys that the kernel scores for an average query, masked ones included."""
    # Only splash's blocks are counted. A block of queries scores its own block of keys, and goes back to the start
    # of its first sequence, which lies half a sequence earlier and halfway through a block.
    block = splash.BLOCK if layout.platform == "tpu" else 0
    keys = min(sequence_length / 2 + 1.5 * block, (row_length + block) / 2)
    if not window or window >= sequence_length:
        return keys
    return min(keys, max(window - window**2 / (2 * sequence_length), block) + block)

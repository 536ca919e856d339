"""Attention over packed rows, by the platform's kernel.

One integer for each token describes the mask: key j of a row is visible to that row's queries j to `visible_until[j]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.kernels.blockwise import blockwise_attention
from jaxrl.kernels.flash import flash_attention
from jaxrl.kernels.splash import splash_attention
from jaxrl.parallel.sharding import Layout, row_order, spec

# A context chunk is a multiple of this many tokens. Every kernel relies on that to find the blocks that it can skip.
ALIGNMENT = 128


class Kernel(NamedTuple):
    """A platform's attention over one row."""

    name: str
    run: Callable[[Array, Array, Array, Array, Array, Layout], Array]  # with the arguments of `blockwise_attention`


KERNELS = {
    "cpu": Kernel("blockwise", blockwise_attention),
    "gpu": Kernel("flash (Pallas on Triton)", flash_attention),
    "tpu": Kernel("splash", splash_attention),
}


def reference_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    visible_until: Int[Array, " tokens"],
) -> Float[Array, "tokens heads dim"]:
    """Plain attention over one row in its natural order, with the whole mask. The kernels are tested against it."""
    index = jnp.arange(len(q))
    mask = (index <= index[:, None]) & (index[:, None] <= visible_until)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)), v)


def packed_attention(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    visible_until: Int[Array, " tokens"],
    layout: Layout,
) -> Float[Array, "tokens heads dim"]:
    """Attention over all rows, each laid out in `row_order`.

    A context shard keeps its own queries, and gathers the keys and values of its whole row.
    """
    shards = layout.context

    def whole_row(x: Shaped[Array, " shard_tokens *rest"]) -> Shaped[Array, " row_tokens *rest"]:
        if shards == 1:
            return x
        chunks = lax.all_gather(x, "context").reshape(2 * shards, -1, *x.shape[1:])
        return jnp.concatenate([chunks[i] for i in np.argsort(row_order(2 * shards, shards))])

    def local(q: Array, k: Array, v: Array, visible_until: Array) -> Array:
        places = jnp.asarray(row_order(len(q) * shards, shards).reshape(shards, -1))[lax.axis_index("context")]
        return KERNELS[layout.platform].run(q, whole_row(k), whole_row(v), whole_row(visible_until), places, layout)

    heads = spec("tokens", "heads", None)
    return layout.per_device(local, (heads, heads, heads, spec("tokens")), heads)(q, k, v, visible_until)

"""Attention over packed rows, by the platform's kernel.

One integer per token describes the mask: key j of a row is visible to its queries j to `visible_until[j]`.
Queries are [tokens, heads, head_dim]; keys and values are [tokens, kv_heads, head_dim].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.kernels.blockwise import blockwise_attention
from jaxrl.kernels.flash import flash_attention
from jaxrl.kernels.splash import splash_attention
from jaxrl.parallel.sharding import Layout, row_order, spec

# Every kernel's blocks divide a context chunk of a multiple of this many tokens.
ALIGNMENT = 128


class Kernel(NamedTuple):
    name: str
    shares_prompts: bool
    # (one shard's queries, the row's keys, values and visible_until, the queries' places in the row, layout)
    run: Callable[..., jax.Array]


KERNELS = {
    "cpu": Kernel("blockwise", True, blockwise_attention),
    "gpu": Kernel("flash (Pallas on Triton)", True, flash_attention),
    "tpu": Kernel("splash", False, splash_attention),
}


def reference_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array) -> jax.Array:
    """One row in its natural order, with the whole mask."""
    index = jnp.arange(len(q))
    mask = (index <= index[:, None]) & (index[:, None] <= visible_until)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)), v)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, layout: Layout) -> jax.Array:
    """All rows, each laid out in `row_order`. A context shard keeps its queries and gathers the row's keys."""
    context = layout.context

    def whole_row(x: jax.Array) -> jax.Array:
        if context == 1:
            return x
        chunks = lax.all_gather(x, "context").reshape(2 * context, -1, *x.shape[1:])
        return jnp.concatenate([chunks[i] for i in np.argsort(row_order(2 * context, context))])

    def local(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array) -> jax.Array:
        places = jnp.asarray(row_order(len(q) * context, context).reshape(context, -1))[lax.axis_index("context")]
        return KERNELS[layout.platform].run(q, whole_row(k), whole_row(v), whole_row(visible_until), places, layout)

    heads = spec("tokens", "heads", None)
    return layout.per_device(local, (heads, heads, heads, spec("tokens")), heads)(q, k, v, visible_until)

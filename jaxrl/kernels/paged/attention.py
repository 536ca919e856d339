"""Writes new keys and values into their pages, and attends over the pages with the platform's kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged import gpu, tiled, tpu
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.parallel.sharding import Layout, spec


class PagedKernel(NamedTuple):
    """`write` and `attend` work on one device's arrays."""

    describe: Callable[[CacheSize, int, int, Layout], dict[str, CacheArray]]
    write: Callable[[LayerCache, Array, Array, PagedBatch], LayerCache]
    attend: Callable[[Array, LayerCache, int, PagedBatch, Layout], Array]


KERNELS = {
    "cpu": PagedKernel(tiled.describe, tiled.write, tiled.attend),
    "gpu": PagedKernel(tiled.describe, tiled.write, gpu.attend),
    "tpu": PagedKernel(tpu.describe, tpu.write, tpu.attend),
}


def reference_paged_attention(
    queries: Float[Array, "tokens heads dim"],
    key_pages: Float[Array, "kv_heads pages page_size dim"],
    value_pages: Float[Array, "kv_heads pages page_size dim"],
    page_tables: Int[Array, "tokens columns"],
    positions: Int[Array, " tokens"],
) -> Float[Array, "tokens heads dim"]:
    """Gathers all of each query's keys, and takes one softmax over those up to its position."""
    tokens, heads, dim = queries.shape

    def gathered(pages: Array) -> Array:
        return jnp.repeat(pages[:, page_tables], heads // len(pages), axis=0).reshape(heads, tokens, -1, dim)

    scores = jnp.einsum("thd,htkd->htk", queries, gathered(key_pages)) * dim**-0.5
    visible = jnp.arange(scores.shape[-1]) <= positions[:, None]
    return jnp.einsum("htk,htkd->thd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), gathered(value_pages))


def describe_pages(size: CacheSize, kv_heads: int, head_dim: int, layout: Layout) -> dict[str, CacheArray]:
    """One layer's keys and values, laid out as the platform's kernel reads them."""
    return KERNELS[layout.platform].describe(size, kv_heads, head_dim, layout)


def paged_attention(
    queries: Float[Array, "tokens heads dim"],
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"],
    cache: LayerCache,
    batch: PagedBatch,
    layout: Layout,
) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
    """Each device works on its own pages and heads, so the cache never moves. Padding's output is 0."""
    arrays = describe_pages(CacheSize(0, 0, 0), keys.shape[1], keys.shape[2], layout)
    stored = {name: spec(*array.axes) for name, array in arrays.items()}
    heads = spec("tokens", "heads", None)
    run = layout.per_device(partial(_on_device, layout), (heads, heads, heads, stored, spec("tokens")), (heads, stored))
    return run(queries, keys, values, cache, batch)


def _on_device(
    layout: Layout, queries: Array, keys: Array, values: Array, cache: LayerCache, batch: PagedBatch
) -> tuple[Array, LayerCache]:
    kernel = KERNELS[layout.platform]
    cache = kernel.write(cache, keys, values, batch)
    attended = kernel.attend(queries, cache, keys.shape[1], batch, layout)
    return jnp.where(batch.live[:, None, None], attended, 0).astype(queries.dtype), cache

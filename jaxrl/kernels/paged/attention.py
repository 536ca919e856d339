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
    """All but `describe` work on one device's arrays."""

    describe: Callable[[CacheSize, int, int, Layout], dict[str, CacheArray]]
    write: Callable[[LayerCache, Array, Array, PagedBatch], LayerCache]
    plan: Callable[..., tuple]  # works out what to read, once for all layers
    attend: Callable[..., Array]


KERNELS = {
    "cpu": PagedKernel(tiled.describe, tiled.write, tiled.plan, tiled.attend),
    "gpu": PagedKernel(tiled.describe, tiled.write, gpu.plan, gpu.attend),
    "tpu": PagedKernel(tpu.describe, tpu.write, tpu.plan, tpu.attend),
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


class PagedAttention:
    """The attention of one pass, for all layers whose caches are shaped like `example`.

    Each device works on its own pages and heads, so the cache never moves.
    """

    def __init__(self, batch: PagedBatch, example: LayerCache, layout: Layout) -> None:
        self._batch = batch
        self._layout = layout
        self._kernel = KERNELS[layout.platform]
        described = describe_pages(CacheSize(0, 0, 0), 1, 1, layout)
        self._stored = {name: spec(*array.axes) for name, array in described.items()}
        plan = partial(self._kernel.plan, layout=layout)
        self._plan = layout.per_device(plan, (spec("tokens"), self._stored), spec("tokens"))(batch, example)

    def __call__(
        self,
        queries: Float[Array, "tokens heads dim"],
        keys: Float[Array, "tokens kv_heads dim"],
        values: Float[Array, "tokens kv_heads dim"],
        cache: LayerCache,
    ) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
        """Returns one layer's output, which is 0 for padding, and its cache with the new keys and values."""
        heads = spec("tokens", "heads", None)
        inputs = (heads, heads, heads, self._stored, spec("tokens"), spec("tokens"))
        run = self._layout.per_device(self._on_device, inputs, (heads, self._stored))
        return run(queries, keys, values, cache, self._batch, self._plan)

    def _on_device(
        self, queries: Array, keys: Array, values: Array, cache: LayerCache, batch: PagedBatch, plan: tuple
    ) -> tuple[Array, LayerCache]:
        cache = self._kernel.write(cache, keys, values, batch)
        attended = self._kernel.attend(queries, cache, keys.shape[1], plan, self._layout)
        return jnp.where(batch.live[:, None, None], attended, 0).astype(queries.dtype), cache

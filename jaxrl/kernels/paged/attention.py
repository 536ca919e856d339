"""Writes new keys and values into their pages, and attends over the pages with the platform's kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged import gpu, tiled, tpu, tpu_rows
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch, Scoring, within_window
from jaxrl.kernels.splash_mask import LANES
from jaxrl.parallel.sharding import Layout, round_up, spec


class PagedKernel(NamedTuple):
    """All but `describe` work on one device's arrays."""

    describe: Callable[[CacheSize, int, int, Layout], dict[str, CacheArray]]
    write: Callable[..., LayerCache]
    plan: Callable[..., tuple]  # works out what to read, once for all layers
    attend: Callable[..., Array]


KERNELS = {
    "cpu": PagedKernel(tiled.describe, tiled.write, tiled.plan, tiled.attend),
    "gpu": PagedKernel(tiled.describe, tiled.write, gpu.plan, gpu.attend),
    "tpu": PagedKernel(tpu.describe, tpu.write, tpu.plan, tpu.attend),
}
# For layers with sinks or a latent cache.
WIDER_KERNELS = KERNELS | {"tpu": PagedKernel(tpu_rows.describe, tpu_rows.write, tpu_rows.plan, tpu_rows.attend)}


def reference_paged_attention(
    queries: Float[Array, "tokens heads dim"],
    key_pages: Float[Array, "kv_heads pages page_size dim"],
    value_pages: Float[Array, "kv_heads pages page_size value_dim"],
    page_tables: Int[Array, "tokens columns"],
    positions: Int[Array, " tokens"],
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads value_dim"]:
    """Gathers all of each query's keys, and takes one softmax over those that it sees."""
    tokens, heads, dim = queries.shape

    def gathered(pages: Array) -> Array:
        return jnp.repeat(pages[:, page_tables], heads // len(pages), axis=0).reshape(heads, tokens, -1, pages.shape[3])

    scores = jnp.einsum("thd,htkd->htk", queries, gathered(key_pages)) * (scale or dim**-0.5)
    behind = positions[:, None] - jnp.arange(scores.shape[-1])
    scores = jnp.where((behind >= 0) & (behind < (window or jnp.inf)), scores, -jnp.inf)
    log_z = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        log_z = jnp.logaddexp(log_z, sinks[:, None, None])
    return jnp.einsum("htk,htkd->thd", jnp.exp(scores - log_z), gathered(value_pages))


def describe_pages(
    size: CacheSize, kv_heads: int, head_dim: int, layout: Layout, *, window: int | None = None, sinks: bool = False
) -> dict[str, CacheArray]:
    """One layer's keys and values, laid out as the platform's kernel reads them."""
    if window and size.window_pages is not None:
        size = size._replace(pages=size.window_pages)
    arrays = (WIDER_KERNELS if sinks else KERNELS)[layout.platform].describe(size, kv_heads, head_dim, layout)
    return {name: replace(array, window=window) for name, array in arrays.items()}


def describe_latent_pages(size: CacheSize, width: int, layout: Layout) -> dict[str, CacheArray]:
    """One latent for each token. All heads read it, so each device of the tensor axis has a copy."""
    shape = (1, size.pages, size.page_size, round_up(width, LANES) if layout.platform == "tpu" else width)
    return {"latents": CacheArray(shape, (None, "pages", None, None), layout.stack_dtype)}


class PagedAttention:
    """The attention of one pass, for all layers that have this `window` and a cache shaped like `example`.

    Each device works on its own pages and heads, so the cache never moves. Outputs are 0 for padding. `scale` and
    `sinks` are as in `packed_attention`.
    """

    def __init__(self, batch: PagedBatch, example: LayerCache, layout: Layout, *, window: int | None = None) -> None:
        self._layout = layout
        self._window = window
        nothing = CacheSize(0, 0, 0)
        described = describe_pages(nothing, 1, 1, layout)
        self._kernel = KERNELS[layout.platform]
        if described.keys() != example.keys():
            described = describe_pages(nothing, 1, 1, layout, sinks=True) | describe_latent_pages(nothing, 1, layout)
            self._kernel = WIDER_KERNELS[layout.platform]
        self._stored = {name: spec(*described[name].axes) for name in example}

        def plan(batch: PagedBatch, example: LayerCache) -> tuple[PagedBatch, tuple]:
            if window:
                name, stored = next(iter(example.items()))
                batch = within_window(batch, window, stored.shape[described[name].axes.index("pages") + 1])
            return batch, self._kernel.plan(batch, example, window, layout)

        self._planned = layout.per_device(plan, (spec("tokens"), self._stored), spec("tokens"))(batch, example)

    def __call__(
        self,
        queries: Float[Array, "tokens heads dim"],
        keys: Float[Array, "tokens kv_heads dim"],
        values: Float[Array, "tokens kv_heads dim"],
        cache: LayerCache,
        *,
        scale: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], LayerCache]:
        """Returns one layer's output, and its cache with the new keys and values."""
        cache = self._write(cache, keys, values, "heads")
        return self.read(queries, cache, keys.shape[1], scale=scale, sinks=sinks), cache

    def read(
        self,
        queries: Float[Array, "tokens heads dim"],
        cache: LayerCache,
        kv_heads: int,
        *,
        scale: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Float[Array, "tokens heads dim"]:
        """Attends over a cache that has this pass's keys and values already, such as an earlier layer's."""
        dim = queries.shape[2]
        on_device = kv_heads // self._layout.shards("heads")
        return self._attend(queries, cache, Scoring(on_device, dim, scale or dim**-0.5, self._window, sinks))

    def latent(
        self,
        queries: Float[Array, "tokens heads width"],
        latents: Float[Array, "tokens width"],
        cache: LayerCache,
        *,
        value_dim: int,
        scale: float,
    ) -> tuple[Float[Array, "tokens heads {value_dim}"], LayerCache]:
        """As a call, where a latent is every head's key, and its first `value_dim` numbers are every head's value."""
        cache = self._write(cache, latents[:, None], None, None)
        return self._attend(queries, cache, Scoring(1, value_dim, scale, self._window, None)), cache

    def _write(self, cache: LayerCache, keys: Array, values: Array | None, head_axis: str | None) -> LayerCache:
        new = spec("tokens", head_axis, None)
        write = self._layout.per_device(self._kernel.write, (self._stored, new, new, spec("tokens")), self._stored)
        return write(cache, keys, values, self._planned[0])

    def _attend(self, queries: Array, cache: LayerCache, scoring: Scoring) -> Array:
        attend = partial(self._kernel.attend, layout=self._layout)

        def on_device(queries: Array, cache: LayerCache, sinks: Array | None, batch: PagedBatch, plan: tuple) -> Array:
            attended = attend(queries, cache, scoring._replace(sinks=sinks), plan)
            return jnp.where(batch.live[:, None, None], attended, 0).astype(queries.dtype)

        heads = spec("tokens", "heads", None)
        inputs = (heads, self._stored, spec("heads"), spec("tokens"), spec("tokens"))
        return self._layout.per_device(on_device, inputs, heads)(queries, cache, scoring.sinks, *self._planned)

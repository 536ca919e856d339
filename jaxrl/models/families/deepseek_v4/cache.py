"""DeepSeek-V4's history in the sampler's cache.

Compressed entries grow with a sequence, and lie in its pages. Its state is a few ring buffers: the window's keys,
and the tokens that each compressor's next entry will pool. Position p lies at p modulo a ring's length.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.entries import best_places, index_scores
from jaxrl.kernels.paged.rings import read_ring, write_ring
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch, page_to_write
from jaxrl.kernels.sparse import Entries, attend_groups
from jaxrl.models.families.deepseek_v4.architecture import AttentionSizes, Compression
from jaxrl.models.families.deepseek_v4.history import History
from jaxrl.parallel.sharding import Layout, Result, spec

_QUERIES_PER_TILE = 64  # each query gathers its own keys, so this bounds the scratch


def describe_layer(sizes: AttentionSizes, kind: str, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
    """The arrays that a layer of this kind keeps for the sampler."""

    def ring(length: int, width: int) -> CacheArray:
        return CacheArray((size.states, length, width), ("states", None, None), layout.dtype)

    arrays = {"window": ring(sizes.window, sizes.head_dim)}
    for compression in sizes.compressions(kind):
        entries = (size.pages, size.page_size // compression.ratio, compression.width)
        arrays[f"{compression.name}.tokens"] = ring(compression.span, compression.token_width)
        arrays[f"{compression.name}.entries"] = CacheArray(entries, ("pages", None, None), layout.dtype)
    return arrays


class CachedHistory(History):
    """Finds earlier tokens in prefill and decoding alike: in the batch, or else in their sequence's rings and pages."""

    def __init__(self, sizes: AttentionSizes, batch: PagedBatch, cache: LayerCache, layout: Layout) -> None:
        self.sizes = sizes
        self.batch = batch
        self.positions = batch.positions
        self.cache = dict(cache)
        self.layout = layout

    def blocks(
        self, compression: Compression, projected: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "entries span width"], Int[Array, " entries"]]:
        def on_device(batch: PagedBatch, ring: Array, projected: Array) -> tuple[Array, Array, Array]:
            ends, _ = _block_ends(batch, compression.ratio)
            starts = batch.positions[ends] + 1 - compression.ratio
            return read_ring(batch, ring, projected, ends), starts, write_ring(batch, ring, projected)

        name = f"{compression.name}.tokens"
        blocks, starts, self.cache[name] = self._by_shard(on_device)(self.cache[name], projected)
        return blocks, starts

    def entries(self, compression: Compression, new: Float[Array, "entries dim"]) -> Float[Array, "pages per_page dim"]:
        def on_device(batch: PagedBatch, pages: Array, new: Array) -> Array:
            ends, real = _block_ends(batch, compression.ratio)
            page_size = pages.shape[1] * compression.ratio
            page = jnp.where(real, page_to_write(batch, page_size, len(pages))[ends], len(pages))
            return pages.at[page, batch.positions[ends] % page_size // compression.ratio].set(new, mode="drop")

        name = f"{compression.name}.entries"
        self.cache[name] = self._by_shard(on_device)(self.cache[name], new)
        return self.cache[name]

    def select(
        self,
        queries: Float[Array, "tokens heads dim"],
        weights: Float[Array, "tokens heads"],
        keys: Float[Array, "pages per_page dim"],
    ) -> Int[Array, "tokens top_k"]:
        def on_device(batch: PagedBatch, queries: Array, weights: Array, pages: Array) -> Array:
            def tile(tokens: Array) -> Array:
                keys, visible = _all_entries(batch, pages, self.sizes.index.ratio, tokens)
                places = jnp.where(visible, jnp.arange(keys.shape[1]), -1)
                scores = index_scores(queries[tokens], weights[tokens], keys)
                return best_places(scores, places, self.sizes.index_top_k)[1]

            return _in_tiles(tile, len(queries))

        return self._by_shard(on_device)(queries, weights, keys)

    def attend(
        self,
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"],
        kv: Float[Array, "tokens dim"],
        entries: Entries | None,
    ) -> Float[Array, "tokens heads dim"]:
        pages, ratio, chosen = entries or (None, 0, None)

        def on_device(
            queries: Array,
            sinks: Array,
            batch: PagedBatch,
            ring: Array,
            kv: Array,
            pages: Array | None,
            chosen: Array | None,
        ) -> tuple[Array, Array]:
            def tile(tokens: Array) -> Array:
                behind = jnp.arange(self.sizes.window)[::-1]
                groups = [(read_ring(batch, ring, kv, tokens), behind <= batch.positions[tokens, None])]
                if pages is not None and chosen is not None:
                    groups.append(_chosen_entries(batch, pages, chosen[tokens], tokens))
                elif pages is not None:
                    groups.append(_all_entries(batch, pages, ratio, tokens))
                return attend_groups(queries[tokens], sinks, groups)

            return _in_tiles(tile, len(queries)), write_ring(batch, ring, kv)

        heads = spec("tokens", "heads", None)
        run = self.layout.per_device(on_device, (heads, spec("heads"), *[spec("tokens")] * 5), (heads, spec("tokens")))
        attended, self.cache["window"] = run(queries, sinks, self.batch, self.cache["window"], kv, pages, chosen)
        return attended

    def _by_shard(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Runs `function` on each data shard's part of the batch and of the other arguments."""
        return partial(self.layout.per_device(function, spec("tokens"), spec("tokens")), self.batch)


def _in_tiles(function: Callable[[Array], Array], tokens: int) -> Array:
    """Calls `function` on the numbers of a few tokens at a time, and joins the results."""
    results = lax.map(function, jnp.arange(tokens).reshape(-1, math.gcd(tokens, _QUERIES_PER_TILE)))
    return results.reshape(tokens, *results.shape[2:])


def _block_ends(batch: PagedBatch, ratio: int) -> tuple[Int[Array, " ends"], Bool[Array, " ends"]]:
    """The tokens that complete a block, padded to the most that there can be, and which of those are real."""
    completes = batch.live & ((batch.positions + 1) % ratio == 0)
    most = min(len(completes), len(completes) // ratio + len(batch.page_tables))
    (ends,) = jnp.nonzero(completes, size=most, fill_value=0)
    return ends, jnp.arange(most) < completes.sum()


def _all_entries(
    batch: PagedBatch, pages: Float[Array, "pages per_page width"], ratio: int, tokens: Int[Array, " some"]
) -> tuple[Float[Array, "some entries width"], Bool[Array, "some entries"]]:
    """The entries of each token's sequence, and whether it sees each."""
    entries = pages[batch.page_tables[batch.slots[tokens]]].reshape(len(tokens), -1, pages.shape[2])
    return entries, jnp.arange(entries.shape[1]) < (batch.positions[tokens, None] + 1) // ratio


def _chosen_entries(
    batch: PagedBatch,
    pages: Float[Array, "pages per_page width"],
    chosen: Int[Array, "some top_k"],
    tokens: Int[Array, " some"],
) -> tuple[Float[Array, "some top_k width"], Bool[Array, "some top_k"]]:
    """The entries that the indexer chose for each token, and which of them are not padding."""
    columns, offsets = jnp.divmod(jnp.maximum(chosen, 0), pages.shape[1])
    return pages[batch.page_tables[batch.slots[tokens, None], columns], offsets], chosen >= 0

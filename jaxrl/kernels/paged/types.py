"""How a paged cache is described, and how a batch of new tokens finds its place in it."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl.parallel.sharding import ArrayT, Axes

# One layer's arrays, by name.
LayerCache = dict[str, Array]


class CacheSize(NamedTuple):
    """Over all data shards."""

    pages: int
    page_size: int  # tokens
    states: int
    window_pages: int | None = None  # of windowed layers; None if those keep every page too


@dataclass(frozen=True)
class CacheArray:
    """Describes one array of a layer's cache.

    One of its axes is `pages`, for what grows with a sequence, such as keys and values; or `states`, for what has a
    fixed size for each sequence, such as a ring of recent tokens or a recurrent state.
    """

    shape: tuple[int, ...]
    axes: Axes
    dtype: DTypeLike
    window: int | None = None  # of a layer that reads only so many tokens back, and so can free its older pages


class Scoring(NamedTuple):
    """How one layer's queries weigh what is in its cache."""

    kv_heads: int
    value_dim: int
    scale: float
    window: int | None
    sinks: Float[Array, " heads"] | None


class PagedBatch(NamedTuple, Generic[ArrayT]):
    """The tokens that one pass adds to the cache. Each sequence has a slot, and its tokens are adjacent and in order.

    Every array is split over the data shards by its first axis. Slots, pages and states count from 0 in each shard.
    """

    tokens: Int[ArrayT, " tokens"]
    positions: Int[ArrayT, " tokens"]
    slots: Int[ArrayT, " tokens"]
    live: Bool[ArrayT, " tokens"]  # false for padding, which writes nothing
    page_tables: Int[ArrayT, "slots columns"]
    states: Int[ArrayT, " slots"]
    shared_pages: Int[ArrayT, " slots"] | None  # in decoding, how many of its first pages other sequences read too
    window_tables: Int[ArrayT, "slots columns"] | None = None  # as `page_tables`, but true only within the window

    @property
    def is_decoding(self) -> bool:
        """Then token i belongs to slot i."""
        return self.shared_pages is not None


def page_to_write(batch: PagedBatch[Array], page_size: int, pages: int) -> Int[Array, " tokens"]:
    """Each token's page. Padding gets one past the last, which a scatter drops."""
    return jnp.where(batch.live, batch.page_tables[batch.slots, batch.positions // page_size], pages)


def span_of_slots(batch: PagedBatch[Array]) -> tuple[Int[Array, " slots"], Int[Array, " slots"]]:
    """How many tokens each slot adds, and its length afterwards. Both are 0 for a slot with no live token."""
    nothing = jnp.zeros(len(batch.page_tables), jnp.int32)
    added = nothing.at[batch.slots].add(jnp.int32(batch.live))
    lengths = nothing.at[batch.slots].max(jnp.where(batch.live, batch.positions + 1, 0))
    return added, lengths


def within_window(batch: PagedBatch[Array], window: int, page_size: int) -> PagedBatch[Array]:
    """The batch as a windowed layer sees it: each sequence seems to begin at the first page that the pass reads.

    So no kernel's work grows with what lies before the window, even if it only masks that.
    """
    tables = batch.page_tables if batch.window_tables is None else batch.window_tables
    added, lengths = span_of_slots(batch)
    first = jnp.maximum(lengths - added - window + 1, 0) // page_size
    most_added = 1 if batch.is_decoding else len(batch.tokens)
    columns = jnp.arange(min(tables.shape[1], pages_touched(window - 1 + most_added, page_size)))
    return batch._replace(
        positions=jnp.where(batch.live, batch.positions - first[batch.slots] * page_size, 0),
        page_tables=jnp.take_along_axis(tables, first[:, None] + columns, axis=1, mode="clip"),
        shared_pages=None if batch.shared_pages is None else jnp.maximum(batch.shared_pages - first, 0),
        window_tables=None,
    )


def pages_touched(tokens: int, page_size: int) -> int:
    """The most pages that so many adjacent tokens can lie in."""
    return -(-(tokens - 1) // page_size) + 1

"""How a paged cache is described, and how a batch of new tokens finds its place in it."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxrl.parallel.sharding import ArrayT, Axes

# One layer's arrays, by name.
LayerCache = dict[str, Array]


class CacheSize(NamedTuple):
    """Over all data shards."""

    pages: int
    page_size: int  # tokens
    states: int


@dataclass(frozen=True)
class CacheArray:
    """Describes one array of a layer's cache.

    One of its axes is `pages`, for what grows with a sequence, such as keys and values; or `states`, for what has a
    fixed size for each sequence, such as a sliding window or a recurrent state.
    """

    shape: tuple[int, ...]
    axes: Axes
    dtype: DTypeLike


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

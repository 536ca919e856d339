"""Where a layer finds the tokens before a query. In training they are in the packed row; see also `cache.py`."""

from typing import Protocol

from jaxtyping import Array, Float, Int

from jaxrl.kernels.entries import gather_blocks, select_entries
from jaxrl.kernels.paged.types import LayerCache
from jaxrl.kernels.sparse import Entries, sparse_attention
from jaxrl.models.deepseek.config import Compression, Deepseek
from jaxrl.parallel.sharding import Layout


class History(Protocol):
    """The steps of one layer's attention that look at earlier tokens."""

    positions: Int[Array, " tokens"]
    cache: LayerCache | None  # as the steps so far have left it

    def blocks(
        self, compression: Compression, projected: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "entries span width"], Int[Array, " entries"]]:
        """The tokens that each new entry pools, and the position of its block."""

    def entries(self, compression: Compression, new: Float[Array, "entries width"]) -> Array:
        """All entries, given the new ones, in the form that `select` and `attend` take."""

    def select(
        self, queries: Float[Array, "tokens heads dim"], weights: Float[Array, "tokens heads"], keys: Array
    ) -> Int[Array, "tokens top_k"]:
        """The places of each query's best entries, then -1."""

    def attend(
        self,
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"],
        kv: Float[Array, "tokens dim"],
        entries: Entries | None,
    ) -> Float[Array, "tokens heads dim"]:
        """One softmax over the window, the entries and the sink."""


class Packed(History):
    def __init__(self, v4: Deepseek, positions: Array, layout: Layout) -> None:
        self.v4 = v4
        self.positions = positions
        self.layout = layout
        self.cache = None

    def blocks(self, compression: Compression, projected: Array) -> tuple[Array, Array]:
        return gather_blocks(projected, self.positions, compression.ratio, compression.span, self.layout)

    def entries(self, compression: Compression, new: Array) -> Array:
        return new

    def select(self, queries: Array, weights: Array, keys: Array) -> Array:
        v4 = self.v4
        return select_entries(queries, weights, keys, self.positions, v4.index.ratio, v4.index_top_k, self.layout)

    def attend(self, queries: Array, sinks: Array, kv: Array, entries: Entries | None) -> Array:
        return sparse_attention(queries, sinks, kv, self.positions, self.v4.window, entries, self.layout)

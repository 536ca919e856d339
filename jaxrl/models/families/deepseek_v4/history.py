"""Where a layer finds the tokens before a query. In training they are in the packed row; see also `cache.py`."""

from abc import ABC, abstractmethod

from jaxtyping import Array, Float, Int

from jaxrl.kernels.entries import gather_blocks, select_entries
from jaxrl.kernels.paged.types import LayerCache
from jaxrl.kernels.sparse import Entries, sparse_attention
from jaxrl.models.families.deepseek_v4.architecture import AttentionSizes, Compression
from jaxrl.parallel.sharding import Layout


class History(ABC):
    """The steps of one layer's attention that look at earlier tokens."""

    positions: Int[Array, " tokens"]
    cache: LayerCache  # as the steps so far have left it

    @abstractmethod
    def blocks(
        self, compression: Compression, projected: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "entries span width"], Int[Array, " entries"]]:
        """The tokens that each new entry pools, and the position of its block."""

    @abstractmethod
    def entries(self, compression: Compression, new: Float[Array, "entries width"]) -> Array:
        """All entries, given the new ones, in the form that `select` and `attend` take."""

    @abstractmethod
    def select(
        self, queries: Float[Array, "tokens heads dim"], weights: Float[Array, "tokens heads"], keys: Array
    ) -> Int[Array, "tokens top_k"]:
        """The places of each query's best entries, then -1."""

    @abstractmethod
    def attend(
        self,
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"],
        kv: Float[Array, "tokens dim"],
        entries: Entries | None,
    ) -> Float[Array, "tokens heads dim"]:
        """One softmax over the window, the entries and the sink."""


class PackedHistory(History):
    """Finds earlier tokens in the packed row itself."""

    def __init__(self, sizes: AttentionSizes, positions: Int[Array, " tokens"], layout: Layout) -> None:
        self.sizes = sizes
        self.positions = positions
        self.layout = layout
        self.cache = {}

    def blocks(
        self, compression: Compression, projected: Float[Array, "tokens width"]
    ) -> tuple[Float[Array, "entries span width"], Int[Array, " entries"]]:
        return gather_blocks(projected, self.positions, compression.ratio, compression.span, self.layout)

    def entries(self, compression: Compression, new: Float[Array, "entries dim"]) -> Float[Array, "entries dim"]:
        return new

    def select(
        self,
        queries: Float[Array, "tokens heads dim"],
        weights: Float[Array, "tokens heads"],
        keys: Float[Array, "entries dim"],
    ) -> Int[Array, "tokens top_k"]:
        sizes = self.sizes
        return select_entries(queries, weights, keys, self.positions, sizes.index.ratio, sizes.index_top_k, self.layout)

    def attend(
        self,
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"],
        kv: Float[Array, "tokens dim"],
        entries: Entries | None,
    ) -> Float[Array, "tokens heads dim"]:
        return sparse_attention(queries, sinks, kv, self.positions, self.sizes.window, entries, self.layout)

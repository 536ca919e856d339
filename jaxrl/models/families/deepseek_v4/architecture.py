"""DeepSeek-V4's architecture: what its `config.json` says beyond the sizes that every model has."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.models.architecture import Architecture

# The kinds of layer. Each attends to a sliding window, and the last two also to entries that pool blocks of tokens.
WINDOW = "sliding_attention"
CSA = "compressed_sparse_attention"  # to the best of many entries
HCA = "heavily_compressed_attention"  # to all of a few entries


class Compression(NamedTuple):
    """The sizes of one of a layer's compressors."""

    name: str
    kind: str  # of the layers that have it
    ratio: int  # tokens in a block; each block makes one entry
    width: int  # of an entry
    blocks: int  # that an entry pools: its own, or the one before as well

    @property
    def span(self) -> int:
        """The tokens that an entry pools."""
        return self.blocks * self.ratio

    @property
    def token_width(self) -> int:
        """What a token projects to: a value and a gate for each block that it is pooled into."""
        return 2 * self.blocks * self.width


@dataclass(frozen=True, kw_only=True)
class AttentionSizes:
    """What the attention of all layers has in common."""

    heads: int
    head_dim: int
    window: int
    query_rank: int
    groups: int  # of heads, in the output projection
    group_rank: int
    csa: Compression
    hca: Compression
    index: Compression  # makes the indexer's keys
    index_heads: int
    index_top_k: int  # entries that a query of a CSA layer attends to
    window_frequencies: tuple[float, ...]  # of the rotary embedding in layers with only a window
    compressed_frequencies: tuple[float, ...]  # in CSA and HCA layers
    kinds: tuple[str, ...]  # of each layer

    def layers_of(self, kind: str) -> tuple[int, ...]:
        return tuple(layer for layer, found in enumerate(self.kinds) if found == kind)

    def compressions(self, *kinds: str) -> list[Compression]:
        """The compressors that layers of these kinds have."""
        return [compression for compression in (self.csa, self.hca, self.index) if compression.kind in kinds]


@dataclass(frozen=True, kw_only=True)
class V4Architecture(Architecture):
    attention: AttentionSizes
    streams: int  # of the residual
    sinkhorn_rounds: int
    stream_eps: float

    @property
    def residual_width(self) -> int:
        return self.streams * self.width

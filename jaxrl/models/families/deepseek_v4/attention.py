"""DeepSeek-V4's attention layer, with its compressors and its indexer."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrl.kernels import sparse
from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache
from jaxrl.kernels.sparse import Entries
from jaxrl.models.architecture import Architecture, MixerSpec
from jaxrl.models.families.deepseek_v4.architecture import CSA, HCA, WINDOW, AttentionSizes, Compression
from jaxrl.models.families.deepseek_v4.cache import CachedHistory, describe_layer
from jaxrl.models.families.deepseek_v4.history import History, PackedHistory
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm, unit_rms
from jaxrl.models.parts.rotary import rotate_adjacent
from jaxrl.models.parts.weight import Matrix, frozen, param
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionSpec(MixerSpec):
    # Windows and blocks reach back by distance in the row, so a response must follow its own prompt.
    shares_prompts = False

    kind: str
    sizes: AttentionSizes

    def build(self, arch: Architecture) -> "Attention":
        return Attention(arch, self.sizes)

    def dimensions(self) -> Dimensions:
        return {
            "number of output groups": Dimension("heads", self.sizes.groups),
            "query rank": Dimension("embed", self.sizes.query_rank),
            "width of an output group": Dimension("embed", self.output_width // self.sizes.groups),
        }

    def describe_cache(self, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
        return describe_layer(self.sizes, self.kind, size, layout)

    @property
    def page_multiple(self) -> int:
        """A page holds whole blocks of every compressor."""
        return math.lcm(self.sizes.csa.ratio, self.sizes.hca.ratio)

    def kernel_name(self, platform: str) -> str:
        return sparse.NAME

    @property
    def query_width(self) -> int:
        return self.heads * self.sizes.head_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.sizes.head_dim

    @property
    def key_value_width(self) -> int:
        return 2 * self.sizes.head_dim

    def keys_seen(self, positions: Int[np.ndarray, " tokens"]) -> float:
        lengths = positions.astype(np.int64) + 1
        entries = 0
        if self.kind == CSA:
            entries = int(np.minimum(lengths // self.sizes.csa.ratio, self.sizes.index_top_k).sum())
        elif self.kind == HCA:
            entries = int((lengths // self.sizes.hca.ratio).sum())
        return super().keys_seen(positions) + entries

    def keys_scored(self, row_length: int, sequence_length: int, layout: Layout) -> float:
        return self.keys_seen(np.arange(sequence_length)) / sequence_length


def rotate(
    x: Float[Array, "tokens *heads dim"],
    positions: Int[Array, " tokens"],
    frequencies: Float[Array, " pairs"] | tuple[float, ...],
) -> Float[Array, "tokens *heads dim"]:
    """Rotates by a table that may depend on the traced layer, and at positions that may be those of blocks."""
    angles = positions.reshape(-1, *[1] * (x.ndim - 1)) * jnp.repeat(jnp.asarray(frequencies, jnp.float32), 2)
    return rotate_adjacent(x, (jnp.cos(angles), jnp.sin(angles)))


class Compressor(nnx.Module):
    """Pools each block of tokens into one entry, by a softmax over the tokens for each channel."""

    def __init__(self, arch: Architecture, sizes: AttentionSizes, compression: Compression) -> None:
        self.compression = compression
        self.frequencies = sizes.compressed_frequencies
        outputs = compression.blocks * compression.width
        self.wkv = Linear((outputs, arch.width), (None, "embed"))
        self.wgate = Linear((outputs, arch.width), (None, "embed"))
        # The gates' bias for each place in a block.
        self.ape = param((compression.ratio, outputs), None, None, precise=True, decayed=False)
        self.norm = RMSNorm(compression.width, arch.norm_eps)

    def __call__(
        self, x: Float[Array, "tokens width"], history: History, layout: Layout
    ) -> Float[Array, "*pages entries dim"]:
        """Returns all entries so far, as `history` holds them."""
        compression = self.compression
        projected = jnp.concatenate([self.wkv(x, layout), self.wgate(x, layout)], axis=1)
        blocks, starts = history.blocks(compression, projected)
        values, gates = jnp.split(blocks.astype(jnp.float32), 2, axis=2)
        gates += jnp.tile(self.ape.get_value(), (compression.blocks, 1))
        if compression.blocks == 2:
            # The first halves of the block before, if the document has one, and the second halves of its own.
            ratio = compression.ratio
            width = compression.width
            before = jnp.where(starts[:, None, None] > 0, gates[:, :ratio, :width], MASKED)
            gates = jnp.concatenate([before, gates[:, ratio:, width:]], axis=1)
            values = jnp.concatenate([values[:, :ratio, :width], values[:, ratio:, width:]], axis=1)
        pooled = self.norm((values * jax.nn.softmax(gates, axis=1)).sum(1))
        return history.entries(compression, rotate(pooled, starts, self.frequencies).astype(x.dtype))


class Indexer(nnx.Module):
    """Picks each query's entries. The choice has no gradient, so these weights are never trained."""

    def __init__(self, arch: Architecture, sizes: AttentionSizes) -> None:
        self.sizes = sizes
        self.compressor = Compressor(arch, sizes, sizes.index)
        self.wq_b = Linear((sizes.index_heads * sizes.index.width, sizes.query_rank), (None, "embed"))
        self.weights_proj = Linear((sizes.index_heads, arch.width), (None, "embed"))

    def __call__(
        self, x: Float[Array, "tokens width"], latent: Float[Array, "tokens rank"], history: History, layout: Layout
    ) -> Int[Array, "tokens top_k"]:
        x, latent = lax.stop_gradient((x, latent))
        queries = self.wq_b(latent, layout).reshape(len(x), self.sizes.index_heads, -1)
        queries = rotate(queries, history.positions, self.sizes.compressed_frequencies)
        head_weights = self.weights_proj(x, layout)
        keys = self.compressor(x, history, layout)
        return history.select(*lax.stop_gradient((queries, head_weights, keys)))


class Attention(nnx.Module):
    """Attention with one shared head that is both key and value, over a window and compressed entries.

    It has the parts of every kind of layer, so that one scan runs all layers and each takes its own branch.
    """

    def __init__(self, arch: Architecture, sizes: AttentionSizes) -> None:
        self.sizes = sizes
        self.norm_eps = arch.norm_eps
        query_width = sizes.heads * sizes.head_dim
        grouped_width = sizes.groups * sizes.group_rank
        self.wq_a = Linear((sizes.query_rank, arch.width), (None, "embed"))
        self.q_norm = RMSNorm(sizes.query_rank, arch.norm_eps)
        self.wq_b = Linear((query_width, sizes.query_rank), ("heads", "embed"))
        self.wkv = Linear((sizes.head_dim, arch.width), (None, "embed"))
        self.kv_norm = RMSNorm(sizes.head_dim, arch.norm_eps)
        self.attn_sink = param((sizes.heads,), "heads", precise=True, decayed=False)
        self.wo_a = Matrix((grouped_width, query_width // sizes.groups), "heads", "embed")
        self.wo_b = Linear((arch.width, grouped_width), ("embed", "heads"))
        if CSA in sizes.kinds:
            self.csa = Compressor(arch, sizes, sizes.csa)
            self.indexer = frozen(Indexer(arch, sizes))
        if HCA in sizes.kinds:
            self.hca = Compressor(arch, sizes, sizes.hca)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        sizes = self.sizes
        layout = call.layout
        positions = call.inputs.positions
        layer = call.number
        by_layer = [
            sizes.window_frequencies if kind == WINDOW else sizes.compressed_frequencies for kind in sizes.kinds
        ]
        frequencies = jnp.asarray(by_layer, jnp.float32)[layer]
        latent = self.q_norm(self.wq_a(x, layout))
        queries = self.wq_b(latent, layout).reshape(len(x), sizes.heads, -1)
        queries = rotate(unit_rms(queries, self.norm_eps).astype(queries.dtype), positions, frequencies)
        kv = rotate(self.kv_norm(self.wkv(x, layout)), positions, frequencies)

        def attend(kind: str) -> tuple[Array, LayerCache]:
            history: History
            if call.inputs.batch is None:
                history = PackedHistory(sizes, positions, layout)
            else:
                history = CachedHistory(sizes, call.inputs.batch, call.cache, layout)
            entries = None
            if kind == CSA:
                keys = self.csa(x, history, layout)
                entries = Entries(keys, sizes.csa.ratio, chosen=self.indexer(x, latent, history, layout))
            elif kind == HCA:
                entries = Entries(self.hca(x, history, layout), sizes.hca.ratio)
            return history.attend(queries, self.attn_sink.get_value(), kv, entries), history.cache

        if isinstance(layer, int):
            attended, call.cache = attend(sizes.kinds[layer])
        else:
            kinds, branches = np.unique(sizes.kinds, return_inverse=True)
            attended, _ = lax.switch(jnp.asarray(branches)[layer], [partial(attend, kind) for kind in kinds])
        # Values are the rotated keys, so rotating back leaves only their distance from the query.
        attended = rotate(checkpoint_name(attended, "attention"), -positions, frequencies)
        attended = attended.reshape(len(x), sizes.groups, -1)
        wo_a = layout.fetch(self.wo_a(), self.wo_a.axes).reshape(sizes.groups, sizes.group_rank, -1)
        grouped = jnp.einsum("tgi,goi->tgo", attended, wo_a).reshape(len(x), -1)
        return self.wo_b(layout.constrain(grouped, "tokens", "heads"), layout)

"""DeepSeek-V4's attention layer, with its compressors and its indexer."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.paged.types import LayerCache
from jaxrl.kernels.sparse import Entries
from jaxrl.models.families.deepseek_v4.architecture import CSA, HCA, WINDOW, Compression, V4Architecture
from jaxrl.models.families.deepseek_v4.history import History
from jaxrl.models.family import LayerNumber
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm, unit_rms
from jaxrl.models.parts.weight import Matrix, frozen, param
from jaxrl.parallel.sharding import Layout


def rotate(
    x: Float[Array, "tokens *heads dim"],
    positions: Int[Array, " tokens"],
    frequencies: Float[Array, " pairs"] | tuple[float, ...],
) -> Float[Array, "tokens *heads dim"]:
    """V4's rotary embedding. It rotates only the last channels, in adjacent pairs."""
    angles = positions.reshape(-1, *[1] * (x.ndim - 1)) * jnp.repeat(jnp.asarray(frequencies, jnp.float32), 2)
    plain, rotary = jnp.split(x, [x.shape[-1] - angles.shape[-1]], axis=-1)
    # Rolled, because a TPU would pad an axis of pairs from 2 to 128.
    partner = jnp.where(np.arange(angles.shape[-1]) % 2, jnp.roll(rotary, 1, -1), -jnp.roll(rotary, -1, -1))
    rotated = rotary * jnp.cos(angles) + partner * jnp.sin(angles)
    return jnp.concatenate([plain, rotated.astype(x.dtype)], axis=-1)


class Compressor(nnx.Module):
    """Pools each block of tokens into one entry, by a softmax over the tokens for each channel."""

    def __init__(self, arch: V4Architecture, compression: Compression) -> None:
        self.compression = compression
        self.frequencies = arch.compressed_frequencies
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

    def __init__(self, arch: V4Architecture) -> None:
        self.arch = arch
        self.compressor = Compressor(arch, arch.index)
        self.wq_b = Linear((arch.index_heads * arch.index.width, arch.query_rank), (None, "embed"))
        self.weights_proj = Linear((arch.index_heads, arch.width), (None, "embed"))

    def __call__(
        self, x: Float[Array, "tokens width"], latent: Float[Array, "tokens rank"], history: History, layout: Layout
    ) -> Int[Array, "tokens top_k"]:
        x, latent = lax.stop_gradient((x, latent))
        queries = self.wq_b(latent, layout).reshape(len(x), self.arch.index_heads, -1)
        queries = rotate(queries, history.positions, self.arch.compressed_frequencies)
        head_weights = self.weights_proj(x, layout)
        keys = self.compressor(x, history, layout)
        return history.select(*lax.stop_gradient((queries, head_weights, keys)))


class Attention(nnx.Module):
    """Attention with one shared head that is both key and value, over a window and compressed entries.

    It has the parts of every kind of layer, so that one scan runs all layers and each takes its own branch.
    """

    def __init__(self, arch: V4Architecture) -> None:
        self.arch = arch
        query_width = arch.heads * arch.head_dim
        grouped_width = arch.groups * arch.group_rank
        self.wq_a = Linear((arch.query_rank, arch.width), (None, "embed"))
        self.q_norm = RMSNorm(arch.query_rank, arch.norm_eps)
        self.wq_b = Linear((query_width, arch.query_rank), ("heads", "embed"))
        self.wkv = Linear((arch.head_dim, arch.width), (None, "embed"))
        self.kv_norm = RMSNorm(arch.head_dim, arch.norm_eps)
        self.attn_sink = param((arch.heads,), "heads", precise=True, decayed=False)
        self.wo_a = Matrix((grouped_width, query_width // arch.groups), "heads", "embed")
        self.wo_b = Linear((arch.width, grouped_width), ("embed", "heads"))
        if CSA in arch.kinds:
            self.csa = Compressor(arch, arch.csa)
            self.indexer = frozen(Indexer(arch))
        if HCA in arch.kinds:
            self.hca = Compressor(arch, arch.hca)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        positions: Int[Array, " tokens"],
        layer: LayerNumber,
        new_history: Callable[[], History],
        layout: Layout,
    ) -> tuple[Float[Array, "tokens width"], LayerCache | None]:
        arch = self.arch
        by_layer = [arch.rope_frequencies if kind == WINDOW else arch.compressed_frequencies for kind in arch.kinds]
        frequencies = jnp.asarray(by_layer, jnp.float32)[layer]
        latent = self.q_norm(self.wq_a(x, layout))
        queries = self.wq_b(latent, layout).reshape(len(x), arch.heads, -1)
        queries = rotate(unit_rms(queries, arch.norm_eps).astype(queries.dtype), positions, frequencies)
        kv = rotate(self.kv_norm(self.wkv(x, layout)), positions, frequencies)

        def attend(kind: str) -> tuple[Array, LayerCache | None]:
            history = new_history()
            entries = None
            if kind == CSA:
                keys = self.csa(x, history, layout)
                entries = Entries(keys, arch.csa.ratio, chosen=self.indexer(x, latent, history, layout))
            elif kind == HCA:
                entries = Entries(self.hca(x, history, layout), arch.hca.ratio)
            return history.attend(queries, self.attn_sink.get_value(), kv, entries), history.cache

        if isinstance(layer, int):
            attended, cache = attend(arch.kinds[layer])
        else:
            kinds, branches = np.unique(arch.kinds, return_inverse=True)
            attended, cache = lax.switch(jnp.asarray(branches)[layer], [partial(attend, kind) for kind in kinds])
        # Values are the rotated keys, so rotating back leaves only their distance from the query.
        attended = rotate(checkpoint_name(attended, "attention"), -positions, frequencies)
        attended = attended.reshape(len(x), arch.groups, -1)
        wo_a = layout.fetch(self.wo_a(), self.wo_a.axes).reshape(arch.groups, arch.group_rank, -1)
        grouped = jnp.einsum("tgi,goi->tgo", attended, wo_a).reshape(len(x), -1)
        return self.wo_b(layout.constrain(grouped, "tokens", "heads"), layout), cache

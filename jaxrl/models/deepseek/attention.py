"""DeepSeek-V4's attention layer, with its compressors and its indexer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.paged.types import LayerCache
from jaxrl.kernels.sparse import Entries
from jaxrl.models.architecture import Architecture
from jaxrl.models.deepseek.config import CSA, HCA, WINDOW, Compression, Deepseek
from jaxrl.models.deepseek.history import History
from jaxrl.models.layers import Linear, Lora, Matrix, RMSNorm, param, unit_rms
from jaxrl.parallel.sharding import Layout


def rotate(x: jax.Array, positions: jax.Array, frequencies: Any) -> jax.Array:
    """Turns adjacent pairs of the last channels of [tokens, ..., width]."""
    angles = positions.reshape(-1, *[1] * (x.ndim - 1)) * jnp.repeat(jnp.asarray(frequencies, jnp.float32), 2)
    still, turned = jnp.split(x, [x.shape[-1] - angles.shape[-1]], axis=-1)
    # Rolled, because a TPU would pad an axis of pairs from 2 to 128.
    partner = jnp.where(np.arange(angles.shape[-1]) % 2, jnp.roll(turned, 1, -1), -jnp.roll(turned, -1, -1))
    return jnp.concatenate([still, (turned * jnp.cos(angles) + partner * jnp.sin(angles)).astype(x.dtype)], axis=-1)


class Compressor(nnx.Module):
    """Pools each block of tokens into one entry, by a softmax over the tokens for each channel."""

    def __init__(self, arch: Architecture, v4: Deepseek, compression: Compression, lora: Lora) -> None:
        self.compression, self.frequencies = compression, v4.compressed_frequencies
        wide = compression.blocks * compression.width
        self.wkv = Linear((wide, arch.width), (None, "embed"), lora, bias=False)
        self.wgate = Linear((wide, arch.width), (None, "embed"), lora, bias=False)
        self.ape = param((compression.ratio, wide), None, None, precise=True, decayed=False)
        self.norm = RMSNorm(compression.width, arch.norm_eps)

    def __call__(self, x: jax.Array, history: History, layout: Layout) -> jax.Array:
        compression = self.compression
        projected = jnp.concatenate([self.wkv(x, layout), self.wgate(x, layout)], axis=1)
        blocks, starts = history.blocks(compression, projected)
        values, gates = jnp.split(blocks.astype(jnp.float32), 2, axis=2)
        gates += jnp.tile(self.ape.get_value(), (compression.blocks, 1))
        if compression.blocks == 2:
            # The first halves of the block before, if the document has one, and the second halves of its own.
            ratio, width = compression.ratio, compression.width
            before = jnp.where(starts[:, None, None] > 0, gates[:, :ratio, :width], MASKED)
            gates = jnp.concatenate([before, gates[:, ratio:, width:]], axis=1)
            values = jnp.concatenate([values[:, :ratio, :width], values[:, ratio:, width:]], axis=1)
        pooled = self.norm((values * jax.nn.softmax(gates, axis=1)).sum(1))
        return history.entries(compression, rotate(pooled, starts, self.frequencies).astype(x.dtype))


class Indexer(nnx.Module):
    """Picks each query's entries. The choice has no gradient, so these weights are never trained."""

    def __init__(self, arch: Architecture, v4: Deepseek) -> None:
        self.v4 = v4
        self.compressor = Compressor(arch, v4, v4.index, Lora())
        self.wq_b = Linear((v4.index_heads * v4.index.width, v4.query_rank), (None, "embed"), Lora(), bias=False)
        self.weights_proj = Linear((v4.index_heads, arch.width), (None, "embed"), Lora(), bias=False)

    def __call__(self, x: jax.Array, latent: jax.Array, history: History, layout: Layout) -> jax.Array:
        x, latent = lax.stop_gradient((x, latent))
        q = self.wq_b(latent, layout).reshape(len(x), self.v4.index_heads, -1)
        q = rotate(q, history.positions, self.v4.compressed_frequencies)
        inputs = (q, self.weights_proj(x, layout), self.compressor(x, history, layout))
        return history.select(*lax.stop_gradient(inputs))


class Attention(nnx.Module):
    """Has the parts of every kind of layer, so that one scan runs all layers and each takes its own branch."""

    def __init__(self, arch: Architecture, v4: Deepseek, lora: Lora) -> None:
        self.arch, self.v4 = arch, v4
        queries, grouped = arch.heads * arch.head_dim, v4.groups * v4.group_rank
        self.wq_a = Linear((v4.query_rank, arch.width), (None, "embed"), lora, bias=False)
        self.q_norm = RMSNorm(v4.query_rank, arch.norm_eps)
        self.wq_b = Linear((queries, v4.query_rank), ("heads", "embed"), lora, bias=False)
        self.wkv = Linear((arch.head_dim, arch.width), (None, "embed"), lora, bias=False)
        self.kv_norm = RMSNorm(arch.head_dim, arch.norm_eps)
        self.attn_sink = param((arch.heads,), "heads", precise=True, decayed=False)
        self.wo_a = Matrix((grouped, queries // v4.groups), "heads", "embed")
        self.wo_b = Linear((arch.width, grouped), ("embed", "heads"), lora, bias=False)
        if CSA in v4.kinds:
            self.csa = Compressor(arch, v4, v4.csa, lora)
            self.indexer = Indexer(arch, v4)
        if HCA in v4.kinds:
            self.hca = Compressor(arch, v4, v4.hca, lora)

    def __call__(
        self, x: jax.Array, positions: jax.Array, layer: Any, new_history: Callable[[], History], layout: Layout
    ) -> tuple[jax.Array, LayerCache | None]:
        """`layer` is traced in a scan, and a plain number when decoding."""
        arch, v4 = self.arch, self.v4
        by_layer = [arch.rope_frequencies if kind == WINDOW else v4.compressed_frequencies for kind in v4.kinds]
        frequencies = jnp.asarray(by_layer, jnp.float32)[layer]
        latent = self.q_norm(self.wq_a(x, layout))
        q = self.wq_b(latent, layout).reshape(len(x), arch.heads, -1)
        q = rotate(unit_rms(q, arch.norm_eps).astype(q.dtype), positions, frequencies)
        kv = rotate(self.kv_norm(self.wkv(x, layout)), positions, frequencies)

        def attend(kind: str) -> tuple[jax.Array, LayerCache | None]:
            history, entries = new_history(), None
            if kind == CSA:
                entries = Entries(self.csa(x, history, layout), v4.csa.ratio, self.indexer(x, latent, history, layout))
            if kind == HCA:
                entries = Entries(self.hca(x, history, layout), v4.hca.ratio)
            return history.attend(q, self.attn_sink.get_value(), kv, entries), history.cache

        if isinstance(layer, int):
            out, kept = attend(v4.kinds[layer])
        else:
            kinds, branches = np.unique(v4.kinds, return_inverse=True)
            out, kept = lax.switch(jnp.asarray(branches)[layer], [partial(attend, kind) for kind in kinds])
        # Values are the rotated keys, so turning back leaves only their distance from the query.
        out = rotate(checkpoint_name(out, "attention"), -positions, frequencies).reshape(len(x), v4.groups, -1)
        wo_a = layout.fetch(self.wo_a(), self.wo_a.axes).reshape(v4.groups, v4.group_rank, -1)
        grouped = jnp.einsum("tgi,goi->tgo", out, wo_a).reshape(len(x), -1)
        return self.wo_b(layout.constrain(grouped, "tokens", "heads"), layout), kept

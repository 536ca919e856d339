"""The layer of Llama and Qwen, and how `Transformer` runs it."""

from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxrl.kernels.attention import KERNELS, packed_attention
from jaxrl.kernels.fusion import computed_once
from jaxrl.kernels.paged.attention import PagedAttention, describe_pages
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.family import Family, RunLayer
from jaxrl.models.layers import MLP, Attend, Attention, Lora, Matrix, RMSNorm, Rotation, Weight, rotation
from jaxrl.models.moe import MixtureOfExperts
from jaxrl.parallel.sharding import Layout, row_order


class Block(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora) -> None:
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = Attention(arch, lora)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp: Any = MixtureOfExperts(arch) if arch.experts else MLP(arch, lora)

    def __call__(
        self, x: jax.Array, by: Rotation, attend: Attend, routes: Any, layout: Layout
    ) -> tuple[jax.Array, Any, Any]:
        attended, kept = self.self_attn(self.input_layernorm(x), by, attend, layout)
        x = x + attended
        mixed, routes = self.mlp(self.post_attention_layernorm(x), routes, layout)
        return layout.constrain(x + mixed, "tokens", None), kept, routes


class Ends(nnx.Module):
    """What comes before and after the layers."""

    def __init__(self, arch: Architecture) -> None:
        self.tied = arch.tied
        self.embed_tokens = Matrix((arch.vocab, arch.width), "vocab", "embed")
        self.norm = RMSNorm(arch.width, arch.norm_eps)
        if not arch.tied:
            self.lm_head = Matrix((arch.vocab, arch.width), "vocab", "embed")

    def embed(self, tokens: jax.Array, layout: Layout) -> jax.Array:
        if layout.decoding:
            return layout.constrain(self.embed_tokens()[tokens].astype(layout.dtype), "tokens", None)
        # Each device looks up all tokens in its own columns and trades those, so the table is never gathered.
        columns = layout.constrain(self.embed_tokens()[layout.constrain(tokens, "copies")], "copies", "embed")
        return layout.constrain(columns.astype(layout.dtype), "tokens", None)

    def finish(self, x: jax.Array, layout: Layout) -> jax.Array:
        """The head's input, from the last layer's output."""
        return self.norm(x)

    def head(self) -> jax.Array:
        return self.embed_tokens() if self.tied else self.lm_head()


class Standard(Family):
    def __init__(self, arch: Architecture, layout: Layout) -> None:
        self.arch, self.layout = arch, layout
        self.attention_kernel, self.shares_prompts, _ = KERNELS[layout.platform]

    def ends(self) -> Ends:
        return Ends(self.arch)

    def block(self, lora: Lora) -> Block:
        return Block(self.arch, lora)

    def describe(self, name: str, weight: Weight) -> Weight:
        return weight

    def row_order(self, row_length: int) -> np.ndarray:
        return row_order(row_length, self.layout.context)

    def keys_seen(self, positions: np.ndarray) -> float:
        return float((positions + 1).sum(dtype=np.int64))

    def packed(self, tokens: jax.Array, positions: jax.Array, visible_until: jax.Array) -> RunLayer:
        by = rotation(self.arch, positions)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
            return packed_attention(q, k, v, visible_until, self.layout), None

        return lambda block, x, _, routes: block(x, by, attend, routes, self.layout)

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        return [describe_pages(size, self.arch.kv_heads, self.arch.head_dim, self.layout)] * self.arch.layers

    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer:
        by = computed_once(rotation(self.arch, batch.positions), self.layout)
        attend = PagedAttention(batch, cache[0], self.layout)
        # The compiler inlines it. Jitting only saves tracing every layer.
        run = jax.jit(lambda block, x, own, routes: block(x, by, partial(attend, cache=own), routes, self.layout))
        return lambda block, x, layer, routes: run(block, x, cache[layer], routes)

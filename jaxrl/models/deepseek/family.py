"""DeepSeek-V4's layer, and how `Transformer` runs it."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrl.kernels import sparse
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models import standard
from jaxrl.models.architecture import Architecture
from jaxrl.models.deepseek import history
from jaxrl.models.deepseek.attention import Attention
from jaxrl.models.deepseek.cache import Cached, describe_layer
from jaxrl.models.deepseek.config import CSA, HCA, Deepseek
from jaxrl.models.deepseek.moe import MixtureOfExperts
from jaxrl.models.deepseek.names import native_name
from jaxrl.models.deepseek.streams import HyperConnection, Merge
from jaxrl.models.family import Family, RunLayer
from jaxrl.models.layers import Lora, RMSNorm, Weight
from jaxrl.parallel.sharding import Layout


class Block(nnx.Module):
    def __init__(self, arch: Architecture, v4: Deepseek, lora: Lora) -> None:
        self.attn_hc = HyperConnection(arch, v4)
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = Attention(arch, v4, lora)
        self.ffn_hc = HyperConnection(arch, v4)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = MixtureOfExperts(arch, v4, lora)

    def __call__(
        self,
        streams: jax.Array,
        tokens: jax.Array,
        positions: jax.Array,
        layer: Any,
        new_history: Callable[[], history.History],
        routes: Any,
        layout: Layout,
    ) -> tuple[jax.Array, Any, Any]:
        x, gates = self.attn_hc(streams, layout)
        attended, kept = self.self_attn(self.input_layernorm(x), positions, layer, new_history, layout)
        streams = self.attn_hc.add(streams, attended, gates, layout)
        x, gates = self.ffn_hc(streams, layout)
        mixed, routes = self.mlp(self.post_attention_layernorm(x), tokens, layer, routes, layout)
        return self.ffn_hc.add(streams, mixed, gates, layout), kept, routes


class Ends(standard.Ends):
    def __init__(self, arch: Architecture, v4: Deepseek) -> None:
        super().__init__(arch)
        self.streams = v4.streams
        self.hc_head = Merge(arch, v4, (v4.streams,))

    def embed(self, tokens: jax.Array, layout: Layout) -> jax.Array:
        x = super().embed(tokens, layout)
        return layout.constrain(jnp.broadcast_to(x, (self.streams, *x.shape)), None, "tokens", None)

    def finish(self, x: jax.Array, layout: Layout) -> jax.Array:
        """In float32, which the head then computes in."""
        return self.norm(self.hc_head(x, layout)[0].astype(jnp.float32))


class DeepseekV4(Family):
    def __init__(self, arch: Architecture, v4: Deepseek, layout: Layout) -> None:
        self.arch, self.v4, self.layout = arch, v4, layout
        # Windows and blocks reach back by distance in the row, so a response must follow its own prompt.
        self.attention_kernel, self.shares_prompts = sparse.NAME, False
        self.page_multiple = math.lcm(v4.csa.ratio, v4.hca.ratio)

    def ends(self) -> Ends:
        return Ends(self.arch, self.v4)

    def block(self, lora: Lora) -> Block:
        return Block(self.arch, self.v4, lora)

    def describe(self, name: str, weight: Weight) -> Weight:
        traits: dict[str, Any] = {"stored": native_name(name)}
        for compression in self.v4.compressions(*self.v4.kinds):
            if f".{compression.name}." in name:
                traits |= {"layers": self.v4.layers_of(compression.kind), "trained": compression != self.v4.index}
        if name == "lm_head.weight":
            traits["precise"] = True
        return dataclasses.replace(weight, **traits)

    def row_order(self, row_length: int) -> np.ndarray:
        return np.arange(row_length)

    def keys_seen(self, positions: np.ndarray) -> float:
        v4, tokens = self.v4, positions.astype(np.int64) + 1
        entries = {CSA: np.minimum(tokens // v4.csa.ratio, v4.index_top_k).sum(), HCA: (tokens // v4.hca.ratio).sum()}
        return float(np.minimum(tokens, v4.window).sum() + np.mean([entries.get(kind, 0) for kind in v4.kinds]))

    def packed(self, tokens: jax.Array, positions: jax.Array, visible_until: jax.Array) -> RunLayer:
        row = partial(history.Packed, self.v4, positions, self.layout)
        return lambda block, x, layer, routes: block(x, tokens, positions, layer, row, routes, self.layout)

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        return [describe_layer(self.v4, kind, size, self.arch.head_dim, self.layout) for kind in self.v4.kinds]

    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer:
        def run(block: Block, x: jax.Array, layer: int, routes: None) -> tuple[jax.Array, Any, Any]:
            cached = partial(Cached, self.v4, batch, cache[layer], self.layout)
            return block(x, batch.tokens, batch.positions, layer, cached, routes, self.layout)

        return run

"""The pre-norm decoder that Llama and Qwen share. Their own files say how they depart from it."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.kernels import splash
from jaxrl.kernels.attention import KERNELS, packed_attention
from jaxrl.kernels.fusion import computed_once
from jaxrl.kernels.paged.attention import PagedAttention, describe_pages
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.family import Family, LayerOutput, RunLayer
from jaxrl.models.parts.attention import Attend, Attention
from jaxrl.models.parts.feed_forward import MLP
from jaxrl.models.parts.moe import MixtureOfExperts, Routes
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.models.parts.rotary import Rotation, read_rope, rotation_at
from jaxrl.parallel.sharding import Layout, row_order

if TYPE_CHECKING:
    import transformers


class Block(nnx.Module):
    """One layer: attention, and then an MLP or a mixture of experts."""

    def __init__(self, arch: Architecture) -> None:
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp: MixtureOfExperts | MLP = MixtureOfExperts(arch) if arch.experts else MLP(arch)

    def __call__(
        self, x: Float[Array, "tokens width"], rotation: Rotation, attend: Attend, routes: Routes | None, layout: Layout
    ) -> LayerOutput:
        attended, cache = self.self_attn(self.input_layernorm(x), rotation, attend, layout)
        x = x + attended
        normed = self.post_attention_layernorm(x)
        if isinstance(self.mlp, MixtureOfExperts):
            output, routes = self.mlp(normed, routes, layout)
        else:
            output = self.mlp(normed, layout)
            routes = None
        return layout.constrain(x + output, "tokens", None), cache, routes


class Standard(Family[Block]):
    """Full causal attention with a rotary embedding, and a SwiGLU feed-forward layer."""

    shares_prompts = True

    def __init__(self, arch: Architecture, layout: Layout) -> None:
        super().__init__(arch, layout)
        self.attention_kernel = KERNELS[layout.platform].name

    @classmethod
    def unsupported_features(cls, hf: "transformers.PreTrainedConfig") -> dict[str, bool]:
        return {
            f"the activation {hf.hidden_act!r}": hf.hidden_act != "silu",
            "quantised weights": bool(getattr(hf, "quantization_config", None)),
            "sliding-window attention": "sliding_attention" in (getattr(hf, "layer_types", None) or ()),
            "a partial rotary embedding": hf.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0,
        }

    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        """Reads a dense model with no biases."""
        head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
        rope = read_rope(hf.rope_parameters, head_dim, hf.max_position_embeddings)
        return Architecture(
            family=hf.model_type,
            vocab=hf.vocab_size,
            width=hf.hidden_size,
            layers=hf.num_hidden_layers,
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=head_dim,
            mlp_width=hf.intermediate_size,
            norm_eps=hf.rms_norm_eps,
            tied=hf.tie_word_embeddings,
            rope_frequencies=rope.frequencies,
            max_positions=rope.max_positions,
            rope_gain=rope.gain,
        )

    def block(self) -> Block:
        return Block(self.arch)

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        return row_order(row_length, self.layout.context)

    def packed(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], visible_until: Int[Array, " tokens"]
    ) -> RunLayer[Block]:
        rotation = rotation_at(self.arch, positions)

        def attend(queries: Array, keys: Array, values: Array) -> tuple[Array, None]:
            return packed_attention(queries, keys, values, visible_until, self.layout), None

        return lambda block, x, _, routes: block(x, rotation, attend, routes, self.layout)

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        return [describe_pages(size, self.arch.kv_heads, self.arch.head_dim, self.layout)] * self.arch.layers

    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer[Block]:
        rotation = computed_once(rotation_at(self.arch, batch.positions), self.layout)
        attend = PagedAttention(batch, cache[0], self.layout)
        # The compiler inlines it. Jitting only saves tracing every layer.
        run = jax.jit(lambda block, x, own, routes: block(x, rotation, partial(attend, cache=own), routes, self.layout))
        return lambda block, x, layer, routes: run(block, x, cache[layer], routes)

    def keys_seen(self, positions: Int[np.ndarray, " tokens"]) -> float:
        return float((positions + 1).sum(dtype=np.int64))

    def keys_scored(self, row_length: int, sequence_length: int) -> float:
        # Only splash's blocks are large enough to count. A block of queries scores its own block of keys, and goes
        # back to the start of its first sequence, which lies half a sequence earlier and halfway through a block.
        block = splash.BLOCK if self.layout.platform == "tpu" else 0
        return min(sequence_length / 2 + 1.5 * block, (row_length + block) / 2)

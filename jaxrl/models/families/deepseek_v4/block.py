"""DeepSeek-V4's layer, and what comes before and after the layers."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.families.deepseek_v4.architecture import V4Architecture
from jaxrl.models.families.deepseek_v4.attention import Attention
from jaxrl.models.families.deepseek_v4.history import History
from jaxrl.models.families.deepseek_v4.moe import MixtureOfExperts
from jaxrl.models.families.deepseek_v4.streams import HyperConnection, StreamMerge, Streams
from jaxrl.models.family import LayerNumber, LayerOutput
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.moe import Routes
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.parallel.sharding import Layout


class Block(nnx.Module):
    """One layer: attention and then a mixture of experts, each inside a hyper-connection."""

    def __init__(self, arch: V4Architecture) -> None:
        self.attn_hc = HyperConnection(arch)
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = Attention(arch)
        self.ffn_hc = HyperConnection(arch)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = MixtureOfExperts(arch)

    def __call__(
        self,
        streams: Streams,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        layer: LayerNumber,
        new_history: Callable[[], History],
        routes: Routes | None,
        layout: Layout,
    ) -> LayerOutput:
        x, gate_logits = self.attn_hc(streams, layout)
        attended, cache = self.self_attn(self.input_layernorm(x), positions, layer, new_history, layout)
        streams = self.attn_hc.add(streams, attended, gate_logits, layout)
        x, gate_logits = self.ffn_hc(streams, layout)
        output, routes = self.mlp(self.post_attention_layernorm(x), tokens, layer, routes, layout)
        return self.ffn_hc.add(streams, output, gate_logits, layout), cache, routes


class V4EmbeddingAndHead(EmbeddingAndHead):
    """Copies the embedding into every stream, and merges the streams again for the head."""

    def __init__(self, arch: V4Architecture) -> None:
        super().__init__(arch)
        self.streams = arch.streams
        self.hc_head = StreamMerge(arch, (arch.streams,))

    def embed(self, tokens: Int[Array, " tokens"], layout: Layout) -> Streams:
        x = super().embed(tokens, layout)
        return layout.constrain(jnp.broadcast_to(x, (self.streams, *x.shape)), None, "tokens", None)

    def final_hidden(self, x: Streams, layout: Layout) -> Float[Array, "tokens width"]:
        """The head's input. It is float32, which the head then computes in."""
        merged, _ = self.hc_head(x, layout)
        return self.norm(merged.astype(jnp.float32))

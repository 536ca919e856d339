"""DeepSeek-V4's layer, and what comes before and after the layers."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.families.deepseek_v4.architecture import V4Architecture
from jaxrl.models.families.deepseek_v4.streams import HyperConnection, StreamMerge, Streams
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.norms import model_norm
from jaxrl.parallel.sharding import Layout


class Block(nnx.Module):
    """One layer: attention and then a mixture of experts, each inside a hyper-connection."""

    def __init__(self, arch: V4Architecture, layer: LayerSpec) -> None:
        self.attn_hc = HyperConnection(arch)
        self.input_layernorm = model_norm(arch)
        self.self_attn = layer.mixer.build(arch)
        self.ffn_hc = HyperConnection(arch)
        self.post_attention_layernorm = model_norm(arch)
        self.mlp = layer.feed_forward.build(arch)

    def __call__(self, streams: Streams, call: LayerCall) -> Streams:
        layout = call.layout
        x, gate_logits = self.attn_hc(streams, layout)
        streams = self.attn_hc.add(streams, self.self_attn(self.input_layernorm(x), call), gate_logits, layout)
        x, gate_logits = self.ffn_hc(streams, layout)
        return self.ffn_hc.add(streams, self.mlp(self.post_attention_layernorm(x), call), gate_logits, layout)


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

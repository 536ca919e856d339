"""Blocks: where a layer's norms stand around its two parts. A family with another arrangement writes its own."""

from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture, LayerSpec
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.norms import model_norm


class PreNormBlock(nnx.Module):
    """Normalises each part's input, as Llama does."""

    def __init__(self, arch: Architecture, layer: LayerSpec) -> None:
        self.mixer_name = layer.mixer.module_name
        self.input_layernorm = model_norm(arch)
        setattr(self, self.mixer_name, layer.mixer.build(arch))
        self.post_attention_layernorm = model_norm(arch)
        self.mlp = layer.feed_forward.build(arch)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        x += getattr(self, self.mixer_name)(self.input_layernorm(x), call)
        x += self.mlp(self.post_attention_layernorm(x), call)
        return call.layout.constrain(x, "tokens", None)


class PostNormBlock(nnx.Module):
    """Normalises each part's output, as OLMo does."""

    def __init__(self, arch: Architecture, layer: LayerSpec) -> None:
        self.self_attn = layer.mixer.build(arch)
        self.post_attention_layernorm = model_norm(arch)
        self.mlp = layer.feed_forward.build(arch)
        self.post_feedforward_layernorm = model_norm(arch)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        x += self.post_attention_layernorm(self.self_attn(x, call))
        x += self.post_feedforward_layernorm(self.mlp(x, call))
        return call.layout.constrain(x, "tokens", None)


class SandwichBlock(nnx.Module):
    """Normalises each part's input and its output, as Gemma does."""

    def __init__(self, arch: Architecture, layer: LayerSpec) -> None:
        self.input_layernorm = model_norm(arch)
        self.self_attn = layer.mixer.build(arch)
        self.post_attention_layernorm = model_norm(arch)
        self.pre_feedforward_layernorm = model_norm(arch)
        self.mlp = layer.feed_forward.build(arch)
        self.post_feedforward_layernorm = model_norm(arch)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), call))
        x += self.post_feedforward_layernorm(self.feed_forward(x, call))
        return call.layout.constrain(x, "tokens", None)

    def feed_forward(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        return self.mlp(self.pre_feedforward_layernorm(x), call)

"""What Gemma 4 adds to Gemma 3's layer: experts beside the MLP, and an embedding of the tokens for each layer."""

from dataclasses import dataclass

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.architecture import Architecture, LayerSpec
from jaxrl.models.parts.blocks import SandwichBlock
from jaxrl.models.parts.call import LayerCall, Routes
from jaxrl.models.parts.embedding import EmbeddingAndHead, look_up
from jaxrl.models.parts.feed_forward import MLPSpec
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.moe import Experts, MoESpec
from jaxrl.models.parts.norms import model_norm, unit_rms
from jaxrl.models.parts.routing import Gates, Routing, of_routes, route_by_softmax, router_logits
from jaxrl.models.parts.weight import Matrix, param
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout


@dataclass(frozen=True, kw_only=True)
class Gemma4Architecture(Architecture):
    layer_input_width: int  # of each layer's own embedding. 0 if there are none

    @property
    def side_width(self) -> int:
        return super().side_width + self.layers * self.layer_input_width

    def dimensions(self) -> Dimensions:
        table_width = Dimension("embed", self.layers * self.layer_input_width)
        return {**super().dimensions(), "width of the per-layer embeddings": table_width}


class PerLayerEmbedding(EmbeddingAndHead):
    """Each layer's input is a table's entry for the token, plus a projection of the token's main embedding."""

    def __init__(self, arch: Gemma4Architecture) -> None:
        super().__init__(arch)
        self.layer_input_width = arch.layer_input_width
        total = arch.layers * arch.layer_input_width
        self.embed_tokens_per_layer = Matrix((arch.vocab, total), "vocab", "embed")
        self.per_layer_model_projection = Linear((total, arch.width), (None, "embed"))
        self.per_layer_projection_norm = model_norm(arch, arch.layer_input_width)

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], embedded: Float[Array, "tokens width"], layout: Layout
    ) -> Float[Array, "layers tokens layer_width"]:
        by_layer = (len(tokens), -1, self.layer_input_width)
        listed = look_up(self.embed_tokens_per_layer(), tokens, layout) * self.layer_input_width**0.5
        projected = self.per_layer_model_projection(embedded, layout) * embedded.shape[1] ** -0.5
        mixed = (listed.reshape(by_layer) + self.per_layer_projection_norm(projected.reshape(by_layer))) * 2**-0.5
        return layout.constrain(mixed.swapaxes(0, 1), None, "tokens", None)


@dataclass(frozen=True, kw_only=True)
class Gemma4Routing(Routing):
    def build(self, arch: Architecture) -> "Router":
        return Router(arch)


class Router(nnx.Module):
    """A softmax router that normalises its own input, and scales each expert's gate."""

    def __init__(self, arch: Architecture) -> None:
        self.top_k = arch.top_k
        self.norm_eps = arch.norm_eps
        self.scale = param((arch.width,), None, precise=True, decayed=False)
        self.proj = Matrix((arch.experts, arch.width), None, "embed")
        self.per_expert_scale = param((arch.experts,), None, precise=True, decayed=False)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> tuple[Routes, Gates]:
        normed = unit_rms(x, self.norm_eps) * self.scale.get_value() * x.shape[1] ** -0.5
        logits = router_logits(normed.astype(x.dtype), self.proj(), call.layout)
        routes, gates = route_by_softmax(logits, self.top_k, call, normalize=True)
        return routes, gates * of_routes(self.per_expert_scale.get_value()[None], routes)


class Block(SandwichBlock):
    def __init__(self, arch: Gemma4Architecture, layer: LayerSpec) -> None:
        moe = layer.feed_forward if isinstance(layer.feed_forward, MoESpec) else None
        mlp = moe.shared if moe else layer.feed_forward
        assert isinstance(mlp, MLPSpec)
        super().__init__(arch, LayerSpec(layer.mixer, mlp))
        self.activation = mlp.activation
        self.has_experts = moe is not None
        if moe:
            self.router = moe.routing.build(arch)
            self.experts = Experts(arch, moe)
            self.post_feedforward_layernorm_1 = model_norm(arch)
            self.pre_feedforward_layernorm_2 = model_norm(arch)
            self.post_feedforward_layernorm_2 = model_norm(arch)
        if arch.layer_input_width:
            self.per_layer_input_gate = Linear((arch.layer_input_width, arch.width), (None, "embed"))
            self.per_layer_projection = Linear((arch.width, arch.layer_input_width), ("embed", None))
            self.post_per_layer_input_norm = model_norm(arch)
        self.layer_scalar = param((1,), None, precise=True, trained=False)  # a buffer in transformers

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        x = super().__call__(x, call)
        if call.layer_input is not None:
            gated = self.activation(self.per_layer_input_gate(x, call.layout), call.layer_input)
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated, call.layout))
        return (x * self.layer_scalar.get_value()).astype(x.dtype)

    def feed_forward(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        dense = super().feed_forward(x, call)
        if not self.has_experts:
            return dense
        routes, gates = self.router(x, call)
        routed = self.experts(self.pre_feedforward_layernorm_2(x), routes, gates, call)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)

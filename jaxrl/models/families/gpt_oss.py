"""gpt-oss: attention with sinks, windowed in every other layer, and clamped experts with biases."""

import dataclasses
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_attention
from jaxrl.models.parts.feed_forward import Activation
from jaxrl.models.parts.moe import MoESpec
from jaxrl.models.parts.routing import SoftmaxRouting
from jaxrl.models.parts.weight import Weight


@dataclass(frozen=True, kw_only=True)
class ShiftedSwiglu(Activation):
    steepness: float

    def combine(self, gate: Float[Array, "tokens mlp"], up: Float[Array, "tokens mlp"]) -> Float[Array, "tokens mlp"]:
        return gate * jax.nn.sigmoid(self.steepness * gate) * (up + 1)


class GptOss(Family):
    model_types = ("gpt_oss",)
    layer_types = (FULL, SLIDING)
    fused = (
        Fused(
            "experts.gate_up_proj",
            ("experts.gate_proj.weight", "experts.up_proj.weight"),
            interleaved=True,
            transposed=True,
        ),
        Fused("experts.gate_up_proj_bias", ("experts.gate_proj.bias", "experts.up_proj.bias"), interleaved=True),
        Fused("experts.down_proj", ("experts.down_proj.weight",), transposed=True),
        Fused("experts.down_proj_bias", ("experts.down_proj.bias",)),
    )

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        other_activation = {f"the activation {hf.hidden_act!r} (hidden_act)": hf.hidden_act != "silu"}
        return super().unsupported_features(hf) | other_activation

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(hf, number, sinks=True, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
        experts = MoESpec(
            width=hf.intermediate_size,
            experts=hf.num_local_experts,
            top_k=hf.num_experts_per_tok,
            routing=SoftmaxRouting(bias=True),
            activation=ShiftedSwiglu(limit=hf.swiglu_limit, steepness=hf.swiglu_alpha),
            bias=True,
        )
        return LayerSpec(attention, experts)

    def describe(self, name: str, weight: Weight) -> Weight:
        if ".mlp.gate." not in name:
            return weight
        return dataclasses.replace(weight, stored="model." + name.replace(".mlp.gate.", ".mlp.router."))

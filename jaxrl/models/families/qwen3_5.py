"""Qwen3.5's dense models: three layers of the gated delta rule before each one of gated attention."""

import dataclasses
from typing import ClassVar

from jaxrl.models.architecture import Architecture, FeedForwardSpec, LayerSpec, MixerSpec
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, LINEAR, HFConfig, read_attention, read_mlp
from jaxrl.models.parts.delta_net import FUSED_PROJECTIONS, DeltaNetSpec


class Qwen35(Family):
    model_types = ("qwen3_5", "qwen3_5_text")
    layer_types = (FULL, LINEAR)
    partial_rotary = True  # Its `mrope_section` changes nothing for text, whose three positions are equal.
    fused: ClassVar[tuple[Fused, ...]] = FUSED_PROJECTIONS

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        output_gate = getattr(hf, "output_gate_type", None) or "swish"
        uneven_heads = hf.linear_num_value_heads % hf.linear_num_key_heads != 0
        return super().unsupported_features(hf) | {
            f"the activation {hf.hidden_act!r} (hidden_act)": hf.hidden_act != "silu",
            f"the output_gate_type {output_gate!r}": output_gate not in ("swish", "silu"),
            "attention with no gate (attn_output_gate)": not getattr(hf, "attn_output_gate", True),
            "a linear_num_key_heads that does not divide its linear_num_value_heads": uneven_heads,
        }

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        return LayerSpec(_read_mixer(hf, number), cls.read_feed_forward(hf))

    @classmethod
    def read_feed_forward(cls, hf: HFConfig) -> FeedForwardSpec:
        return read_mlp(hf)

    @classmethod
    def read_architecture(cls, hf: HFConfig) -> Architecture:
        return dataclasses.replace(super().read_architecture(hf), zero_centred_norms=True)


def _read_mixer(hf: HFConfig, number: int) -> MixerSpec:
    if hf.layer_types[number] == LINEAR:
        return DeltaNetSpec(
            heads=hf.linear_num_value_heads,
            key_heads=hf.linear_num_key_heads,
            key_dim=hf.linear_key_head_dim,
            value_dim=hf.linear_value_head_dim,
            taps=hf.linear_conv_kernel_dim,
        )
    bias = hf.attention_bias
    return read_attention(hf, number, gated=True, qk_norm="head", qkv_bias=bias, out_bias=bias, copies_kv_heads=True)

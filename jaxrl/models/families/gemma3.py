"""Gemma 3: windows in five layers of six, a rotary table for each kind of layer, and norms around each part."""

import dataclasses

from jaxrl.models.architecture import Architecture, LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_activation, read_attention
from jaxrl.models.parts.blocks import SandwichBlock
from jaxrl.models.parts.feed_forward import MLPSpec


class Gemma3(Family):
    model_types = ("gemma3", "gemma3_text")
    layer_types = (FULL, SLIDING)

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        return super().unsupported_features(hf) | {
            "attention in both directions (use_bidirectional_attention)": bool(hf.use_bidirectional_attention),
            "a cap on attention scores (attn_logit_softcapping)": hf.attn_logit_softcapping is not None,
            # No published size has one, and transformers applies it only outside the multimodal wrapper.
            "a cap on its logits (final_logit_softcapping)": hf.final_logit_softcapping is not None,
        }

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(
            hf,
            number,
            scale=hf.query_pre_attn_scalar**-0.5,
            qk_norm="head",
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
            copies_kv_heads=True,
        )
        mlp = MLPSpec(width=hf.intermediate_size, activation=read_activation(hf, "hidden_activation"))
        return LayerSpec(attention, mlp)

    @classmethod
    def read_architecture(cls, hf: HFConfig) -> Architecture:
        return dataclasses.replace(
            super().read_architecture(hf),
            zero_centred_norms=True,
            embedding_scale=hf.hidden_size**0.5,
        )

    def block(self, layer: LayerSpec) -> SandwichBlock:
        return SandwichBlock(self.arch, layer)

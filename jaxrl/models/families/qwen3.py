"""Qwen3's dense models, which normalise each head's queries and keys."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_attention, read_mlp


class Qwen3(Family):
    model_types = ("qwen3",)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(hf, number, qk_norm="head", qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
        return LayerSpec(attention, read_mlp(hf))

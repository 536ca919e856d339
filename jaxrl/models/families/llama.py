"""Llama, and the models that share its config, such as SmolLM2."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_attention, read_mlp


class Llama(Family):
    model_types = ("llama",)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(hf, number, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
        return LayerSpec(attention, read_mlp(hf, bias=hf.mlp_bias))

"""Qwen2 and Qwen2.5, which have biases on their queries, keys and values."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_attention, read_mlp


class Qwen2(Family):
    model_types = ("qwen2",)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        return LayerSpec(read_attention(hf, number, qkv_bias=True), read_mlp(hf))

"""Mistral: Llama with no biases, and perhaps a window."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_attention, read_mlp


class Mistral(Family):
    model_types = ("mistral", "ministral")
    layer_types = (FULL, SLIDING)
    sglang_follows_windows = False

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        if getattr(hf, "layer_types", None):  # as Ministral has
            return LayerSpec(read_attention(hf, number), read_mlp(hf))
        return LayerSpec(read_attention(hf, number, window=hf.sliding_window), read_mlp(hf))

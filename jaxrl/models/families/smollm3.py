"""SmolLM3: Llama, with no rotary embedding in every fourth layer."""

import dataclasses

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_attention, read_mlp


class SmolLM3(Family):
    model_types = ("smollm3",)
    layer_types = (FULL, SLIDING)
    sglang_follows_windows = False

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        # Whether transformers then applies the window depends on its kernel.
        is_ambiguous = SLIDING in hf.layer_types and not hf.use_sliding_window
        return super().unsupported_features(hf) | {
            f"{SLIDING} in layer_types, but use_sliding_window is off": is_ambiguous,
            "fewer no_rope_layers than layers": len(hf.no_rope_layers) < hf.num_hidden_layers,
        }

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(hf, number, qkv_bias=hf.attention_bias, out_bias=hf.attention_bias)
        if not hf.no_rope_layers[number]:  # Despite its name, it has 1 for a layer that rotates.
            attention = dataclasses.replace(attention, rope=None)
        return LayerSpec(attention, read_mlp(hf, bias=hf.mlp_bias))

"""GLM-4.5 and its successors: DeepSeek-V3's experts, with grouped-query attention that rotates half of each head."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.families.deepseek_v3 import read_feed_forward, unsupported_routing
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_attention


class Glm4Moe(Family):
    model_types = ("glm4_moe",)
    partial_rotary = True

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        return super().unsupported_features(hf) | unsupported_routing(hf)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        attention = read_attention(hf, number, qkv_bias=hf.attention_bias, qk_norm="head" if hf.use_qk_norm else None)
        return LayerSpec(attention, read_feed_forward(hf, number))

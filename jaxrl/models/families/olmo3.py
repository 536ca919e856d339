"""OLMo 3: norms after each part and over whole projections, and windows in three layers of four."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_attention, read_mlp
from jaxrl.models.parts.blocks import PostNormBlock


class Olmo3(Family):
    model_types = ("olmo3",)
    layer_types = (FULL, SLIDING)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        bias = hf.attention_bias
        return LayerSpec(read_attention(hf, number, qk_norm="projection", qkv_bias=bias, out_bias=bias), read_mlp(hf))

    def block(self, layer: LayerSpec) -> PostNormBlock:
        return PostNormBlock(self.arch, layer)

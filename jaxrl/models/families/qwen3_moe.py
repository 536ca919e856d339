"""Qwen3 with a mixture of experts in every layer."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.families.qwen3 import Qwen3
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_activation
from jaxrl.models.parts.moe import MoESpec
from jaxrl.models.parts.routing import SoftmaxRouting


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        has_dense_layers = bool(hf.mlp_only_layers) or hf.decoder_sparse_step != 1
        return super().unsupported_features(hf) | {
            "sliding-window attention (use_sliding_window)": hf.sliding_window is not None,
            "dense layers among its expert layers (mlp_only_layers, decoder_sparse_step)": has_dense_layers,
        }

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        experts = MoESpec(
            width=hf.moe_intermediate_size,
            experts=hf.num_experts,
            top_k=hf.num_experts_per_tok,
            routing=SoftmaxRouting(normalize=hf.norm_topk_prob),
            activation=read_activation(hf),
        )
        return LayerSpec(Qwen3.read_layer(hf, number).mixer, experts)

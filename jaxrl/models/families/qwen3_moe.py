"""Qwen3 with a mixture of experts in every layer."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrl.models.architecture import Architecture
from jaxrl.models.families.qwen3 import Qwen3

if TYPE_CHECKING:
    import transformers


class Qwen3Moe(Qwen3):
    @classmethod
    def unsupported_features(cls, hf: "transformers.PreTrainedConfig") -> dict[str, bool]:
        features = super().unsupported_features(hf)
        features["sliding-window attention"] |= hf.sliding_window is not None
        features["dense layers among its expert layers"] = bool(hf.mlp_only_layers) or hf.decoder_sparse_step != 1
        return features

    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        return dataclasses.replace(
            super().read_architecture(hf),
            mlp_width=hf.moe_intermediate_size,
            experts=hf.num_experts,
            top_k=hf.num_experts_per_tok,
            normalize_gates=hf.norm_topk_prob,
        )

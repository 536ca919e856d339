"""What DeepSeek-V4 declares as a family: its config, its checkpoints, and how its layers run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from jaxrl.kernels.attention import ALIGNMENT
from jaxrl.models.architecture import LayerSpec
from jaxrl.models.checkpoints.tensors import Tensor
from jaxrl.models.families.deepseek_v4.architecture import CSA, HCA, WINDOW, AttentionSizes, Compression, V4Architecture
from jaxrl.models.families.deepseek_v4.attention import CompressedAttentionSpec
from jaxrl.models.families.deepseek_v4.block import Block, V4EmbeddingAndHead
from jaxrl.models.families.deepseek_v4.names import native_name, native_tensors, transformers_name
from jaxrl.models.families.deepseek_v4.routing import V4Routing
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig
from jaxrl.models.parts.feed_forward import Activation, MLPSpec
from jaxrl.models.parts.moe import MoESpec
from jaxrl.models.parts.rotary import Rope, read_rope
from jaxrl.models.parts.weight import Weight
from jaxrl.models.pattern import Stage


class DeepseekV4(Family):
    """DeepSeek-V4, without its multi-token block."""

    model_types = ("deepseek_v4",)
    layer_types = (WINDOW, CSA, HCA)
    partial_rotary = True
    chat_template = Path(__file__).with_name("chat_template.jinja")  # the published tokenizer has none
    export_config: ClassVar[Mapping[str, object]] = {"num_nextn_predict_layers": 0}
    exports_precise_weights_in_float32 = True  # as DeepSeek's own files keep the sinks, biases and stream gates

    arch: V4Architecture

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        ratios = [hf.compress_rates.get(kind, 0) for kind in (CSA, HCA)]
        ratios_divide = all(ratio >= 1 and ALIGNMENT % ratio == 0 for ratio in ratios)
        groups_divide = hf.o_groups >= 1 and hf.num_attention_heads % hf.o_groups == 0
        gains = [_read_rope(hf, label).gain for label in ("main", "compress")]
        return super().unsupported_features(hf) | {
            f"the activation {hf.hidden_act!r}": hf.hidden_act != "silu",
            f"the router score {hf.scoring_func!r}": hf.scoring_func != "sqrtsoftplus",
            "gates that are not normalised": not hf.norm_topk_prob,
            f"{hf.n_shared_experts} shared experts": hf.n_shared_experts != 1,
            f"{hf.num_key_value_heads} key-value heads": hf.num_key_value_heads != 1,
            "biases in its projections": hf.attention_bias or hf.mlp_bias,
            "a tied head": hf.tie_word_embeddings,
            "a gain on its rotary embedding": gains != [1.0, 1.0],
            "index heads narrower than the rotary embedding": hf.index_head_dim < hf.qk_rope_head_dim,
            "output groups that do not divide its heads": not groups_divide,
            "an empty window or top-k": min(hf.sliding_window, hf.index_topk) < 1,
            f"compression ratios {ratios}, which must divide {ALIGNMENT}": not ratios_divide,
        }

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        sizes = _read_attention_sizes(hf)
        attention = CompressedAttentionSpec(
            heads=sizes.heads, window=sizes.window, kind=sizes.kinds[number], sizes=sizes
        )
        hashed = tuple(kind == "hash_moe" for kind in hf.mlp_layer_types)
        activation = Activation(limit=hf.swiglu_limit)
        experts = MoESpec(
            width=hf.moe_intermediate_size,
            experts=hf.n_routed_experts,
            top_k=hf.num_experts_per_tok,
            routing=V4Routing(by_table=hashed[number], hashed=hashed, gate_sum=hf.routed_scaling_factor),
            activation=activation,
            shared=MLPSpec(width=hf.moe_intermediate_size, activation=activation),
        )
        return LayerSpec(attention, experts)

    @classmethod
    def read_architecture(cls, hf: HFConfig) -> V4Architecture:
        return V4Architecture(
            **vars(super().read_architecture(hf)),
            attention=_read_attention_sizes(hf),
            streams=hf.hc_mult,
            sinkhorn_rounds=hf.hc_sinkhorn_iters,
            stream_eps=hf.hc_eps,
        )

    @classmethod
    def rename_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return native_tensors(tensors)

    @classmethod
    def module_name(cls, stored: str) -> str:
        return transformers_name(stored)

    def embedding_and_head(self) -> V4EmbeddingAndHead:
        return V4EmbeddingAndHead(self.arch)

    def block(self, layer: LayerSpec) -> Block:
        return Block(self.arch, layer)

    def stages(self) -> list[Stage]:
        """One stack for all kinds of layer, as released checkpoints have it. The block branches by layer."""
        return [Stage(first=0, period=1, repeats=self.arch.layers)]

    def describe(self, name: str, weight: Weight) -> Weight:
        sizes = self.arch.attention
        for compression in sizes.compressions(*sizes.kinds):
            if f".{compression.name}." in name:
                weight = dataclasses.replace(weight, layers=sizes.layers_of(compression.kind))
        return dataclasses.replace(weight, stored=native_name(name), precise=weight.precise or name == "lm_head.weight")

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        return np.arange(row_length)


def _read_attention_sizes(hf: HFConfig) -> AttentionSizes:
    return AttentionSizes(
        heads=hf.num_attention_heads,
        head_dim=hf.head_dim,
        window=hf.sliding_window,
        query_rank=hf.q_lora_rank,
        groups=hf.o_groups,
        group_rank=hf.o_lora_rank,
        csa=Compression("csa", CSA, hf.compress_rates[CSA], hf.head_dim, blocks=2),
        hca=Compression("hca", HCA, hf.compress_rates[HCA], hf.head_dim, blocks=1),
        index=Compression("indexer", CSA, hf.compress_rates[CSA], hf.index_head_dim, blocks=2),
        index_heads=hf.index_n_heads,
        index_top_k=hf.index_topk,
        window_frequencies=_read_rope(hf, "main").frequencies,
        compressed_frequencies=_read_rope(hf, "compress").frequencies,
        kinds=tuple(hf.layer_types),
    )


def _read_rope(hf: HFConfig, label: str) -> Rope:
    return read_rope(hf.rope_parameters[label], hf.qk_rope_head_dim, hf.max_position_embeddings)

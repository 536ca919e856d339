"""What Gemma 4 declares as a family. Its full layers have wider heads, and its last layers may borrow their keys."""

import dataclasses

from jaxrl.models.architecture import FeedForwardSpec, LayerSpec
from jaxrl.models.checkpoints.fused import STACKED_EXPERTS
from jaxrl.models.families.gemma4.modules import Block, Gemma4Architecture, Gemma4Routing, PerLayerEmbedding
from jaxrl.models.family import Family
from jaxrl.models.hf_config import FULL, SLIDING, HFConfig, read_activation, read_attention
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.feed_forward import MLPSpec
from jaxrl.models.parts.moe import MoESpec


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_text")
    layer_types = (FULL, SLIDING)
    partial_rotary = True
    per_layer_fields = ("head_dim", "num_key_value_heads")
    fused = STACKED_EXPERTS

    arch: Gemma4Architecture

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        tables = [hf.rope_parameters.get(kind) or {} for kind in hf.layer_types]
        partial_kinds = {table.get("rope_type") for table in tables if table.get("partial_rotary_factor", 1) != 1}
        lacks_lender = set(hf.layer_types[: _first_borrower(hf)]) != set(hf.layer_types)
        lacks_tokens = bool(_layer_input_width(hf)) and hf.vocab_size_per_layer_input != hf.vocab_size
        lacks_sizes = _has_experts(hf) and not (hf.num_experts and hf.top_k_experts and hf.moe_intermediate_size)
        own = {
            "attention in both directions (use_bidirectional_attention)": hf.use_bidirectional_attention == "all",
            "a partial_rotary_factor on a table that is not proportional": not partial_kinds <= {"proportional"},
            "layers with no earlier one to take keys from (num_kv_shared_layers)": lacks_lender,
            "a vocab_size_per_layer_input that is not its vocab_size": lacks_tokens,
            "enable_moe_block without num_experts, top_k_experts and moe_intermediate_size": lacks_sizes,
        }
        return own | super().unsupported_features(hf)

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        kind = hf.layer_types[number]
        borrows = number >= _first_borrower(hf)
        # The last layer of each kind that has keys lends them to the later ones of that kind.
        lender = max(earlier for earlier in range(_first_borrower(hf)) if hf.layer_types[earlier] == kind)
        attention = read_attention(
            hf.per_layer_config[number],
            number,
            scale=1.0,
            qk_norm="head",
            value_norm=True,
            values_from_keys=hf.attention_k_eq_v and kind == FULL,
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
            copies_kv_heads=True,
            lends_keys=number == lender and kind in hf.layer_types[number + 1 :],
            keys_from=lender if borrows else None,
        )
        return LayerSpec(attention, _read_feed_forward(hf, is_double=borrows and hf.use_double_wide_mlp))

    @classmethod
    def read_architecture(cls, hf: HFConfig) -> Gemma4Architecture:
        scaled = dataclasses.replace(
            super().read_architecture(hf), embedding_scale=hf.hidden_size**0.5, logit_cap=hf.final_logit_softcapping
        )
        return Gemma4Architecture(**vars(scaled), layer_input_width=_layer_input_width(hf))

    def embedding_and_head(self) -> EmbeddingAndHead:
        return PerLayerEmbedding(self.arch) if self.arch.layer_input_width else EmbeddingAndHead(self.arch)

    def block(self, layer: LayerSpec) -> Block:
        return Block(self.arch, layer)


class Gemma4Unified(Gemma4):
    """The model with no vision or audio tower. Its text model is a dense Gemma 4 with no per-layer inputs."""

    model_types = ("gemma4_unified", "gemma4_unified_text")


def _layer_input_width(hf: HFConfig) -> int:
    return getattr(hf, "hidden_size_per_layer_input", None) or 0


def _has_experts(hf: HFConfig) -> bool:
    return getattr(hf, "enable_moe_block", False)


def _first_borrower(hf: HFConfig) -> int:
    return max(hf.num_hidden_layers - hf.num_kv_shared_layers, 0)


def _read_feed_forward(hf: HFConfig, *, is_double: bool) -> FeedForwardSpec:
    activation = read_activation(hf, "hidden_activation")
    mlp = MLPSpec(width=hf.intermediate_size * (2 if is_double else 1), activation=activation)
    if not _has_experts(hf):
        return mlp
    return MoESpec(
        width=hf.moe_intermediate_size,
        experts=hf.num_experts,
        top_k=hf.top_k_experts,
        routing=Gemma4Routing(),
        activation=activation,
        shared=mlp,
    )

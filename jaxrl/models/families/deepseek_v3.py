"""DeepSeek-V3, R1 and Kimi K2: latent attention, and experts in groups after the first few layers."""

import dataclasses
import math

from jaxrl.models.architecture import FeedForwardSpec, LayerSpec
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_activation, read_mlp
from jaxrl.models.parts.feed_forward import MLPSpec
from jaxrl.models.parts.latent_attention import LatentAttentionSpec
from jaxrl.models.parts.moe import MoESpec
from jaxrl.models.parts.rotary import read_rope
from jaxrl.models.parts.routing import GroupedSigmoidRouting


class DeepseekV3(Family):
    model_types = ("deepseek_v3", "kimi_k2")

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        grouped = hf.num_key_value_heads != hf.num_attention_heads
        own = {"a num_key_value_heads that is not its num_attention_heads": grouped}
        return super().unsupported_features(hf) | unsupported_routing(hf) | own

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        rope = read_rope(hf.rope_parameters, hf.qk_rope_head_dim, hf.max_position_embeddings)
        attention = LatentAttentionSpec(
            heads=hf.num_attention_heads,
            rope=dataclasses.replace(rope, adjacent_pairs=bool(hf.rope_interleave)),
            query_rank=hf.q_lora_rank,
            latent_rank=hf.kv_lora_rank,
            plain_dim=hf.qk_nope_head_dim,
            rotary_dim=hf.qk_rope_head_dim,
            value_dim=hf.v_head_dim,
            scale=_read_scale(hf),
            bias=hf.attention_bias,
        )
        return LayerSpec(attention, read_feed_forward(hf, number))


def _read_scale(hf: HFConfig) -> float:
    """With `mscale_all_dim`, YaRN sharpens the whole score, and not only its rotary part."""
    rope = hf.rope_parameters
    gain = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        gain += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return gain**2 * (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5


def unsupported_routing(hf: HFConfig) -> dict[str, bool]:
    """transformers ignores the first three fields, which DeepSeek's own code and SGLang follow."""
    scoring = getattr(hf, "scoring_func", "sigmoid")
    method = getattr(hf, "topk_method", "noaux_tc")
    group_size, remainder = divmod(hf.n_routed_experts, hf.n_group or 1)
    has_choice = group_size >= 2 and group_size * (hf.topk_group or 1) >= hf.num_experts_per_tok
    return {
        f"the scoring_func {scoring!r}": scoring != "sigmoid",
        f"the topk_method {method!r}": method != "noaux_tc",
        "dense layers among its expert layers (moe_layer_freq)": getattr(hf, "moe_layer_freq", 1) != 1,
        "groups that do not fit its experts (n_group, topk_group)": bool(remainder) or not has_choice,
    }


def read_feed_forward(hf: HFConfig, number: int) -> FeedForwardSpec:
    if number < (hf.first_k_dense_replace or 0):
        return read_mlp(hf)
    activation = read_activation(hf)
    shared_width = hf.moe_intermediate_size * hf.n_shared_experts
    return MoESpec(
        width=hf.moe_intermediate_size,
        experts=hf.n_routed_experts,
        top_k=hf.num_experts_per_tok,
        routing=GroupedSigmoidRouting(
            groups=hf.n_group or 1,
            top_groups=hf.topk_group or 1,
            normalize=bool(hf.norm_topk_prob),
            scale=hf.routed_scaling_factor,
        ),
        activation=activation,
        shared=MLPSpec(width=shared_width, activation=activation) if shared_width else None,
    )

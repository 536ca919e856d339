"""DeepSeek's own tensor names, which SGLang and transformers both load, from ours or from those of transformers."""

import re

from jaxrl.models.checkpoints.tensors import Tensor

# Applied in order. DeepSeek's names pass through unchanged.
_RENAMES = (
    ("embed_tokens.", "embed."),
    ("lm_head.", "head."),
    ("hc_head.hc_", "hc_head_"),
    ("hc_head.", "hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".attn.norm.", ".attn.kv_norm."),  # as `save_pretrained` spells it
    (".csa.", ".compressor."),
    (".hca.", ".compressor."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".sinks", ".attn_sink"),
    (".q_a_proj.", ".wq_a."),
    (".q_a_norm.", ".q_norm."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".e_score_correction_bias", ".bias"),
    (".gate_proj.", ".w1."),
    (".down_proj.", ".w2."),
    (".up_proj.", ".w3."),
    (".weight_scale_inv", ".scale"),
)
# Back from DeepSeek's names, for the projections that can take an adapter.
_MODULES = (
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".wgate.", ".gate_proj."),
    (".wq_a.", ".q_a_proj."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wo_b.", ".o_b_proj."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv)?")


def native_name(name: str) -> str:
    """DeepSeek's name for a tensor."""
    name = name.removeprefix("model.")
    for old, new in _RENAMES:
        name = name.replace(old, new)
    return name


def transformers_name(native: str) -> str:
    """The name of a projection's weight in transformers' loaded model."""
    for old, new in _MODULES:
        native = native.replace(old, new)
    return f"model.{native}"


def native_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint under DeepSeek's names. transformers' stacks of experts become one tensor for each matrix."""
    renamed = {}
    for name, tensor in zip(map(native_name, tensors), tensors.values(), strict=True):
        stack = _STACKED_EXPERTS.fullmatch(name)
        if not stack or len(tensor.shape) != 3:
            renamed[name] = tensor
            continue
        prefix, projection, is_scale = stack.groups()
        matrices = ("w1", "w3") if projection == "gate_up" else ("w2",)
        suffix = "scale" if is_scale else "weight"
        names = [f"{prefix}.{expert}.{matrix}.{suffix}" for expert in range(tensor.shape[0]) for matrix in matrices]
        renamed.update(zip(names, tensor.matrices(len(names)), strict=True))
    return renamed

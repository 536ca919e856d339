"""A tiny config for each family, and the model that transformers makes of it. Only `write` and `load` need torch.

A family that `_CHANGES` does not list is tested with `tiny.hf_config` as it is.
"""

import json

from jaxrl.models.families import FAMILIES, read_architecture
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from tests import tiny

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_WINDOW = {"sliding_window": 12}  # far shorter than the tests' sequences
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GROUPED = _EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
_GEMMA4 = _WINDOW | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": tiny.VOCAB}


def _layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


# Each case's `model_type`, and what it changes in `tiny.hf_config`. Every option of a family is on in some case.
_CHANGES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama_biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": _YARN
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "qwen2": ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {"rope_scaling": _YARN}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe_raw_gates": ("qwen3_moe", {"norm_topk_prob": False, "tie_word_embeddings": True}),
    "mistral": ("mistral", _WINDOW),
    "ministral": ("mistral", _WINDOW | _layers(FULL, SLIDING)),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, **_WINDOW}),
    "olmo3": ("olmo3", _WINDOW | _layers(SLIDING, FULL) | {"rope_scaling": _YARN}),
    "phi3": (
        "phi3",
        {
            **_WINDOW,
            "hidden_size": 96,  # transformers counts LongRoPE's factors by this over the heads, not by head_dim
            "num_attention_heads": 6,
            "num_key_value_heads": 3,  # which the tensor axis does not divide, as with Phi-4's 10
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 1024,
            "rope_scaling": {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 2.5, 3], "long_factor": [9] * 6},
            "tie_word_embeddings": True,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **_WINDOW,
            **_layers(SLIDING, FULL, SLIDING, FULL, SLIDING),  # a period, and a layer left over
            "num_key_value_heads": 1,
            "query_pre_attn_scalar": 24,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (  # as E2B
        "gemma4_text",
        {
            **_GEMMA4,
            **_layers(SLIDING, FULL, SLIDING, SLIDING, FULL),
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gemma4_moe": (  # as 26B-A4B
        "gemma4_text",
        {
            **_GEMMA4,
            **_layers(SLIDING, FULL),
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        _WINDOW | _layers(SLIDING, FULL) | {"global_head_dim": 32, "attention_k_eq_v": True, "attention_bias": True},
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **_WINDOW,
            **_layers(SLIDING, FULL, SLIDING, FULL),
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
            "rope_scaling": _YARN | {"truncate": False},
        },
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA | _layers(LINEAR, FULL, LINEAR, FULL) | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {
            **_DELTA,
            **_EXPERTS,
            **_layers(LINEAR, FULL),
            "num_key_value_heads": 1,
            "num_experts": 8,
            "shared_expert_intermediate_size": 24,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_LATENT,
            **_GROUPED,
            "num_hidden_layers": 3,
            "q_lora_rank": 16,
            "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        },
    ),
    "kimi_k2": (  # with the options that DeepSeek-V3 leaves off
        "kimi_k2",
        {
            **_LATENT,
            **_GROUPED,
            "n_group": 1,
            "topk_group": 1,
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "n_shared_experts": 2,
            "rms_norm_eps": 1e-2,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        _GROUPED
        | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0},
    ),
}
_LISTED = {FAMILIES[model_type] for model_type, _ in _CHANGES.values()}
_LISTED.add(FAMILIES["deepseek_v4"])  # has tests of its own, on `tiny_deepseek`
_CHANGES |= {family.model_types[0]: (name, {}) for name, family in FAMILIES.items() if family not in _LISTED}

# The contents of each case's `config.json`.
CASES = {case: tiny.hf_config(model_type, **changes) for case, (model_type, changes) in _CHANGES.items()}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_WRAPPERS = {
    "gemma3_text": {"vision_config": _GEMMA_TOWER | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma4_text": {
        "vision_config": _GEMMA_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    },
    "gemma4_unified_text": {"vision_config": {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16}},
    "qwen3_5_text": {"vision_config": _QWEN_TOWER},
    "qwen3_5_moe_text": {"vision_config": _QWEN_TOWER},
}
MULTIMODAL = [case for case, config in CASES.items() if config["model_type"] in _WRAPPERS]


def wrapped(case):
    """The config of a multimodal model around a case's text model."""
    text = CASES[case] | {"pad_token_id": tiny.EOS}  # Gemma 4's wrapper needs one
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]} if "tie_word_embeddings" in text else {}
    return outer | _WRAPPERS[text["model_type"]] | tied


def model(case, *, lora=0, remat="full", **where):
    arch = read_architecture(CASES[case])
    return Transformer(arch, tiny.layout(arch.dimensions(), **where), Lora(lora, 8.0), remat)


def write(folder, case, *, multimodal=False):
    """Has transformers make and save a case's model, with every weight perturbed, and returns that model."""
    import torch

    config = wrapped(case) if multimodal else CASES[case]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    auto_model, hf_config = _classes(folder)
    oracle = auto_model.from_config(hf_config, attn_implementation="eager").eval()
    for name, value in oracle.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            value.fill_(-1.0)  # As initialised, a state forgets within a few tokens.
        if value.is_floating_point():
            value += 0.2 * torch.randn_like(value)
        if name.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):
            value /= 4  # Its scores have no scale, and so sharp a softmax would magnify float32's rounding.
    oracle.save_pretrained(folder, max_shard_size="40KB")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(oracle).__name__]}))
    tiny.write_tokenizer(folder, unk_token="</s>")  # or Qwen3.5's class adds one, past the vocabulary
    return oracle


def load(folder, **options):
    """transformers' model of a folder, which must have all of its weights and no others."""
    auto_model, config = _classes(folder)
    oracle, report = auto_model.from_pretrained(
        folder, config=config, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return oracle


def _classes(folder):
    import transformers

    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        return transformers.AutoModelForImageTextToText, transformers.AutoConfig.from_pretrained(folder)
    if config["model_type"] == "kimi_k2":  # Its own modelling code is DeepSeek-V3's, the only name transformers knows.
        return transformers.AutoModelForCausalLM, transformers.DeepseekV3Config(
            **config | {"model_type": "deepseek_v3"}
        )
    return transformers.AutoModelForCausalLM, transformers.AutoConfig.from_pretrained(folder)

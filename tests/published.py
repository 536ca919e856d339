"""The sizes of one published model of each family, as changes to transformers' defaults for it."""

import json
from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    billions: float  # of parameters in the text model, as its makers round them
    hardware: str  # that `dapo:qwen3-8b`'s batch and lengths fit on


def _sizes(vocab, width, mlp, layers, heads, kv_heads):
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


_GEMMA_3 = _sizes(262208, 5376, 21504, 62, 32, 16) | {"head_dim": 128, "sliding_window": 1024}
_GEMMA_4 = _sizes(262144, 1536, 6144, 35, 8, 1) | {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
_GPT_OSS = {"num_hidden_layers": 24, "num_local_experts": 32}
_PHI_4 = _sizes(100352, 5120, 17920, 40, 40, 10) | {"max_position_embeddings": 32768}
_OLMO_3 = {"vocab_size": 100278, "max_position_embeddings": 65536}

MODELS = {
    "Qwen/Qwen3.5-9B-Base": Published({"model_type": "qwen3_5_text"}, 9, "v6e-16"),
    "Qwen/Qwen3.5-35B-A3B-Base": Published({"model_type": "qwen3_5_moe_text"}, 35, "v5p-64"),
    "google/gemma-3-27b-it": Published({"model_type": "gemma3_text", **_GEMMA_3}, 27, "v5p-32"),
    # Its 5.1 billion include 0.45 in the encoders of images and sound.
    "google/gemma-4-E2B-it": Published({"model_type": "gemma4_text", **_GEMMA_4}, 4.65, "v6e-16"),
    "openai/gpt-oss-20b": Published({"model_type": "gpt_oss", **_GPT_OSS}, 20.91, "v5p-32"),
    "deepseek-ai/DeepSeek-V3": Published(
        {"model_type": "deepseek_v3", "max_position_embeddings": 163840}, 671, "v5p-1024"
    ),
    "zai-org/GLM-4.5-Air": Published(
        {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}, 106, "v5p-128"
    ),
    "mistralai/Mistral-7B-v0.1": Published({"model_type": "mistral"}, 7.24, "v6e-16"),
    "HuggingFaceTB/SmolLM3-3B": Published({"model_type": "smollm3"}, 3.08, "v6e-8"),
    "allenai/Olmo-3-1025-7B": Published({"model_type": "olmo3", **_OLMO_3}, 7.3, "v6e-16"),
    "microsoft/Phi-4-reasoning": Published({"model_type": "phi3", **_PHI_4}, 14.7, "v5p-32"),
}
PRESETS = {
    "Qwen/Qwen3.5-9B-Base": "dapo:qwen3.5-9b",
    "Qwen/Qwen3.5-35B-A3B-Base": "dapo:qwen3.5-35b-a3b",
    "openai/gpt-oss-20b": "dapo:gpt-oss-20b",
}


def write_config(folder, name):
    """Returns a model folder that holds only the config."""
    (folder / "config.json").write_text(json.dumps(MODELS[name].config))
    return str(folder)

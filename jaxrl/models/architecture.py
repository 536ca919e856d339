"""What a Hugging Face `config.json` says about a model, in the terms that the modules need."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.errors import UserError
from jaxrl.parallel.mesh import Dimensions

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one expert, in a mixture of experts
    norm_eps: float
    tied: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    rope_gain: float
    max_positions: int
    experts: int = 0
    top_k: int = 0
    normalize_gates: bool = False

    def dimensions(self) -> Dimensions:
        """The sizes that a mesh has to divide."""
        return {
            "number of experts": ("experts", self.experts or 1),
            "hidden size": ("embed", self.width),
            "number of key-value heads": ("heads", self.kv_heads),
            "MLP width": ("mlp", self.mlp_width),
            "vocabulary": ("vocab", self.vocab),
        }


def read_architecture(raw: dict[str, Any]) -> Architecture:
    from transformers import AutoConfig  # slow to import; it fills in each family's defaults and older spellings

    family = raw.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"Unsupported architecture {family!r}. Supported: {', '.join(FAMILIES)}.")
    try:
        hf = AutoConfig.for_model(**raw)
    except Exception as error:  # its validators share no narrower class
        raise UserError(f"The model's config.json is not valid: {' '.join(str(error).split())}") from error
    moe = family == "qwen3_moe"
    unsupported = {
        "quantised weights": bool(raw.get("quantization_config")),
        f"the activation {hf.hidden_act!r}": hf.hidden_act != "silu",
        "sliding-window attention": "sliding_attention" in (getattr(hf, "layer_types", None) or ())
        or (moe and hf.sliding_window is not None),
        "dense layers among its expert layers": moe and (bool(hf.mlp_only_layers) or hf.decoder_sparse_step != 1),
        "a partial rotary embedding": hf.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0,
    }
    for feature, present in unsupported.items():
        if present:
            raise UserError(f"Unsupported model: it has {feature}.")
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    bias = family != "qwen2" and hf.attention_bias
    frequencies, gain, max_positions = _rope(hf.rope_parameters, head_dim, hf.max_position_embeddings)
    return Architecture(
        family=family,
        vocab=hf.vocab_size,
        width=hf.hidden_size,
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        mlp_width=hf.moe_intermediate_size if moe else hf.intermediate_size,
        norm_eps=hf.rms_norm_eps,
        tied=hf.tie_word_embeddings,
        qk_norm=family.startswith("qwen3"),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and hf.mlp_bias,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        max_positions=max_positions,
        experts=hf.num_experts if moe else 0,
        top_k=hf.num_experts_per_tok if moe else 0,
        normalize_gates=moe and hf.norm_topk_prob,
    )


def _rope(rope: dict[str, Any], head_dim: int, max_positions: int) -> tuple[np.ndarray, float, int]:
    """Frequencies, the gain on cos and sin, and the longest sequence."""
    kind, theta, pairs = rope["rope_type"], rope["rope_theta"], np.arange(head_dim // 2)
    frequencies = theta ** (-2 * pairs / head_dim)
    # Dynamic scaling changes nothing up to the trained length, which is as far as a run may go.
    if kind in ("default", "dynamic"):
        return frequencies, 1.0, max_positions
    trained = rope.get("original_max_position_embeddings") or max_positions
    factor = rope.get("factor") or max_positions / trained
    gain = 1.0
    if kind == "linear":
        slowed = np.ones(len(pairs))
    elif kind == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    elif kind == "yarn":  # arXiv 2309.00071
        fast, slow = (
            head_dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, head_dim - 1)
        slowed = (pairs - fast) / max(slow - fast, 1e-3)
        both = rope.get("mscale") and rope.get("mscale_all_dim")
        up, down = (rope["mscale"], rope["mscale_all_dim"]) if both else (1, 0)
        stretch = 0.1 * math.log(max(factor, 1))
        gain = rope.get("attention_factor") or (1 + stretch * up) / (1 + stretch * down)
    else:
        raise UserError(f"Unsupported RoPE scaling {kind!r}. Supported: linear, dynamic, llama3, yarn.")
    slowed = np.clip(slowed, 0, 1)
    longest = max_positions if kind == "llama3" else max(max_positions, int(trained * factor))
    return frequencies * (1 - slowed + slowed / factor), gain, longest

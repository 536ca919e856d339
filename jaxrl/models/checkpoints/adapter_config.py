"""Reads PEFT's `adapter_config.json`, and refuses by name whatever in it is not implemented."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import UserError

# These say which tensors the adapter has. Its file says the same, so they need no reading.
_TARGETS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias")
# These change nothing in what a trained adapter computes.
_INERT = (
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "velora_config"),
    "fan_in_fan_out",  # PEFT turns it off for a linear layer
)
_READ = (
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "ensure_weight_tying"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"),
)
# The others, such as PiSSA, subtract the initial adapter from the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterConfig:
    """What an adapter's tensors do not say about themselves."""

    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilised: bool  # rsLoRA (arXiv 2312.03732)
    decomposed: bool  # DoRA (arXiv 2402.09353)
    keeps_tying: bool  # whether a saved embedding table is also a tied model's head

    @staticmethod
    def read(fields: Mapping[str, Any], where: str) -> "AdapterConfig":
        if refusal := _refusal(fields):
            raise UserError(f"Unsupported adapter: {where}/adapter_config.json has {refusal}.")
        return AdapterConfig(
            rank=fields.get("r", 8),
            alpha=fields.get("lora_alpha", 8),
            rank_pattern=fields.get("rank_pattern") or {},
            alpha_pattern=fields.get("alpha_pattern") or {},
            rank_stabilised=bool(fields.get("use_rslora")),
            decomposed=bool(fields.get("use_dora")),
            keeps_tying=bool(fields.get("ensure_weight_tying")),
        )

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _by_pattern(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.rank_stabilised else rank)


def _by_pattern(patterns: Mapping[str, float], module: str, default: float) -> float:
    """The value of the first pattern that matches the end of a module's path."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _refusal(fields: Mapping[str, Any]) -> str:
    """The first field that is refused, with its value and any way out. Empty if there is none."""
    merge_it = "Merge it with PEFT's merge_and_unload(), and set model.path to the result"
    if fields.get("peft_type") != "LORA":
        return f"peft_type={fields.get('peft_type')!r}, and only LORA is read"
    if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"init_lora_weights={start!r}, which may change the base model's weights. {merge_it}"
    if fields.get("revision") not in (None, "main"):
        return (
            f"revision={fields['revision']!r}. Download that revision of the base model, name its folder in "
            "base_model_name_or_path, and set revision to null"
        )
    for key, value in fields.items():
        if value and key not in (*_TARGETS, *_INERT, *_READ):
            return f"{key}={value!r:.80}, which is not implemented. {merge_it}"
    for key, pattern_key in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        if not _is_positive(fields.get(key, 8)):
            return f"{key}={fields[key]!r}, which is not a positive number"
        patterns = fields.get(pattern_key) or {}
        if not (
            isinstance(patterns, dict) and all(map(_is_positive, patterns.values())) and all(map(_is_regex, patterns))
        ):
            return f"{pattern_key}={patterns!r:.80}, which does not map regular expressions to positive numbers"
    return ""


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _is_regex(text: str) -> bool:
    try:
        re.compile(text)
    except re.error:
        return False
    return True

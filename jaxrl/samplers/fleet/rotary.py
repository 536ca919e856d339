"""The rotary settings that SGLang reads differently from transformers, in `layers/rotary_embedding/factory.py`.

In bfloat16 their effect can be too close to rounding for a probe to be sure of.
"""

import math
from typing import Any

from jaxrl.models.architecture import Architecture
from jaxrl.models.hf_config import FULL, SLIDING

_REMEDY = "docs/sglang.md has the flag that corrects it"


def tables_difference(rope: dict[str, Any], arch: Architecture) -> str:
    """`rotary_difference` for a whole model, whose `rope_parameters` may have a table for each kind of layer."""
    for mixer in arch.mixers:
        table = rope.get(SLIDING if mixer.window else FULL, rope)
        if mixer.rope and table and (difference := rotary_difference(table, mixer.rope.gain)):
            return difference
    return ""


def rotary_difference(rope: dict[str, Any], gain: float) -> str:
    """How SGLang's tables for these `rope_parameters` differ from the trainer's, whose gain is `gain`. Or empty."""
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "dynamic" and rope.get("alpha", rope.get("factor", 1)) != 1:
        return f"it applies dynamic rotary scaling at every length, which the trainer does not; {_REMEDY}"
    if kind == "yarn" and rope.keys() & {"attention_factor", "attn_factor"}:
        theirs = _yarn_gain(rope)
        if not math.isclose(theirs, gain, rel_tol=1e-3):
            return f"its YaRN attention factor is {theirs:.4g}, and the trainer's is {gain:.4g}; {_REMEDY}"
    return ""


def _yarn_gain(rope: dict[str, Any]) -> float:
    """SGLang ignores `attention_factor`. It has an `attn_factor`, which transformers ignores."""
    stretch = 0.1 * math.log(max(rope.get("factor") or 1, 1))
    gain = 1 + stretch
    if rope.get("mscale") is not None and rope.get("mscale_all_dim") is not None:
        gain = (1 + stretch * rope["mscale"]) / (1 + stretch * rope["mscale_all_dim"])
    return gain * rope.get("attn_factor", 1)

"""Reads the fields that most Hugging Face configs spell alike, into the specs of parts."""

import dataclasses
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxrl.errors import UserError
from jaxrl.models.parts.attention import AttentionSpec
from jaxrl.models.parts.feed_forward import ACTIVATIONS, Activation, MLPSpec
from jaxrl.models.parts.rotary import read_rope

if TYPE_CHECKING:
    import transformers

# The text model's config, with transformers' defaults filled in and its older spellings converted.
HFConfig: TypeAlias = "transformers.PreTrainedConfig"

# Values of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


def unsupported(feature: str) -> UserError:
    return UserError(f"Unsupported model: it has {feature}.")


def read_attention(hf: HFConfig, number: int, **changes: Any) -> AttentionSpec:
    """A layer's attention, with no biases or norms. Its window and rotary table follow `layer_types`, if there are any.

    `changes` are fields of the result.
    """
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    layer_type = hf.layer_types[number] if getattr(hf, "layer_types", None) else FULL
    rope = hf.rope_parameters.get(layer_type, hf.rope_parameters)
    if not rope or not {"rope_type", "rope_theta"} <= rope.keys():
        raise unsupported(f"no rope_type or no rope_theta in its rope_parameters for {layer_type}")
    if layer_type == SLIDING and not hf.sliding_window:
        raise unsupported(f"{SLIDING} in layer_types, but no sliding_window")
    # A proportional table spans the whole head, and is 0 for the channels that do not turn.
    share = 1.0 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1.0)
    spec = AttentionSpec(
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        window=hf.sliding_window if layer_type == SLIDING else None,
        rope=read_rope(rope, int(head_dim * share), hf.max_position_embeddings),
    )
    spec = dataclasses.replace(spec, **changes)
    if spec.window is not None and spec.window < 1:
        raise unsupported(f"a sliding_window of {spec.window}")
    if spec.kv_heads < 1 or spec.heads % spec.kv_heads:
        raise unsupported("a num_key_value_heads that does not divide its num_attention_heads")
    return spec


def read_activation(hf: HFConfig, field: str = "hidden_act") -> Activation:
    name = getattr(hf, field)
    if name not in ACTIVATIONS:
        raise unsupported(f"the activation {name!r} ({field})")
    return Activation(name)


def read_mlp(hf: HFConfig, *, bias: bool = False) -> MLPSpec:
    return MLPSpec(width=hf.intermediate_size, activation=read_activation(hf), bias=bias)


def rope_tables(hf: HFConfig) -> list[dict[str, Any]]:
    """The `rope_parameters` of each kind of layer, or the only ones."""
    return [table for table in hf.rope_parameters.values() if isinstance(table, dict)] or [hf.rope_parameters]

"""Where SGLang's model classes depart from a text model's checkpoint."""

import re
from collections.abc import Iterator

import torch

# The trainer sends only text and its weights, so these keep what the server started with, and never run.
_TOWER = re.compile(r"(model\.)?(visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector)\.")


def text_prefix(model: torch.nn.Module) -> str:
    """What the model calls the text model's `model.`. A multimodal one keeps that further down."""
    tables = (name for name, _ in model.named_parameters() if name.endswith("embed_tokens.weight"))
    return next(tables, "model.").removesuffix("embed_tokens.weight")


def served_name(name: str, prefix: str) -> str:
    """A tensor's name for a model whose `text_prefix` is `prefix`."""
    if name.startswith("model."):
        return prefix + name.removeprefix("model.")
    if name.startswith("lm_head.") and prefix.endswith(".model."):
        return prefix.removesuffix("model.") + name
    return name


def needed_parameters(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, int]]:
    """The parameters that a version must fill, each with how many of its entries."""
    for name, weight in model.named_parameters():
        if _TOWER.match(name):
            continue
        attention, _, projection = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")
        # Gemma 4's later layers read an earlier layer's keys and values, but SGLang builds weights for their own.
        if not getattr(model.get_submodule(attention), "is_kv_shared_layer", False):
            yield name, weight, weight.numel()
        elif projection == "qkv_proj":
            yield name, weight, model.get_submodule(attention).q_size * weight[0].numel()
        elif projection != "k_norm":
            yield name, weight, weight.numel()

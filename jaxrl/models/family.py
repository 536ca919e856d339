"""`Family`: everything that differs between kinds of model, declared in one class.

To add one, subclass it in a new file under `families/`. docs/adding-a-family.md has the steps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
from flax import nnx
from jaxtyping import Int

from jaxrl.kernels.paged.types import CacheArray, CacheSize
from jaxrl.models.architecture import Architecture, LayerSpec
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.checkpoints.tensors import Tensor
from jaxrl.models.hf_config import FULL, HFConfig, rope_tables
from jaxrl.models.parts.blocks import PreNormBlock
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.weight import Weight
from jaxrl.models.pattern import Stage, find_stages
from jaxrl.parallel.sharding import Layout, row_order


class Family(ABC):
    """The class reads a family's configs and checkpoints. An instance builds one model's modules for one mesh."""

    # The `model_type`s that it reads, the first being its name. With `NAME_text` among them, `NAME` is multimodal.
    model_types: ClassVar[tuple[str, ...]]

    # What it implements. A config that asks for more is refused.
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    partial_rotary: ClassVar[bool] = False  # whether `partial_rotary_factor` may be under 1
    per_layer_fields: ClassVar[tuple[str, ...]] = ()  # that `per_layer_config` may change

    fused: ClassVar[tuple[Fused, ...]] = ()  # the stored tensors that hold several of our weights
    chat_template: ClassVar[Path | None] = None  # a Jinja file, for a tokenizer that comes with none
    export_config: ClassVar[Mapping[str, object]] = {}  # what an export changes in `config.json`
    exports_precise_weights_in_float32: ClassVar[bool] = False  # whatever type the export is asked for
    sglang_follows_windows: ClassVar[bool] = True  # If not, a run whose sequences pass a window refuses its servers.

    def __init__(self, arch: Architecture, layout: Layout) -> None:
        self.arch = arch
        self.layout = layout

    # Configs and checkpoints

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        """Whether the model has each feature that is refused. A key completes "Unsupported model: it has ..."."""
        per_layer = sorted(set(hf.per_layer_attributes or ()) - set(cls.per_layer_fields))
        layer_types = sorted(set(getattr(hf, "layer_types", None) or ()) - set(cls.layer_types))
        is_partial = any(table.get("partial_rotary_factor", 1.0) != 1.0 for table in rope_tables(hf))
        return {
            f"a per_layer_config that changes {', '.join(per_layer)}": bool(per_layer),
            f"{', '.join(layer_types)} in layer_types": bool(layer_types),
            "a partial rotary embedding (partial_rotary_factor)": is_partial and not cls.partial_rotary,
            "attention in both directions (is_causal)": getattr(hf, "is_causal", True) is False,
            "no layers (num_hidden_layers)": hf.num_hidden_layers < 1,
        }

    @classmethod
    @abstractmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        """Reads one layer from a config that has no unsupported feature."""

    @classmethod
    def read_architecture(cls, hf: HFConfig) -> Architecture:
        layers = tuple(cls.read_layer(hf, number) for number in range(hf.num_hidden_layers))
        reaches = [layer.mixer.rope.max_positions for layer in layers if layer.mixer.rope]
        return Architecture(
            family=cls.model_types[0],
            vocab=hf.vocab_size,
            width=hf.hidden_size,
            layer_specs=layers,
            norm_eps=hf.rms_norm_eps,
            tied=hf.tie_word_embeddings,
            max_positions=min(reaches, default=hf.max_position_embeddings),
        )

    @classmethod
    def rename_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gives a checkpoint's tensors the names that the weights are stored under, where several spellings exist."""
        return tensors

    @classmethod
    def module_name(cls, stored: str) -> str:
        """transformers' name for a stored tensor once it is loaded, which is the one that PEFT uses."""
        return stored

    # Modules and weights

    def embedding_and_head(self) -> EmbeddingAndHead:
        """Builds what comes before and after the layers, with a `Weight` in place of each array."""
        return EmbeddingAndHead(self.arch)

    def block(self, layer: LayerSpec) -> nnx.Module:
        """Builds a layer, likewise. It is called with the residual and a `LayerCall`, and returns the residual."""
        return PreNormBlock(self.arch, layer)

    def describe(self, name: str, weight: Weight) -> Weight:
        """Adds what a weight's own module cannot know, such as its name in checkpoints. `name` has no layer number."""
        return weight

    def stages(self) -> list[Stage]:
        """How the layers are stacked and scanned."""
        return find_stages(self.arch.layer_specs)

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        """Which token of a packed row lies at each place, over the context shards."""
        return row_order(row_length, self.layout.context)

    # What follows from the layers

    @property
    def attention_kernel(self) -> str:
        """Its name, for the log."""
        return " and ".join(dict.fromkeys(mixer.kernel_name(self.layout.platform) for mixer in self.arch.mixers))

    @property
    def page_multiple(self) -> int:
        """What the sampler's page size must be a multiple of."""
        return math.lcm(*(mixer.page_multiple for mixer in self.arch.mixers))

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        """The arrays that each layer keeps for the sampler."""
        return [layer.mixer.describe_cache(size, self.layout) for layer in self.arch.layer_specs]

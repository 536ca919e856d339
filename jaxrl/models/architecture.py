"""A model's sizes and options, as its family reads them from a Hugging Face `config.json`.

A spec describes a part of a layer by plain values, and builds its module. Layers with equal specs share compiled code.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from jaxrl.kernels.attention import KERNELS, keys_scored
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache
from jaxrl.models.parts.call import Inputs, Part, Prepared
from jaxrl.models.parts.rotary import Rope, rotation_at
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout


@dataclass(frozen=True, kw_only=True)
class MixerSpec(ABC):
    """The part of a layer that looks at earlier tokens: attention of some kind."""

    module_name: ClassVar[str] = "self_attn"  # in checkpoints
    shares_prompts: ClassVar[bool] = True  # whether a group's responses can follow one packed copy of their prompt

    heads: int
    window: int | None = None  # the keys that a query sees, its own included. None for all, and 0 if it has a state
    rope: Rope | None = None
    lends_keys: bool = False  # whether later layers attend to this one's keys and values
    keys_from: int | None = None  # the layer whose keys and values it attends to, having none of its own

    @abstractmethod
    def build(self, arch: "Architecture") -> Part:
        """The module, with a `Weight` in place of each array."""

    @abstractmethod
    def dimensions(self) -> Dimensions:
        """The sizes that a mesh has to divide."""

    @abstractmethod
    def describe_cache(self, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
        """The arrays that it keeps for the sampler."""

    def prepare(self, inputs: Inputs, cache: LayerCache | None) -> Prepared:
        """What a pass computes once, for all layers with this spec. `cache` is the one that such a layer reads."""
        return Prepared(rotation_at(self.rope, inputs.positions, inputs.layout) if self.rope else None)

    @property
    def page_multiple(self) -> int:
        """What the sampler's page size must be a multiple of."""
        return 1

    def kernel_name(self, platform: str) -> str:
        return KERNELS[platform].name

    # What it costs, for MFU and for plans. Widths are values for each token, over all heads.

    @property
    @abstractmethod
    def query_width(self) -> int: ...

    @property
    @abstractmethod
    def output_width(self) -> int:
        """Of the input of the output projection."""

    @property
    @abstractmethod
    def key_value_width(self) -> int:
        """Of what context shards gather from each other."""

    @property
    def state_width(self) -> int:
        """Of a sequence's recurrent state."""
        return 0

    def keys_seen(self, positions: Int[np.ndarray, " tokens"]) -> float:
        """The keys that tokens at these positions attend to, in all."""
        earlier_keys = positions if self.window is None else np.minimum(positions, self.window - 1)
        return float(earlier_keys.sum(dtype=np.int64) + len(positions))

    def keys_scored(self, row_length: int, sequence_length: int, layout: Layout) -> float:
        """The keys that the kernel scores for an average query, masked ones included."""
        return keys_scored(row_length, sequence_length, self.window, layout)


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec(ABC):
    """The part of a layer that works on each token alone."""

    width: int  # of the MLP, or of one expert
    experts: int = 0
    top_k: int = 0  # experts for each token

    @abstractmethod
    def build(self, arch: "Architecture") -> Part:
        """The module, with a `Weight` in place of each array."""

    def dimensions(self) -> Dimensions:
        """The sizes that a mesh has to divide."""
        return {"MLP width": Dimension("mlp", self.width)}

    @property
    def shared_width(self) -> int:
        """Of an MLP beside the experts, which every token goes through."""
        return 0

    @property
    def records_routes(self) -> bool:
        """Whether a server's record of this layer's routes means anything."""
        return False


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A whole model. A family that needs more subclasses this."""

    family: str  # the first of its family's `model_types`
    vocab: int
    width: int  # the hidden size
    layer_specs: tuple[LayerSpec, ...]
    norm_eps: float
    tied: bool  # whether the embedding table is also the output head
    max_positions: int
    zero_centred_norms: bool = False  # whether a norm multiplies by 1 + its weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def mixers(self) -> list[MixerSpec]:
        """The distinct ones, in order."""
        return list(dict.fromkeys(layer.mixer for layer in self.layer_specs))

    @property
    def heads(self) -> int:
        """The most that a layer has."""
        return max(layer.mixer.heads for layer in self.layer_specs)

    @property
    def experts(self) -> int:
        """In each layer that has any. 0 in a dense model."""
        return max(layer.feed_forward.experts for layer in self.layer_specs)

    @property
    def top_k(self) -> int:
        return max(layer.feed_forward.top_k for layer in self.layer_specs)

    @property
    def routed_layers(self) -> tuple[int, ...]:
        return tuple(number for number, layer in enumerate(self.layer_specs) if layer.feed_forward.experts)

    @property
    def residual_width(self) -> int:
        """How many values each token carries from one layer to the next."""
        return self.width

    @property
    def side_width(self) -> int:
        """How many values each token keeps through a whole pass, beside the residual."""
        return sum(layer.mixer.key_value_width for layer in self.layer_specs if layer.mixer.lends_keys)

    def dimensions(self) -> Dimensions:
        """The sizes that a mesh has to divide."""
        dimensions = {
            "number of experts": Dimension("experts", self.experts or 1),
            "hidden size": Dimension("embed", self.width),
        }
        for number, layer in enumerate(self.layer_specs):
            for name, dimension in {**layer.mixer.dimensions(), **layer.feed_forward.dimensions()}.items():
                if dimensions.setdefault(name, dimension) != dimension and dimension not in dimensions.values():
                    dimensions[f"{name} in layer {number}"] = dimension
        return dimensions | {"vocabulary": Dimension("vocab", self.vocab)}

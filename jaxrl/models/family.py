"""`Family`: everything that differs between kinds of model, declared in one class.

To add a family, subclass `Standard` or `Family` in a new file under `families/`, and list it in that package's table.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.tensors import Tensor
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.moe import Routes
from jaxrl.models.parts.weight import Weight
from jaxrl.parallel.sharding import Layout

if TYPE_CHECKING:
    import transformers

BlockT = TypeVar("BlockT", bound=nnx.Module)

# What passes from layer to layer. A family may carry several streams, on a first axis.
Residual = Float[Array, "... tokens width"]
# Traced in training, which scans over the layers. A plain number in sampling, which unrolls them.
LayerNumber = Int[Array, ""] | int
# The new residual, the layer's new cache if it is sampling, and the routes if it has experts.
LayerOutput = tuple[Residual, LayerCache | None, Routes | None]
# Runs one layer, given its block with the weights bound, the residual, its number and any routes to replay.
RunLayer = Callable[[BlockT, Residual, LayerNumber, Routes | None], LayerOutput]


class Family(ABC, Generic[BlockT]):
    """The class reads a family's configs and checkpoints. An instance builds and runs one model on one mesh."""

    chat_template: ClassVar[Path | None] = None  # a Jinja file, for a tokenizer that comes with none
    export_config: ClassVar[Mapping[str, object]] = {}  # what an export changes in `config.json`
    exports_precise_weights_in_float32: ClassVar[bool] = False  # whatever type the export is asked for

    attention_kernel: str  # its name, for the log
    shares_prompts: bool  # whether a group's responses can attend to one packed copy of their prompt

    def __init__(self, arch: Architecture, layout: Layout) -> None:
        self.arch = arch
        self.layout = layout

    # Configs and checkpoints

    @classmethod
    @abstractmethod
    def unsupported_features(cls, hf: "transformers.PreTrainedConfig") -> dict[str, bool]:
        """Whether the model has each feature that is refused. A key completes "Unsupported model: it has ..."."""

    @classmethod
    @abstractmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        """Reads a config that has no unsupported feature."""

    @classmethod
    def fp8_block(cls, config: Mapping[str, object]) -> tuple[int, int] | None:
        """The rows and columns that share a scale, from `config.json`. None if quantised tensors are not read."""
        return None

    @classmethod
    def rename_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gives a checkpoint's tensors the names that the weights are stored under, where several spellings exist."""
        return tensors

    # Modules and weights

    def embedding_and_head(self) -> EmbeddingAndHead:
        """Builds what comes before and after the layers, with a `Weight` in place of each array."""
        return EmbeddingAndHead(self.arch)

    @abstractmethod
    def block(self) -> BlockT:
        """Builds a layer, likewise. It has the weights of every kind of layer."""

    def describe(self, name: str, weight: Weight) -> Weight:
        """Adds what a weight's own module cannot know, such as its name in checkpoints or the layers that have it."""
        return weight

    # Training

    @abstractmethod
    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        """Which token of a row lies at each place, over the context shards."""

    @abstractmethod
    def packed(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], visible_until: Int[Array, " tokens"]
    ) -> RunLayer[BlockT]:
        """Returns the function that runs a layer over these packed rows."""

    # Sampling

    @property
    def page_multiple(self) -> int:
        """What the sampler's page size must be a multiple of."""
        return 1

    @abstractmethod
    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        """The arrays that each layer keeps for the sampler."""

    @abstractmethod
    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer[BlockT]:
        """Returns the function that runs a layer over these new tokens of cached sequences."""

    # The cost of attention

    @abstractmethod
    def keys_seen(self, positions: Int[np.ndarray, " tokens"]) -> float:
        """The keys that tokens at these positions attend to in all, in an average layer. MFU counts these."""

    @abstractmethod
    def keys_scored(self, row_length: int, sequence_length: int) -> float:
        """The keys that the kernel scores for an average query, masked ones included. A plan's speed counts these."""

"""What `Transformer` and the sampler need of a family of models."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.layers import Lora, Weight

# From a bound block, the residual, the layer's number and the routes to replay,
# to the new residual, the layer's new cache, if it has one, and the routes.
RunLayer = Callable[[Any, jax.Array, Any, Any], tuple[jax.Array, Any, Any]]


class Family(Protocol):
    attention_kernel: str
    shares_prompts: bool
    page_multiple: int = 1  # what the sampler's page size must be a multiple of

    def ends(self) -> Any:
        """The module for what comes before and after the layers, with descriptions for weights."""

    def block(self, lora: Lora) -> Any:
        """The same for a layer."""

    def describe(self, name: str, weight: Weight) -> Weight:
        """Adds the traits that a weight's own module cannot know."""

    def row_order(self, row_length: int) -> np.ndarray:
        """Which token of a row lies at each place, over the context shards."""

    def keys_seen(self, positions: np.ndarray) -> float:
        """The keys that tokens at these positions attend to in all, in an average layer."""

    def packed(self, tokens: jax.Array, positions: jax.Array, visible_until: jax.Array) -> RunLayer:
        """Over packed rows. The layer's number is traced."""

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        """The arrays that each layer keeps for the sampler."""

    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer:
        """Over new tokens of cached sequences. A layer returns its new cache."""

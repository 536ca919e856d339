"""What the parts of a layer are given beside their input, and where they leave what they make beside their output."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array, Float, Int, Integer

from jaxrl.kernels.paged.attention import PagedAttention
from jaxrl.kernels.paged.types import LayerCache, PagedBatch
from jaxrl.models.parts.rotary import Rotation
from jaxrl.parallel.sharding import Layout

# The experts that each token goes to in one layer.
Routes = Integer[Array, "tokens top_k"]
# One layer's keys and values, for later layers. In sampling this is its cache.
LentKeys = dict[str, Array]


class Inputs(NamedTuple):
    """What all layers of a pass share. Training gives `visible_until`, and sampling gives `batch`."""

    tokens: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    layout: Layout
    visible_until: Int[Array, " tokens"] | None = None
    batch: PagedBatch | None = None


class Prepared(NamedTuple):
    """What a pass computes once for all layers of a kind."""

    rotation: Rotation | None
    paged: PagedAttention | None = None


@dataclass(kw_only=True)
class LayerCall:
    """One run of one layer."""

    inputs: Inputs
    prepared: Prepared
    # Traced in training. In sampling, layers with equal specs share a trace, and get the number of the first.
    number: Int[Array, ""] | int
    layer_input: Float[Array, "tokens layer_width"] | None  # its own embedding of the tokens, if the model has those
    borrowed: LentKeys | None  # from the layer that its mixer's `keys_from` names
    replayed: Routes | None = None

    # The parts fill these in.
    cache: LayerCache  # comes as the last pass left it. Empty in training
    routes: Routes | None = None
    lent: LentKeys | None = None

    @property
    def layout(self) -> Layout:
        return self.inputs.layout


@runtime_checkable
class Part(Protocol):
    """A mixer or a feed-forward module."""

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]: ...

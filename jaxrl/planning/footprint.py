"""Counts the memory that one model's weights and passes take on one device, by arithmetic on their shapes."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxrl.config import Config
from jaxrl.kernels.exchange import HEADROOM
from jaxrl.kernels.fused_head import scratch_bytes
from jaxrl.models.architecture import LayerSpec, MixerSpec
from jaxrl.models.parts.weight import Weight
from jaxrl.models.stacks import Stack
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import RULES, Layout, gathered, round_up

_TPU_LANES = 128
_KL_TILE = 512  # tokens
# Where one turn of a scan runs several layers, the compiler holds this share of the others' arrays beside the largest.
_OVERLAP = 0.5
_OVERLAP_ON_CPU = 1.0  # Its scheduler runs side by side all that it can.

# Bytes, by what they hold.
Parts = dict[str, float]


class LayerKind(NamedTuple):
    """The layers of one stack. Sizes are those of one layer on one device, with its weights gathered for use."""

    spec: LayerSpec
    layers: int
    dense: float  # parameters in its matrices, but for the experts'
    experts: float
    projected: float  # values that its matrices make of each token, but for the experts'
    extra_norms: int  # as wide as the residual, beyond the usual two


class Footprint:
    """What one model takes on one device. Weights are counted in parameters, and all else in bytes."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.arch = model.arch
        self._stacks = model.stacks
        self.layout = layout
        self.itemsize = np.dtype(layout.dtype).itemsize  # of the compute type
        self.tensor_shards = layout.shards("heads")
        self._stack_itemsize = np.dtype(layout.stack_dtype).itemsize
        weights = model.weights.values()
        self._shards = {axis: layout.shards(axis) for axis in RULES}

        self._trained_weights = [weight for name, weight in model.weights.items() if model.is_trained(name)]
        self._trains_all = not model.lora.rank
        self.stored = self.count(weights)
        self.trained = self.count(self._trained_weights)
        self.frozen = self.stored - self.trained

    @functools.cached_property
    def kinds(self) -> list[LayerKind]:
        return [self._kind(stack) for stack in self._stacks]

    @functools.cached_property
    def _gradients(self) -> tuple[float, list[float]]:
        """The size of the layers' gradients in all, and of each of the others."""
        trained = self._trained_weights
        in_layers = sum(self._padded_count(weight) for weight in trained if "layers" in weight.axes)
        return in_layers, [self._padded_count(weight) for weight in trained if "layers" not in weight.axes]

    def count(self, weights: Iterable[Weight], *, whole: bool = False) -> int:
        """A device's parameters of these weights: as they are stored or, with `whole`, gathered for use."""
        return sum(math.prod(self._shard_shape(weight, whole=whole)) for weight in weights)

    def layer_inputs(self, tokens: int) -> float:
        """The inputs of all layers, which every kind of rematerialisation keeps."""
        return self.arch.layers * tokens * self.arch.residual_width * self._stack_itemsize

    def update_scratch(self, config: Config, tokens: int, *, fused_head: bool, exact_kls: int) -> Parts:
        """The train step's scratch at its peak: in the head, at the end of a backward pass, or in the optimiser."""
        trained = self._trained_weights
        in_layers, outside_layers = self._gradients
        gradient_sum = 4 * (in_layers + sum(outside_layers))
        kept = self._kept_for_backward(config.memory.remat, tokens)
        vocab = self.arch.vocab / self.tensor_shards
        # An exact KL gathers both output tables whole, with copies of the gradient and a few tiles of logits.
        exact_kl = vocab * (self.arch.width * (4 * self.itemsize + 4) + 7 * 4 * min(tokens, _KL_TILE))
        # On TPU, each layer's weights are cast as the layer runs.
        on_tpu = self.layout.platform == "tpu"
        cast = self._cast_copies(weight for weight in trained if not (on_tpu and "layers" in weight.axes))
        head = 0
        if fused_head:
            head = scratch_bytes(self.arch.vocab, self.arch.width, tokens, self.layout, trained=self._trains_all)
        in_head = {
            "gradients": gradient_sum,
            "cast_weights": cast,
            "activations": kept + head + exact_kls * exact_kl,
        }
        in_backward = {
            # Each layer's gradient goes straight into the sum. The head's comes first, and waits for the embedding's.
            "gradients": gradient_sum + 4 * max(outside_layers, default=0),
            "cast_weights": cast,
            "activations": kept + self._layer_backward(tokens),
        }
        in_optimizer = {
            "gradients": gradient_sum,
            # Offloaded moments come over a layer at a time, but those of the embedding and the head come whole.
            "activations": 8 * sum(outside_layers) if config.memory.offload_optimizer else 0,
        }
        return max(in_head, in_backward, in_optimizer, key=lambda parts: sum(parts.values()))

    def forward_scratch(self, tokens: int) -> float:
        """The scratch of a pass that takes no gradient."""
        return self._layer_backward(tokens) / 2

    def activations(self, tokens: int) -> float:
        """The working arrays of the backward pass of the layer that needs the most."""
        return max(self._working_arrays(kind, tokens) for kind in self.kinds)

    def _kind(self, stack: Stack) -> LayerKind:
        matrices = [weight for weight in stack.weights.values() if len(weight.shape) > 2]
        projections = [weight for weight in matrices if "experts" not in weight.axes]
        dense = self.count(projections, whole=True)
        experts = self.count(matrices, whole=True) - dense
        shapes = [self._shard_shape(weight, whole=True) for weight in projections if not weight.adapter]
        projected = sum(math.prod(shape[:-1]) for shape in shapes if shape[-2] > 1)  # A convolution has one row.
        norms = sum("norm" in name and weight.shape[1:] == (self.arch.width,) for name, weight in stack.weights.items())
        layers = len(stack.layers)
        return LayerKind(stack.spec, layers, dense / layers, experts / layers, projected / layers, max(0, norms - 2))

    def _working_arrays(self, kind: LayerKind, tokens: int) -> float:
        """Those of one layer's backward pass. Norms and rotations work in float32."""
        itemsize = self.itemsize
        feed_forward = kind.spec.feed_forward
        total: float = tokens * (self.arch.residual_width + 2 * kind.extra_norms * self.arch.width) * (itemsize + 4)
        total += self._mixer_arrays(kind.spec.mixer, tokens)
        dense_width = feed_forward.shared_width if feed_forward.experts else feed_forward.width
        total += 5 * itemsize * tokens * dense_width / self.tensor_shards
        if not feed_forward.experts:
            return total
        exchanges = self.layout.shards("experts") > 1
        routed_rows = tokens * feed_forward.top_k * (HEADROOM if exchanges else 1)
        buffers = 10 if exchanges else 3
        return total + itemsize * buffers * routed_rows * (self.arch.width + feed_forward.width / self.tensor_shards)

    def _mixer_arrays(self, mixer: MixerSpec, tokens: int) -> float:
        itemsize = self.itemsize
        total = tokens * (mixer.query_width + mixer.output_width) * (2 * itemsize + 4)
        total += 2 * itemsize * mixer.key_value_width * tokens * (self.layout.context - 1)
        if mixer.state_width:
            # The convolutions work in float32. Context shards carry a second set of values through the recurrence.
            total += 4 * 4 * tokens * (mixer.query_width + mixer.output_width * (self.layout.context > 1))
        return total / self.tensor_shards

    def _shard_shape(self, weight: Weight, *, whole: bool = False) -> list[int]:
        axes = gathered(weight.axes) if whole else weight.axes
        return [size // self._shards[axis] if axis else size for size, axis in zip(weight.shape, axes, strict=True)]

    def _padded_count(self, weight: Weight) -> float:
        """The size of a weight's gradient, with the padding that a TPU adds to an array's last axis.

        For about a third of the gradients, the compiler puts the narrow axis last.
        """
        shape = self._shard_shape(weight)
        narrow = min(shape[-2:]) if self.layout.platform == "tpu" and len(shape) > 1 else _TPU_LANES
        return math.prod(shape) * (2 + round_up(narrow, _TPU_LANES) / narrow) / 3

    def _cast_copies(self, weights: Iterable[Weight]) -> float:
        """Copies of float32 weights in the compute type, which the compiler makes ahead of its loops."""
        return self.itemsize * self.count(weights) if self.itemsize < 4 else 0

    def _kept_for_backward(self, remat: str, tokens: int) -> float:
        """What the forward pass of all layers keeps for the backward pass."""
        arch = self.arch
        kept = 2.0 * tokens * arch.side_width * self._stack_itemsize  # with its gradient
        if remat == "offload" and self.layout.platform != "cpu":
            return kept + 3 * self.layer_inputs(tokens) / arch.layers  # on their way to or from the host
        kept += self.layer_inputs(tokens)
        for kind in self.kinds if remat in ("attention", "none") else ():
            mixer = kind.spec.mixer
            attended = mixer.output_width * self._stack_itemsize + 4 * mixer.heads
            per_token = 0 if mixer.state_width else attended / self.tensor_shards  # A recurrence always runs again.
            if remat == "none":
                # The output of a dense MLP goes only into the next layer's input, unless it has a norm of its own.
                unused = 0 if kind.spec.feed_forward.experts or kind.extra_norms else arch.width
                per_token += (kind.projected - unused) * self._stack_itemsize
            kept += kind.layers * tokens * per_token
        return kept

    def _layer_backward(self, tokens: int) -> float:
        """The layers' backward pass at its peak: working arrays, and weights that are gathered for use."""
        dense_copies = 2 if self._trains_all else 1  # with the layer's gradient, on its way into the sum
        # The exchange is rematerialised inside the layer, and sums its rounds' gradients.
        copies = 4 if self.layout.shards("experts") > 1 else 2
        overlap = _OVERLAP_ON_CPU if self.layout.platform == "cpu" else _OVERLAP
        peaks = []
        for _, period in itertools.groupby(self.kinds, key=lambda kind: kind.layers):
            each = [
                self.itemsize * (dense_copies * kind.dense + copies * kind.experts) + self._working_arrays(kind, tokens)
                for kind in period
            ]
            peaks.append(max(each) + overlap * (sum(each) - max(each)))
        return max(peaks)


@functools.lru_cache(maxsize=16)
def footprint_of(model: Transformer, layout: Layout) -> Footprint:
    """A search asks for the same few, thousands of times."""
    return Footprint(model, layout)

"""Counts the memory that one model's weights and passes take on one device, by arithmetic on their shapes."""

import math
from collections.abc import Iterable

import numpy as np

from jaxrl.config import Config
from jaxrl.kernels.exchange import HEADROOM
from jaxrl.models.parts.weight import Weight
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import Layout, gathered, round_up

_TPU_LANES = 128
_KL_TILE = 512  # tokens

# Bytes, by what they hold.
Parts = dict[str, float]


class Footprint:
    """What one model takes on one device. Weights are counted in parameters, and all else in bytes."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.arch = model.arch
        self.layout = layout
        self.itemsize = np.dtype(layout.dtype).itemsize  # of the compute type
        self.tensor_shards = layout.shards("heads")
        self._stack_itemsize = np.dtype(layout.stack_dtype).itemsize
        weights = model.weights.values()
        self._shards = {axis: layout.shards(axis) for weight in weights for axis in weight.axes if axis}

        self._trained_weights = [weight for name, weight in model.weights.items() if model.is_trained(name)]
        self.stored = self.count(weights)
        self.trained = self.count(self._trained_weights)
        self.frozen = self.stored - self.trained

        matrices = [weight for weight in weights if "layers" in weight.axes and len(weight.shape) > 2]
        self._projections = [weight for weight in matrices if "experts" not in weight.axes]
        # Of one layer, gathered for use.
        self.dense_per_layer = self.count(self._projections, whole=True) / self.arch.layers
        self.experts_per_layer = self.count(matrices, whole=True) / self.arch.layers - self.dense_per_layer

    def count(self, weights: Iterable[Weight], *, whole: bool = False) -> int:
        """A device's parameters of these weights: as they are stored or, with `whole`, gathered for use."""
        return sum(math.prod(self._shard_shape(weight, whole=whole)) for weight in weights)

    def layer_inputs(self, tokens: int) -> float:
        """The inputs of all layers, which every kind of rematerialisation keeps."""
        return self.arch.layers * tokens * self.arch.residual_width * self._stack_itemsize

    def update_scratch(self, config: Config, tokens: int, accumulates: bool, exact_kls: int) -> Parts:
        """The train step's scratch at its peak: in the head, at the end of a backward pass, or in the optimiser."""
        trained = self._trained_weights
        in_layers = sum(self._padded_count(weight) for weight in trained if "layers" in weight.axes)
        outside_layers = [self._padded_count(weight) for weight in trained if "layers" not in weight.axes]
        gradient_sum = 4 * (in_layers + sum(outside_layers))
        kept = self._kept_for_backward(config.memory.remat, tokens)
        vocab = self.arch.vocab / self.tensor_shards
        # An exact KL gathers both output tables whole, with copies of the gradient and a few tiles of logits.
        exact_kl = vocab * (self.arch.width * (4 * self.itemsize + 4) + 7 * 4 * min(tokens, _KL_TILE))
        # On TPU, each layer's weights are cast as the layer runs.
        on_tpu = self.layout.platform == "tpu"
        cast = self._cast_copies(weight for weight in trained if not (on_tpu and "layers" in weight.axes))
        # The head's gradient comes first, and waits for the rest unless there is a sum to add it to.
        waiting = gradient_sum if accumulates else 4 * max(outside_layers, default=0)
        in_head = {
            "gradients": gradient_sum if accumulates else 0,
            "cast_weights": cast,
            "activations": kept + exact_kls * exact_kl,
        }
        in_backward = {
            "gradients": self._stack_itemsize * in_layers + waiting,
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
        """The working arrays of one layer's backward pass. Norms and rotations work in float32."""
        arch = self.arch
        itemsize = self.itemsize
        layer = arch.layer_specs[-1]
        query_width = layer.mixer.query_width / self.tensor_shards
        key_width = layer.mixer.key_value_width / 2 / self.tensor_shards
        mlp_width = layer.feed_forward.width / self.tensor_shards
        total = tokens * (arch.residual_width * (itemsize + 4) + query_width * (4 * itemsize + 8))
        total += 4 * itemsize * key_width * tokens * (self.layout.context - 1)
        if not arch.experts:
            return total + 5 * itemsize * tokens * mlp_width
        exchanges = self.layout.shards("experts") > 1
        routed_rows = tokens * arch.top_k * (HEADROOM if exchanges else 1)
        buffers = 10 if exchanges else 3
        return total + itemsize * buffers * routed_rows * (arch.width + mlp_width)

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
        if remat == "offload" and self.layout.platform != "cpu":
            return 3 * self.layer_inputs(tokens) / arch.layers  # on their way to or from the host
        kept = self.layer_inputs(tokens)
        if remat in ("attention", "none"):
            mixers = [layer.mixer for layer in arch.layer_specs]
            per_token = sum(mixer.output_width * self._stack_itemsize + 4 * mixer.heads for mixer in mixers)
            kept += tokens * per_token // self.tensor_shards
        if remat == "none":
            shapes = [self._shard_shape(weight, whole=True) for weight in self._projections if not weight.adapter]
            # The output of a dense MLP goes only into the next layer's input.
            outputs = sum(math.prod(shape[:-1]) for shape in shapes) - (0 if arch.experts else arch.layers * arch.width)
            kept += tokens * outputs * self._stack_itemsize
        return kept

    def _layer_backward(self, tokens: int) -> float:
        """One layer's backward pass: its working arrays, and its weights, gathered for use."""
        # The exchange is rematerialised inside the layer, and sums its rounds' gradients.
        copies = 4 if self.layout.shards("experts") > 1 else 2
        return self.itemsize * (self.dense_per_layer + copies * self.experts_per_layer) + self.activations(tokens)

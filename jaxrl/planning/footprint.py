"""What one model's weights and passes take on one device, by arithmetic on their shapes."""

import math
from collections.abc import Iterable

import numpy as np

from jaxrl.config import Config
from jaxrl.models.layers import Weight
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import Layout, gathered, round_up

_TPU_LANES = 128
_KL_TILE = 512  # tokens

# Bytes, by what they hold.
Parts = dict[str, float]


class Footprint:
    """What one model takes on one device. Weights are counted in entries, and all else in bytes."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.model, self.arch, self.layout = model, model.arch, layout
        self.bytes, self.tensor = np.dtype(layout.dtype).itemsize, layout.shards("heads")
        # DeepSeek-V4 carries several residual streams from layer to layer.
        self._residual = self.arch.width * getattr(getattr(self.arch, "deepseek", None), "streams", 1)
        self._shards = {axis: layout.shards(axis) for w in model.weights.values() for axis in w.axes if axis}
        self._trained = [weight for name, weight in model.weights.items() if model.is_trained(name)]
        self.stored, self.trained = self.count(model.weights.values()), self.count(self._trained)
        self.frozen = self.stored - self.trained
        self._stacked = np.dtype(layout.stack_dtype).itemsize
        matrices = [w for w in model.weights.values() if "layers" in w.axes and len(w.shape) > 2]
        self._projections = [w for w in matrices if "experts" not in w.axes]
        # Of one layer, gathered for use.
        self.dense = self.count(self._projections, whole=True) / self.arch.layers
        self.experts = self.count(matrices, whole=True) / self.arch.layers - self.dense

    def count(self, weights: Iterable[Weight], *, whole: bool = False) -> int:
        return sum(math.prod(self._shape(weight, whole=whole)) for weight in weights)

    def routed_rows(self, tokens: int) -> float:
        """Rows that a device's experts get. An exchange has room for a quarter more than an even share."""
        return tokens * self.arch.top_k * (1.25 if self.layout.shards("experts") > 1 else 1)

    def layer_inputs(self, tokens: int) -> float:
        return self.arch.layers * tokens * self._residual * self._stacked

    def update(self, config: Config, tokens: int, accumulates: bool, exact_kls: int) -> Parts:
        """The train step's scratch: at the start or the end of a micro-batch's backward pass, or in the optimiser."""
        in_layers = sum(self._padded(weight) for weight in self._trained if "layers" in weight.axes)
        at_ends = [self._padded(weight) for weight in self._trained if "layers" not in weight.axes]
        total = 4 * (in_layers + sum(at_ends))
        kept, vocab = self._kept(config.memory.remat, tokens), self.arch.vocab / self.tensor
        # An exact KL gathers both output tables whole, with copies of the gradient and a few tiles of logits.
        comparing = vocab * (self.arch.width * (4 * self.bytes + 4) + 7 * 4 * min(tokens, _KL_TILE))
        # On TPU, each layer's weights are cast as the layer runs.
        cast = self._cast(w for w in self._trained if "layers" not in w.axes or self.layout.platform != "tpu")
        head = {
            "gradients": total * accumulates,
            "cast_weights": cast,
            "activations": kept + exact_kls * comparing,
        }
        backward = {
            # The head's gradient comes first, and waits for the rest unless there is a total to add it to.
            "gradients": self._stacked * in_layers + (total if accumulates else 4 * max(at_ends, default=0)),
            "cast_weights": cast,
            "activations": kept + self._layer(tokens),
        }
        # Offloaded moments come over a layer at a time, but those of the ends come whole.
        stepping = {"gradients": total, "activations": 8 * sum(at_ends) * config.memory.offload_optimizer}
        return max(head, backward, stepping, key=lambda parts: sum(parts.values()))

    def forward(self, tokens: int) -> float:
        return self._layer(tokens) / 2

    def _shape(self, weight: Weight, *, whole: bool = False) -> list[int]:
        axes = gathered(weight.axes) if whole else weight.axes
        return [size // self._shards[axis] if axis else size for size, axis in zip(weight.shape, axes, strict=True)]

    def _padded(self, weight: Weight) -> float:
        """A TPU pads an array's last axis to its lanes. For about a third of the gradients that is the narrow one."""
        shape = self._shape(weight)
        narrow = min(shape[-2:]) if self.layout.platform == "tpu" and len(shape) > 1 else _TPU_LANES
        return math.prod(shape) * (2 + round_up(narrow, _TPU_LANES) / narrow) / 3

    def _cast(self, weights: Iterable[Weight]) -> float:
        """The compiler casts float32 weights whole, ahead of its loops."""
        return self.bytes * self.count(weights) if self.bytes < 4 else 0

    def _kept(self, remat: str, tokens: int) -> float:
        """From the forward pass of all layers, for the backward pass."""
        arch = self.arch
        if remat == "offload" and self.layout.platform != "cpu":
            return 3 * self.layer_inputs(tokens) / arch.layers  # on their way to or from the host
        kept = self.layer_inputs(tokens)
        if remat in ("attention", "none"):
            kept += arch.layers * tokens * arch.heads // self.tensor * (arch.head_dim * self._stacked + 4)
        if remat == "none":
            shapes = [self._shape(weight, whole=True) for weight in self._projections if not weight.adapter]
            # The output of a dense MLP goes only into the next layer's input.
            outputs = sum(math.prod(shape[:-1]) for shape in shapes) - (0 if arch.experts else arch.layers * arch.width)
            kept += tokens * outputs * self._stacked
        return kept

    def _layer(self, tokens: int) -> float:
        """One layer's backward pass: its working arrays, and its weights, gathered for use."""
        # The exchange is rematerialised inside the layer, and sums its turns' gradients.
        copies = 4 if self.layout.shards("experts") > 1 else 2
        return self.bytes * (self.dense + copies * self.experts) + self.activations(tokens)

    def activations(self, tokens: int) -> float:
        """The working arrays of one layer's backward pass. Norms and rotations work in float32."""
        arch, layout, size = self.arch, self.layout, self.bytes
        queries, keys = (heads * arch.head_dim / self.tensor for heads in (arch.heads, arch.kv_heads))
        hidden = arch.mlp_width / self.tensor
        total = tokens * (self._residual * (size + 4) + queries * (4 * size + 8))
        total += 4 * size * keys * tokens * (layout.context - 1)
        if not arch.experts:
            return total + 5 * size * tokens * hidden
        buffers = 10 if layout.shards("experts") > 1 else 3
        return total + size * buffers * self.routed_rows(tokens) * (arch.width + hidden)

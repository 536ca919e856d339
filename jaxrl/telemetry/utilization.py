"""Model FLOPs utilisation (MFU): the arithmetic that a step's updates need, over what the devices could do."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from jaxrl.learner.packing import Batch
from jaxrl.models.architecture import MixerSpec
from jaxrl.models.transformer import Transformer
from jaxrl.telemetry.chips import chip_of


def seconds_at_peak(
    model: Transformer,
    batches: Sequence[Batch],
    *,
    epochs: int = 1,
    critic: Transformer | None = None,
    peak_tflops: float | None = None,
) -> float | None:
    """Returns how long training on `batches` would take at an MFU of 1, or None where the peak speed is not known.

    `peak_tflops` overrides the known figure. Padding and rematerialised work do not count.
    """
    devices = model.layout.mesh.devices
    chip = chip_of(devices.flat[0].device_kind)
    peak = peak_tflops or (chip.tflops if chip else None)
    if peak is None:
        return None
    flops = 0.0
    for batch in batches:
        micro = batch.micro
        positions = micro.rows.positions[micro.real]
        flops += head_flops(model, int(np.count_nonzero(micro.loss_mask)))
        for learner in filter(None, (model, critic)):
            flops += projection_flops(learner, len(positions)) + attention_flops(learner, positions)
    return epochs * flops / (devices.size * peak * 1e12)


def projection_flops(model: Transformer, tokens: float) -> float:
    """Counts the forward and backward work of the layers' matrices."""
    arch = model.arch
    per_token = 0.0
    for name, weight in model.weights.items():
        if "layers" in weight.axes and len(weight.shape) > 2 and not weight.integer:
            used = arch.top_k / arch.experts if "experts" in weight.axes else 1
            # Two for the product and two for the input's gradient. A frozen weight needs no gradient of its own.
            per_token += (6 if model.is_trained(name) else 4) * used * math.prod(weight.shape)
    return tokens * per_token


def attention_flops(model: Transformer, positions: Int[np.ndarray, " tokens"]) -> float:
    """Counts the forward and backward work of attention that tokens at these positions need."""
    return sum(
        layers * _mixer_flops(mixer, len(positions), mixer.keys_seen(positions)) for mixer, layers in _mixers(model)
    )


def scored_attention_flops(model: Transformer, row_length: int, sequence_length: int) -> float:
    """Counts what the kernels of all layers do for an average token, forward and backward, masked keys included."""
    return sum(
        layers * _mixer_flops(mixer, 1, mixer.keys_scored(row_length, sequence_length, model.layout))
        for mixer, layers in _mixers(model)
    )


def _mixers(model: Transformer) -> Iterable[tuple[MixerSpec, int]]:
    """Each distinct mixer, and how many layers have it."""
    return Counter(layer.mixer for layer in model.arch.layer_specs).items()


def _mixer_flops(mixer: MixerSpec, tokens: int, pairs: float) -> float:
    # A token goes over a recurrent state three times: to read it by its key, to write, and to read it by its query.
    return 6 * (pairs * (mixer.query_width + mixer.output_width) + 3 * tokens * mixer.state_width)


def head_flops(model: Transformer, targets: float) -> float:
    """Counts the output head's forward and backward work. LoRA freezes the head."""
    return (4 if model.lora.rank else 6) * targets * model.arch.vocab * model.arch.width

"""Model FLOPs utilisation (MFU): the arithmetic that a step's updates need, over what the devices could do."""

import math
from collections.abc import Sequence

from jaxrl.learner.packing import Batch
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
        flops += head_flops(model, int(micro.loss_mask.sum()))
        for learner in filter(None, (model, critic)):
            flops += layer_flops(learner, len(positions), learner.family.keys_seen(positions))
    return epochs * flops / (devices.size * peak * 1e12)


def layer_flops(model: Transformer, tokens: float, pairs: float) -> float:
    """Counts the layers' forward and backward work, for `tokens` that attend to `pairs` keys in all."""
    arch = model.arch
    per_token = 0.0
    for name, weight in model.weights.items():
        if "layers" in weight.axes and len(weight.shape) > 2 and not weight.integer:
            used = arch.top_k / arch.experts if "experts" in weight.axes else 1
            # Two for the product and two for the input's gradient. A frozen weight needs no gradient of its own.
            per_token += (6 if model.is_trained(name) else 4) * used * math.prod(weight.shape)
    return tokens * per_token + 12 * pairs * arch.layers * arch.heads * arch.head_dim


def head_flops(model: Transformer, targets: float) -> float:
    """Counts the output head's forward and backward work. LoRA freezes the head."""
    return (4 if model.lora.rank else 6) * targets * model.arch.vocab * model.arch.width

"""A rough time for one update, good only for ranking: its arithmetic, plus all that crosses a link."""

import math

import numpy as np

from jaxrl.config import Config
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.transformer import Transformer
from jaxrl.planning.footprint import Footprint
from jaxrl.planning.hardware import GPUS_PER_NODE, Hardware
from jaxrl.telemetry.chips import CHIPS
from jaxrl.telemetry.utilization import head_flops, layer_flops

_EFFICIENCY = 0.6  # of large matmuls
_CPU_FLOPS = 1e11
# Bytes a second for one chip.
_HOST_LINK, _BETWEEN_SLICES, _BETWEEN_NODES = 16e9, 6e9, 50e9


def update_seconds(config: Config, model: Transformer, packing: PackingSpec, hardware: Hardware) -> float:
    """For a batch of the longest sequences."""
    arch, layout, memory = model.arch, model.layout, config.memory
    sizes, mesh, chip = Footprint(model, layout), layout.mesh.shape, CHIPS.get(hardware.chip)
    tokens = packing.row_length // layout.context

    # Splash skips only the blocks above the diagonal; the other kernels skip those between sequences too.
    seen = (packing.row_length if layout.platform == "tpu" else packing.longest_sequence) / 2
    if arch.deepseek:
        seen = model.family.keys_seen(np.arange(packing.longest_sequence)) / packing.longest_sequence
    projections, attention = layer_flops(model, tokens, 0), layer_flops(model, 0, tokens * seen)
    experts = 6.0 * tokens * arch.layers * arch.top_k * 3 * arch.width * arch.mlp_width
    # All wait for the device with the busiest experts. An expert's load is taken to vary by as much as its mean.
    uneven = math.sqrt(2 * math.log(mesh["expert"]) * mesh["expert"] / (arch.experts or 1))
    projections, experts = projections + uneven * experts, (1 + uneven) * experts
    redone = {"none": experts, "attention": projections}.get(memory.remat, projections + attention) / 3
    flops = (projections + attention + redone + head_flops(model, tokens)) / sizes.tensor
    seconds = flops / (chip.tflops * 1e12 * _EFFICIENCY if chip else _CPU_FLOPS)
    if not chip:
        return seconds * packing.capacity * hardware.devices

    def crossing(size: float, devices: int, span: int) -> float:
        """A collective among `devices`, which lie among `span` neighbours."""
        link = chip.link_gbps * 1e9
        if layout.platform == "gpu" and span > GPUS_PER_NODE:
            link = min(link, _BETWEEN_NODES)
        return size * sizes.bytes * (1 - 1 / devices) / link

    # Each comes three times: in the forward pass, in its repeat, and in the backward pass.
    row, storing = sizes.tensor * layout.context, hardware.devices // mesh["replica"]
    layer = (
        crossing(sizes.dense, layout.shards("embed"), storing)
        + crossing(sizes.experts, layout.shards("expert_embed"), storing)
        + crossing(4 * tokens * arch.width, sizes.tensor, sizes.tensor)
        + crossing(2 * packing.row_length * arch.kv_heads * arch.head_dim / sizes.tensor, layout.context, row)
        + crossing(2 * (1 + uneven) * tokens * arch.top_k * arch.width, mesh["expert"], row * mesh["expert"])
    )
    seconds += 3 * arch.layers * layer
    if mesh["replica"] > 1:
        seconds += 2 * sizes.trained * sizes.bytes / (_BETWEEN_SLICES if layout.platform == "tpu" else _BETWEEN_NODES)
    offloaded = (memory.remat == "offload") * sizes.layer_inputs(tokens)
    seconds += 2 * (offloaded + memory.offload_frozen * sizes.frozen * sizes.bytes) / _HOST_LINK
    return seconds * packing.capacity + memory.offload_optimizer * 16 * sizes.trained / _HOST_LINK

"""Estimates the time of one update, roughly and only for ranking: its arithmetic, plus all that crosses a link."""

import functools
import math

from jaxrl.config import Config
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.transformer import Transformer
from jaxrl.planning.footprint import Footprint
from jaxrl.planning.hardware import GPUS_PER_NODE, Hardware
from jaxrl.telemetry.chips import CHIPS
from jaxrl.telemetry.utilization import head_flops, projection_flops, scored_attention_flops

_EFFICIENCY = 0.6  # of large matmuls
_CPU_FLOPS = 1e11
# Bytes a second for one chip.
_HOST_LINK = 16e9
_BETWEEN_SLICES = 6e9
_BETWEEN_NODES = 50e9

_link_share = functools.cache(Hardware.link_share)  # A search asks the same thousands of times.


def update_seconds(config: Config, model: Transformer, packing: PackingSpec, hardware: Hardware) -> float:
    """The time of an update on a batch of the longest sequences."""
    layout = model.layout
    memory = config.memory
    flops = _micro_batch_flops(model, packing, memory.remat)
    if hardware.chip not in CHIPS:
        return flops / _CPU_FLOPS * packing.capacity * hardware.devices

    footprint = Footprint(model, layout)
    seconds = flops / (CHIPS[hardware.chip].tflops * 1e12 * _EFFICIENCY)
    # Each collective comes three times: in the forward pass, in its repeat, and in the backward pass.
    seconds += 3 * model.arch.layers * _layer_collective_seconds(model, footprint, packing, hardware)
    offloaded = 0.0
    if memory.remat == "offload":
        offloaded += footprint.layer_inputs(packing.row_length // layout.context)
    if memory.offload_frozen:
        offloaded += footprint.frozen * footprint.itemsize
    seconds += 2 * offloaded / _HOST_LINK
    seconds_in_each_update = 16 * footprint.trained / _HOST_LINK if memory.offload_optimizer else 0
    if layout.mesh.shape["replica"] > 1:  # The summed gradient, in float32, goes out and comes back.
        link = _BETWEEN_SLICES if layout.platform == "tpu" else _BETWEEN_NODES
        seconds_in_each_update += 2 * 4 * footprint.trained / link
    return seconds * packing.capacity + seconds_in_each_update


def _micro_batch_flops(model: Transformer, packing: PackingSpec, remat: str) -> float:
    """One device's arithmetic for a micro-batch, with what rematerialisation repeats."""
    arch = model.arch
    tokens = packing.row_length // model.layout.context
    attention = tokens * scored_attention_flops(model, packing.row_length, packing.longest_sequence)
    routed_width = sum(layer.feed_forward.top_k * layer.feed_forward.width for layer in arch.layer_specs)
    even_experts = 6.0 * tokens * 3 * arch.width * routed_width
    imbalance = _expert_imbalance(model)
    experts = (1 + imbalance) * even_experts
    projections = projection_flops(model, tokens) + imbalance * even_experts
    repeated = {"none": experts, "attention": projections}.get(remat, projections + attention) / 3
    return (projections + attention + repeated + head_flops(model, tokens)) / model.layout.shards("heads")


def _layer_collective_seconds(
    model: Transformer, footprint: Footprint, packing: PackingSpec, hardware: Hardware
) -> float:
    """The time of one layer's collectives in one pass."""
    arch = model.arch
    layout = model.layout
    tensor = footprint.tensor_shards
    expert = layout.mesh.shape["expert"]
    tokens = packing.row_length // layout.context
    devices_per_row = tensor * layout.context
    devices_per_replica = hardware.devices // layout.mesh.shape["replica"]

    def collective(values: float, devices: int, span: int) -> float:
        """Seconds to move `values` among `devices`, which lie among `span` neighbours."""
        link = CHIPS[hardware.chip].link_gbps * 1e9 * _link_share(hardware, devices)
        if not link:  # One chip, or one in each slice.
            link = _BETWEEN_SLICES
        if layout.platform == "gpu" and span > GPUS_PER_NODE:
            link = min(link, _BETWEEN_NODES)
        return values * footprint.itemsize * (1 - 1 / devices) / link

    key_value_width = sum(layer.mixer.key_value_width for layer in arch.layer_specs) / arch.layers
    keys_and_values = packing.row_length * key_value_width / tensor
    routed = 2 * (1 + _expert_imbalance(model)) * tokens * arch.top_k * arch.width
    return (
        collective(footprint.dense_per_layer, layout.shards("embed"), devices_per_replica)
        + collective(footprint.experts_per_layer, layout.shards("expert_embed"), devices_per_replica)
        + collective(4 * tokens * arch.width, tensor, tensor)
        + collective(keys_and_values, layout.context, devices_per_row)
        + collective(routed, expert, devices_per_row * expert)
    )


def _expert_imbalance(model: Transformer) -> float:
    """The share by which the busiest device's experts exceed the mean load. All devices wait for that one.

    An expert's load is taken to vary by as much as its mean.
    """
    shards = model.layout.mesh.shape["expert"]
    return math.sqrt(2 * math.log(shards) * shards / (model.arch.experts or 1))

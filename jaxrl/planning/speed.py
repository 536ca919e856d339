"""Estimates the time of an update and of sampling, roughly: arithmetic, plus all that crosses a link."""

import functools
import math

import numpy as np

from jaxrl.config import Config
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import Layout
from jaxrl.planning.footprint import Footprint, LayerKind, footprint_of
from jaxrl.planning.hardware import GPUS_PER_NODE, Hardware
from jaxrl.telemetry.chips import CHIPS
from jaxrl.telemetry.utilization import attention_flops, head_flops, projection_flops, scored_attention_flops

_EFFICIENCY = 0.6  # of large matmuls
_CPU_FLOPS = 1e11
# Bytes a second for one chip.
_HOST_LINK = 16e9
_BETWEEN_SLICES = 6e9
_BETWEEN_NODES = 50e9
_MEMORY_LINK = {"v4": 1200e9, "v5e": 819e9, "v5p": 2765e9, "v6e": 1640e9}
_MEMORY_EFFICIENCY = 0.7
_COLLECTIVE_LATENCY = 10e-6  # seconds. It counts only in decoding, whose collectives are small

_link_share = functools.cache(Hardware.link_share)  # A search asks the same thousands of times.


def update_seconds(config: Config, model: Transformer, packing: PackingSpec, hardware: Hardware) -> float:
    """The time of an update on a batch of the longest sequences."""
    layout = model.layout
    memory = config.memory
    flops = _micro_batch_flops(model, packing, memory.remat)
    if hardware.chip not in CHIPS:
        return flops / _CPU_FLOPS * packing.capacity * hardware.devices

    footprint = footprint_of(model, layout)
    seconds = flops / (CHIPS[hardware.chip].tflops * 1e12 * _EFFICIENCY)
    # Each collective comes three times: in the forward pass, in its repeat, and in the backward pass.
    seconds += 3 * sum(
        kind.layers * _layer_collective_seconds(footprint, kind, packing, hardware) for kind in footprint.kinds
    )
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


def decode_seconds(model: Transformer, hardware: Hardware, sequences: float, length: int, cache_bytes: float) -> float:
    """The time of one token for `sequences` on each data shard of a TPU slice. `model` lies as a sampler's does.

    Each sequence has `length` tokens, and `cache_bytes` on each device, which every pass reads.
    """
    arch = model.arch
    layout = model.layout
    footprint = footprint_of(model, layout)
    tensor = footprint.tensor_shards
    expert = layout.shards("experts")
    bandwidth = _MEMORY_LINK[hardware.chip] * _MEMORY_EFFICIENCY

    read = arch.vocab * arch.width / tensor
    exchanging = 0.0
    for kind in footprint.kinds:
        routed = kind.spec.feed_forward
        unchosen = (1 - routed.top_k / routed.experts) ** (sequences * expert) if routed.experts else 0
        read += kind.layers * (kind.dense + (1 - unchosen) * kind.experts)
        for values, devices in ((2 * arch.width, tensor), (routed.top_k * arch.width, expert)):
            if values and devices > 1:
                moving = _collective_seconds(footprint, hardware, sequences * values, devices, devices)
                exchanging += kind.layers * 2 * (_COLLECTIVE_LATENCY + moving)

    matmuls = _forward_seconds(model, hardware, projection_flops(model, sequences) + head_flops(model, sequences))
    attending = _forward_seconds(model, hardware, sequences * attention_flops(model, np.array([length])))
    weights = max(matmuls, read * footprint.itemsize / bandwidth)
    return weights + max(attending, sequences * cache_bytes / bandwidth) + exchanging


def prefill_seconds(model: Transformer, hardware: Hardware, length: int) -> float:
    """The time that one prompt takes of a data shard."""
    flops = projection_flops(model, length) + attention_flops(model, np.arange(length))
    return _forward_seconds(model, hardware, flops)


def _forward_seconds(model: Transformer, hardware: Hardware, training_flops: float) -> float:
    """A forward pass is a third of the arithmetic of training."""
    return training_flops / 3 / model.layout.shards("heads") / (CHIPS[hardware.chip].tflops * 1e12 * _EFFICIENCY)


def _micro_batch_flops(model: Transformer, packing: PackingSpec, remat: str) -> float:
    """One device's arithmetic for a micro-batch, with what rematerialisation repeats."""
    arch = model.arch
    tokens = packing.row_length // model.layout.context
    attention = tokens * scored_attention_flops(model, packing.row_length, packing.longest_sequence)
    routed_width = sum(layer.feed_forward.top_k * layer.feed_forward.width for layer in arch.layer_specs)
    even_experts = 6.0 * tokens * 3 * arch.width * routed_width
    imbalance = _expert_imbalance(model.layout, arch.experts)
    experts = (1 + imbalance) * even_experts
    projections = projection_flops(model, tokens) + imbalance * even_experts
    repeated = {"none": experts, "attention": projections}.get(remat, projections + attention) / 3
    return (projections + attention + repeated + head_flops(model, tokens)) / model.layout.shards("heads")


def _layer_collective_seconds(footprint: Footprint, kind: LayerKind, packing: PackingSpec, hardware: Hardware) -> float:
    """The time of one layer's collectives in one pass."""
    layout = footprint.layout
    width = footprint.arch.width
    feed_forward = kind.spec.feed_forward
    tensor = footprint.tensor_shards
    expert = layout.mesh.shape["expert"]
    tokens = packing.row_length // layout.context
    devices_per_row = tensor * layout.context
    devices_per_replica = hardware.devices // layout.mesh.shape["replica"]

    collective = functools.partial(_collective_seconds, footprint, hardware)
    keys_and_values = packing.row_length * kind.spec.mixer.key_value_width / tensor
    routed = 2 * (1 + _expert_imbalance(layout, feed_forward.experts)) * tokens * feed_forward.top_k * width
    return (
        collective(kind.dense, layout.shards("embed"), devices_per_replica)
        + collective(kind.experts, layout.shards("expert_embed"), devices_per_replica)
        + collective(4 * tokens * width, tensor, tensor)
        + collective(keys_and_values, layout.context, devices_per_row)
        + collective(routed, expert, devices_per_row * expert)
    )


def _collective_seconds(footprint: Footprint, hardware: Hardware, values: float, devices: int, span: int) -> float:
    """Seconds to move `values` among `devices`, which lie among `span` neighbours."""
    link = CHIPS[hardware.chip].link_gbps * 1e9 * _link_share(hardware, devices)
    if not link:  # One chip, or one in each slice.
        link = _BETWEEN_SLICES
    if hardware.platform == "gpu" and span > GPUS_PER_NODE:
        link = min(link, _BETWEEN_NODES)
    return values * footprint.itemsize * (1 - 1 / devices) / link


def _expert_imbalance(layout: Layout, experts: int) -> float:
    """The share by which the busiest device's experts exceed the mean load. All devices wait for that one.

    An expert's load is taken to vary by as much as its mean.
    """
    shards = layout.mesh.shape["expert"]
    return math.sqrt(2 * math.log(shards) * shards / (experts or 1))

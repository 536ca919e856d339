"""Chooses the embedded sampler's sizes, and counts the memory that they take on one device."""

import dataclasses
import logging
import math

import numpy as np

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.kernels.paged import tiled
from jaxrl.kernels.paged.types import CacheSize
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import round_up
from jaxrl.planning.footprint import Footprint, Parts
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import sampling_model
from jaxrl.telemetry.chips import GIB

log = logging.getLogger("jaxrl")

_ENOUGH_CACHE = 1 / 8  # of what the slots would take at the longest length
# Beyond these, a wider pass is no faster for each token.
_MOST_SLOTS = {"cpu": 64, "gpu": 256, "tpu": 256}
_PREFILL_CHUNK = {"cpu": 128, "gpu": 2048, "tpu": 1024}
_PAGE_SIZE = {"cpu": 16, "gpu": 32, "tpu": 32}
_MOST_TPU_COLUMNS = 256  # its kernel holds every slot's page table in scalar memory
_MOST_FOR_STATES = 1 / 3  # of the cache
_COPIES_OF_LOGITS = 3
_COPIES_OF_SCORES = 2


def sampler_spec(
    config: Config, model: Transformer, longest_sequence: int, stop_tokens: tuple[int, ...], room: float = math.inf
) -> SamplerSpec:
    """Chooses the sampler's slots and pages.

    The cache takes `rollout.cache_gib`. Without that, it takes what a step could use, as far as the whole sampler then
    fits in `room` bytes.
    """
    rollout = config.rollout
    layout = sampling_model(model, rollout.shard_weights).layout
    shards = layout.shards("tokens")
    episodes = -(-rollout.prompts_per_step * rollout.samples_per_prompt // shards)
    slots = -(-rollout.slots // shards) or min(episodes, _MOST_SLOTS[layout.platform])
    page_size = _PAGE_SIZE[layout.platform]
    while layout.platform == "tpu" and longest_sequence > _MOST_TPU_COLUMNS * page_size:
        page_size *= 2
    spec = SamplerSpec(
        slots=slots,
        pages=0,
        page_size=round_up(page_size, model.family.page_multiple),
        prefill_chunk=_PREFILL_CHUNK[layout.platform],
        longest_sequence=longest_sequence,
        vocab=model.arch.vocab,
        stop_tokens=stop_tokens,
        largest_top_k=max(rollout.top_k, config.eval.top_k or 0),
        record_routes=config.algorithm.routing_replay,
        shard_weights=rollout.shard_weights,
    )
    page_bytes, state_bytes = _page_and_state_bytes(model, spec)
    parts, _ = sampler_memory(model, spec)
    budget = rollout.cache_gib * GIB or room - parts["sampler_weights"] - parts["activations"]
    if state_bytes:
        most_states = _MOST_FOR_STATES * max(budget, 0) / state_bytes
        spec = _with_states(spec, episodes, most_states, slots_are_fixed=bool(rollout.slots))
    if rollout.cache_gib and budget < (least := least_cache_bytes(model, spec)):
        raise UserError(
            f"rollout.cache_gib ({rollout.cache_gib:g}) cannot hold one sequence of {longest_sequence} tokens. "
            f"Raise it to {math.ceil(least / GIB * 1e4) / 1e4:g}, or set it to 0."
        )
    # Episodes that are away at their tools keep their pages too.
    wanted = min(max(episodes, spec.slots), 2 * spec.slots) * _least_pages(spec)
    affordable = (budget - spec.states * state_bytes) / page_bytes if page_bytes else wanted
    pages = int(affordable if rollout.cache_gib else min(wanted, affordable))
    return dataclasses.replace(spec, pages=max(pages, _least_pages(spec)))


def cache_is_small(spec: SamplerSpec) -> bool:
    """Whether long responses would have to take turns for pages."""
    return spec.pages < _ENOUGH_CACHE * spec.slots * spec.columns


def announce_sampler(spec: SamplerSpec) -> None:
    """Logs the sampler's sizes, and warns if its cache will hold it back."""
    tokens = spec.pages * spec.page_size
    log.info("The sampler has %d slots and a cache of %s tokens on each data shard.", spec.slots, f"{tokens:,}")
    if cache_is_small(spec):
        log.warning(
            "The sampler's cache holds only %d sequence(s) of the longest length, so long responses will take turns. "
            "Raise rollout.cache_gib, or let `jaxrl plan` find room.",
            tokens // spec.longest_sequence,
        )


def least_cache_bytes(model: Transformer, spec: SamplerSpec) -> float:
    """The smallest cache in which every request finishes, if only one at a time."""
    page_bytes, state_bytes = _page_and_state_bytes(model, spec)
    return _least_pages(spec) * page_bytes + spec.states * state_bytes


def sampler_memory(trainer: Transformer, spec: SamplerSpec) -> tuple[Parts, float]:
    """The sampler's parts, and how much of them its widest decoding program takes."""
    model = sampling_model(trainer, spec.shard_weights)
    arch = model.arch
    footprint = Footprint(model, model.layout)
    narrow = [weight for weight in model.weights.values() if not weight.precise and not weight.integer]
    narrow_parameters = footprint.count(narrow, whole=True)
    wide_parameters = footprint.count(model.weights.values(), whole=True) - narrow_parameters
    weights = footprint.itemsize * narrow_parameters + 4 * wide_parameters
    page_bytes, state_bytes = _page_and_state_bytes(trainer, spec)
    cache = spec.pages * page_bytes + spec.states * state_bytes

    decoding = _COPIES_OF_LOGITS * 4 * spec.slots * arch.vocab + footprint.activations(spec.slots) / 2
    prefill = footprint.activations(spec.prefill_chunk) / 2
    if keys := tiled.SHARED_KEYS_PER_TURN.get(model.layout.platform):  # TPU's kernel keeps its scores to itself
        prefill += _COPIES_OF_SCORES * 4 * spec.prefill_chunk * keys * arch.heads / model.layout.shards("heads")
    # On its way between the two meshes, a matrix may be whole for a moment.
    copying = footprint.itemsize * max(
        math.prod(weight.shape[1:] if "layers" in weight.axes else weight.shape) for weight in narrow
    )
    parts = {"sampler_weights": weights, "kv_cache": cache, "activations": max(decoding, prefill, copying)}
    return parts, weights + cache + decoding


def _with_states(spec: SamplerSpec, episodes: int, most_states: float, *, slots_are_fixed: bool) -> SamplerSpec:
    """Makes room for a snapshot of each episode and prompt in use or, if that is too much, of each slot."""
    spec = dataclasses.replace(spec, snapshots=spec.slots)
    while not slots_are_fixed and spec.slots > 1 and spec.states > most_states:
        spec = dataclasses.replace(spec, slots=spec.slots // 2, snapshots=spec.slots // 2)
    snapshots = int(min(episodes + spec.slots, most_states - spec.most_running))
    return dataclasses.replace(spec, snapshots=max(spec.slots, snapshots))


def _least_pages(spec: SamplerSpec) -> int:
    """The pages of the longest sequence, and one for the last page of its prompt, which it copies."""
    return spec.columns + 1


def _page_and_state_bytes(trainer: Transformer, spec: SamplerSpec) -> tuple[float, float]:
    """What one page and one state take on a device, over all layers."""
    model = sampling_model(trainer, spec.shard_weights)
    sizes = {"pages": 0.0, "states": 0.0}
    for layer in model.family.describe_cache(CacheSize(pages=1, page_size=spec.page_size, states=1)):
        for array in layer.values():
            split = model.layout.shards("heads") if "heads" in array.axes else 1
            kind = "pages" if "pages" in array.axes else "states"
            sizes[kind] += math.prod(array.shape) * np.dtype(array.dtype).itemsize / split
    return sizes["pages"], sizes["states"]

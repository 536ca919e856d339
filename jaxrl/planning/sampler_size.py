"""Chooses the embedded sampler's sizes, and counts the memory that they take on one device."""

import dataclasses
import functools
import logging
import math
from typing import NamedTuple

import numpy as np

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.kernels.paged import tiled
from jaxrl.kernels.paged.types import CacheArray, CacheSize
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import round_up
from jaxrl.planning.footprint import Footprint, Parts
from jaxrl.samplers.embedded.spec import BURST, SamplerSpec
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
_COPIES_OF_STATES = 2  # of one recurrent layer, where XLA decodes it
_TYPICAL_LENGTH = 1 / 4  # of the longest, for a sequence that is being decoded


class _Bytes(NamedTuple):
    """What each unit of the cache takes on a device, over all layers."""

    page: float
    window_page: float
    state: float

    def of(self, pages: int, window_pages: int, states: int) -> float:
        return pages * self.page + window_pages * self.window_page + states * self.state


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
    page_size = round_up(page_size, model.family.page_multiple)
    window = max((array.window or 0 for array in _cache_arrays(model, page_size, rollout.shard_weights)), default=0)
    spec = SamplerSpec(
        slots=slots,
        pages=0,
        page_size=page_size,
        prefill_chunk=_PREFILL_CHUNK[layout.platform],
        longest_sequence=longest_sequence,
        vocab=model.arch.vocab,
        stop_tokens=stop_tokens,
        largest_top_k=max(rollout.top_k, config.eval.top_k or 0),
        record_routes=config.algorithm.routing_replay,
        shard_weights=rollout.shard_weights,
        window=window if window < longest_sequence else 0,
    )
    unit = _unit_bytes(model, spec)
    parts, _ = sampler_memory(model, spec)
    budget = rollout.cache_gib * GIB or room - parts["sampler_weights"] - parts["activations"]
    if unit.state:
        most_states = _MOST_FOR_STATES * max(budget, 0) / unit.state
        spec = _with_states(spec, episodes, most_states, slots_are_fixed=bool(rollout.slots))
    if rollout.cache_gib and budget < (least := least_cache_bytes(model, spec)):
        raise UserError(
            f"rollout.cache_gib ({rollout.cache_gib:g}) cannot hold one sequence of {longest_sequence} tokens. "
            f"Raise it to {math.ceil(least / GIB * 1e4) / 1e4:g}, or set it to 0."
        )
    # Episodes that are away at their tools keep their pages too.
    sequences = min(max(episodes, spec.slots), 2 * spec.slots)
    return _with_pages(spec, sequences, unit, budget - spec.states * unit.state, spend_all=bool(rollout.cache_gib))


def cache_is_small(spec: SamplerSpec) -> bool:
    """Whether long responses would have to take turns for pages."""
    return _longest_sequences_held(spec) < _ENOUGH_CACHE * spec.slots


def announce_sampler(spec: SamplerSpec) -> None:
    """Logs the sampler's sizes, and warns if its cache will hold it back."""
    tokens = spec.pages * spec.page_size
    log.info("The sampler has %d slots and a cache of %s tokens on each data shard.", spec.slots, f"{tokens:,}")
    if spec.window:
        log.info("Its windowed layers hold %s tokens there.", f"{spec.window_pages * spec.page_size:,}")
    if cache_is_small(spec):
        log.warning(
            "The sampler's cache holds only %d sequence(s) of the longest length, so long responses will take turns. "
            "Raise rollout.cache_gib, or let `jaxrl plan` find room.",
            int(_longest_sequences_held(spec)),
        )


def least_cache_bytes(model: Transformer, spec: SamplerSpec) -> float:
    """The smallest cache in which every request finishes, if only one at a time."""
    return _unit_bytes(model, spec).of(*_least_pages(spec), spec.states)


def sequence_bytes(trainer: Transformer, spec: SamplerSpec, length: int) -> float:
    """The cache that one sequence of `length` tokens holds on a device while it is decoded."""
    pages = -(-length // spec.page_size)
    return _unit_bytes(trainer, spec).of(pages, min(pages, spec.window_columns(BURST)), states=1)


@functools.lru_cache(maxsize=16)
def sampler_memory(trainer: Transformer, spec: SamplerSpec) -> tuple[Parts, float]:
    """The sampler's parts, and how much of them its widest decoding program takes."""
    model = sampling_model(trainer, spec.shard_weights)
    arch = model.arch
    footprint = Footprint(model, model.layout)
    narrow = [weight for weight in model.weights.values() if not weight.precise and not weight.integer]
    narrow_parameters = footprint.count(narrow, whole=True)
    wide_parameters = footprint.count(model.weights.values(), whole=True) - narrow_parameters
    weights = footprint.itemsize * narrow_parameters + 4 * wide_parameters
    cache = _unit_bytes(trainer, spec).of(spec.pages, spec.window_pages, spec.states)

    decoding = _COPIES_OF_LOGITS * 4 * spec.slots * arch.vocab + footprint.activations(spec.slots) / 2
    arrays = _cache_arrays(trainer, spec.page_size, spec.shard_weights)
    recurrent = [_bytes_on_device(array, model) for array in arrays if {"states", "heads"} <= set(array.axes)]
    if model.layout.platform == "cpu":
        decoding += _COPIES_OF_STATES * spec.slots * max(recurrent, default=0)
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


def _with_pages(spec: SamplerSpec, sequences: int, unit: _Bytes, budget: float, *, spend_all: bool) -> SamplerSpec:
    """Spends up to `budget` bytes on pages for so many sequences of the longest length, or with `spend_all`, on more.

    Where that is too little, the two pools are divided so as to run out together: at the length at which all the
    sequences just fit, or at a typical length if that is greater.
    """
    least, least_in_window = _least_pages(spec)
    # Beside the window that it is in, a sequence leaves the one at the end of its prompt for others.
    per_sequence = min(spec.columns + 1, 2 * spec.window_columns(BURST))
    wanted = sequences * least
    wanted_in_window = max(sequences * per_sequence, least_in_window)
    times_over = budget / unit.of(wanted, wanted_in_window, 0) if unit.page or unit.window_page else 1
    if times_over >= 1:
        scale = times_over if spend_all else 1
        return dataclasses.replace(spec, pages=int(scale * wanted), window_pages=int(scale * wanted_in_window))

    def held(columns: int) -> float:
        return unit.of(columns, min(columns, spec.window_columns(BURST)), 0)

    in_window = 0
    if spec.window:
        typical = math.ceil(_TYPICAL_LENGTH * spec.columns)
        fitting = (columns for columns in range(typical, spec.columns + 1) if sequences * held(columns) <= budget)
        columns = max(fitting, default=typical)
        for_windows = min(budget * (1 - columns * unit.page / held(columns)), budget - least * unit.page)
        in_window = max(int(for_windows / unit.window_page), least_in_window)
    pages = int((budget - in_window * unit.window_page) / unit.page) if unit.page else wanted
    return dataclasses.replace(spec, pages=max(pages, least), window_pages=in_window)


def _least_pages(spec: SamplerSpec) -> tuple[int, int]:
    """In each pool: those of the longest sequence, and one for the last page of its prompt, which it copies."""
    return spec.columns + 1, spec.most_window_columns + 1 if spec.window else 0


def _longest_sequences_held(spec: SamplerSpec) -> float:
    in_window = spec.window_pages / spec.window_columns(BURST) if spec.window else math.inf
    return min(spec.pages / spec.columns, in_window)


@functools.lru_cache(maxsize=16)  # A search asks for the same few, thousands of times.
def _cache_arrays(trainer: Transformer, page_size: int, shard_weights: bool) -> list[CacheArray]:
    """Those of all layers, with one page or one state each."""
    model = sampling_model(trainer, shard_weights)
    layers = model.family.describe_cache(CacheSize(pages=1, page_size=page_size, states=1))
    return [array for layer in layers for array in layer.values()]


def _bytes_on_device(array: CacheArray, model: Transformer) -> float:
    split = model.layout.shards("heads") if "heads" in array.axes else 1
    return math.prod(array.shape) * np.dtype(array.dtype).itemsize / split


@functools.lru_cache(maxsize=16)
def _unit_bytes(trainer: Transformer, spec: SamplerSpec) -> _Bytes:
    model = sampling_model(trainer, spec.shard_weights)
    sizes = dict.fromkeys(_Bytes._fields, 0.0)
    for array in _cache_arrays(trainer, spec.page_size, spec.shard_weights):
        unit = "state" if "states" in array.axes else "window_page" if spec.window and array.window else "page"
        sizes[unit] += _bytes_on_device(array, model)
    return _Bytes(**sizes)

"""Chooses the sampler's sizes for `jaxrl serve`, which has its devices to itself."""

import dataclasses

from jaxrl.config import Config
from jaxrl.models.transformer import Transformer
from jaxrl.planning.estimate import usable_memory
from jaxrl.planning.footprint import Footprint, Parts
from jaxrl.planning.sampler_size import sampler_memory, sampler_spec
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.chips import GIB

_ENDLESS_PROMPTS = 2**20  # A server is sized for as many requests as help, and not for one step's.
_CPU_CACHE = 1 * GIB  # A CPU's memory is shared with other programs.


def server_spec(
    config: Config, model: Transformer, longest_sequence: int, stop_tokens: tuple[int, ...], capacity: float
) -> SamplerSpec:
    """Fills a device of `capacity` bytes, unless `rollout.slots` or `rollout.cache_gib` say otherwise."""
    busy = dataclasses.replace(config, rollout=dataclasses.replace(config.rollout, prompts_per_step=_ENDLESS_PROMPTS))
    room = usable_memory(model, capacity)
    if model.layout.platform == "cpu":
        least, _ = sampler_memory(model, sampler_spec(busy, model, longest_sequence, stop_tokens, room=0))
        room = sum(least.values()) + _CPU_CACHE / model.layout.mesh.size
    return sampler_spec(busy, model, longest_sequence, stop_tokens, room)


def server_memory(model: Transformer, spec: SamplerSpec) -> dict[str, Parts]:
    """The bytes on one device, by phase. New weights arrive split over all devices, while the cache is freed."""
    sampling, _ = sampler_memory(model, spec)
    arriving = Footprint(model, model.layout)
    loading = sampling | {"kv_cache": 0, "new_weights": arriving.stored * arriving.itemsize}
    return {"rollout": sampling, "weight_sync": loading}

"""Tries the settings that change a run's memory and speed, but not what it learns, and ranks them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxrl.config import Config, MeshConfig, settings
from jaxrl.errors import UserError
from jaxrl.kernels.attention import ALIGNMENT
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.architecture import Architecture
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import AXES
from jaxrl.parallel.sharding import round_up
from jaxrl.planning import shapes
from jaxrl.planning.estimate import Estimate, estimate, room_for_sampler
from jaxrl.planning.hardware import GPUS_PER_NODE, Hardware
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.planning.speed import update_seconds
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import sampling_layout

_WORTH_A_CHANGE = 1.15  # the ranking is too rough to overrule the user for less
_ENOUGH_CACHE = 1 / 8  # of what the slots would take at the longest length
_MOST_TOKENS, _MOST_CONTEXT = 16384, 64


@dataclass(frozen=True)
class Candidate:
    config: Config
    mesh: dict[str, int]
    tokens_per_device: int
    sampler: SamplerSpec | None  # the embedded one
    sampler_shards: int
    estimate: Estimate
    seconds: float

    @property
    def has_small_cache(self) -> bool:
        """Whether the cache will keep many slots idle, even though most responses end far before the limit."""
        sampler = self.sampler
        return sampler is not None and sampler.pages < _ENOUGH_CACHE * sampler.slots * sampler.columns


class _Laid(NamedTuple):
    """The model on a mesh with no devices, and the shapes of a run there."""

    model: Transformer
    packing: PackingSpec


class Search:
    def __init__(self, config: Config, arch: Architecture, hardware: Hardware, longest_prompt: int) -> None:
        self.config, self.arch, self.hardware, self.prompt = config, arch, hardware, longest_prompt
        self._model = shapes.build_model(dataclasses.replace(config, mesh=MeshConfig()), arch, jax.devices("cpu")[:1])
        self._auxiliary = AuxiliaryModels.of(self._model, config)
        models = (self._model, *filter(None, self._auxiliary))
        self._dimensions = [item for model in models for item in model.arch.dimensions().items()]
        self._has_frozen = bool(config.model.lora_rank or self._auxiliary.reference or self._auxiliary.teacher)

    def as_given(self) -> Candidate:
        """Raises a `UserError` if training would, because the settings do not suit the hardware."""
        return self._candidate(self.config, self._lay_out(self.config))

    def ranked(self, limit: float) -> list[Candidate]:
        """Those that fit under `limit`, best first, and then the rest, smallest first."""
        found, given = list(self._candidates(limit)), None
        with suppress(UserError):
            found.insert(0, given := self.as_given())
        # The model of speed knows nothing of a CPU, so there any settings that fit are kept.
        head_start = math.inf if self.hardware.platform == "cpu" else _WORTH_A_CHANGE

        def rank(candidate: Candidate) -> tuple[float, ...]:
            if candidate.estimate.least_peak > limit:
                return math.inf, candidate.estimate.least_peak
            # Sampling takes longer than training, so what the sampler gives up counts first.
            sharded = candidate.config.rollout.shard_weights > self.config.rollout.shard_weights
            seconds = candidate.seconds / (head_start if candidate is given else 1)
            return candidate.has_small_cache, sharded, seconds, candidate.estimate.least_peak

        return sorted(found, key=rank)

    def first_fit(self, limit: float) -> Candidate | None:
        return next(
            (candidate for candidate in self._candidates(limit) if candidate.estimate.least_peak <= limit), None
        )

    def flags(self, candidate: Candidate) -> list[str]:
        pairs = zip(settings(self.config), settings(candidate.config), strict=True)
        return [f"--config.{key}={str(new).lower()}" for (key, _, old), (_, _, new) in pairs if new != old]

    def _candidates(self, limit: float) -> Iterator[Candidate]:
        for mesh in self._meshes():
            with suppress(UserError):
                found = self._on_mesh(dataclasses.replace(self.config, mesh=mesh), limit)
                yield from (one for one in found if one.estimate.offloaded <= self.hardware.offload_limit)

    def _meshes(self) -> Iterator[MeshConfig]:
        hardware, arch = self.hardware, self.arch
        divisors = [size for size in range(1, hardware.chips + 1) if hardware.chips % size == 0]
        most = (_MOST_CONTEXT, GPUS_PER_NODE, arch.experts or 1)
        for context, tensor, expert in itertools.product(*([d for d in divisors if d <= top] for top in most)):
            data, rest = divmod(hardware.chips, expert * context * tensor)
            if rest:
                continue
            # Where the weights cannot be split that many ways, the devices that are left hold copies.
            width = math.gcd(*(size for _, (axis, size) in self._dimensions if axis == "embed"))
            split = math.gcd(data, max(1, width // (expert * context)))
            copies = 0 if split == data else data // split * hardware.slices
            yield MeshConfig(data=-1, tensor=tensor, expert=expert, context=context, replica=copies)

    def _on_mesh(self, config: Config, limit: float) -> Iterator[Candidate]:
        """From the fastest settings to the leanest, leaving out those that a faster one which fits makes needless."""
        config = changed(config, "memory", tokens_per_device=0)
        laid, remats = self._lay_out(config), ["none", "attention", "full"]
        # Each budget is just enough for a whole number of the longest sequences.
        share = (laid.packing.longest_sequence - 1) / config.mesh.context
        least, *larger = sorted({round_up(math.ceil(share * 2**power), 2 * ALIGNMENT) for power in range(8)})
        budgets = [least, *(budget for budget in larger if budget <= _MOST_TOKENS)]
        offloads = [(False, False)]
        if self.hardware.platform != "cpu":
            remats.append("offload")
            offloads += [(False, True), (True, False), (True, True)] if self._has_frozen else [(True, False)]
        for optimizer, frozen in offloads:
            base = changed(config, "memory", offload_optimizer=optimizer, offload_frozen=frozen)
            base, left = self._fit_sampler(base, laid, limit), list(remats)
            for budget in budgets:
                while left:
                    candidate = self._candidate(changed(base, "memory", tokens_per_device=budget, remat=left[0]), laid)
                    yield candidate
                    if candidate.estimate.least_peak <= limit:
                        break
                    left.pop(0)
            if "none" in left:
                return

    def _fit_sampler(self, config: Config, laid: _Laid, limit: float) -> Config:
        """Lets a cache that is too large size itself, and shards the sampler's weights if that leaves too little."""
        if config.rollout.engine != "embedded":
            return config
        if config.rollout.cache_gib and self._candidate(config, laid).estimate.total("rollout") > limit:
            config = changed(config, "rollout", cache_gib=0.0)
        candidate = self._candidate(config, laid)
        is_short = candidate.has_small_cache or candidate.estimate.total("rollout") > limit
        layout = laid.model.layout
        if is_short and sampling_layout(layout, self.arch, shard_weights=True).mesh.shape != layout.mesh.shape:
            return changed(config, "rollout", shard_weights=True)
        return config

    def _candidate(self, config: Config, laid: _Laid) -> Candidate:
        model, packing = laid
        if budget := config.memory.tokens_per_device:
            packing = dataclasses.replace(packing, row_length=budget * model.layout.context)
        sampler = None
        if config.rollout.engine == "embedded":
            longest = shapes.sampling_limits(config, self.arch, self.prompt).sequence
            sampler = sampler_spec(config, model, longest, (), room_for_sampler(config, model, self.hardware.capacity))
        return Candidate(
            config,
            dict(model.layout.mesh.shape),
            packing.row_length // model.layout.context,
            sampler,
            sampling_layout(model.layout, self.arch, config.rollout.shard_weights).shards("tokens"),
            estimate(config, model, self._auxiliary, packing, sampler),
            update_seconds(config, model, packing, self.hardware),
        )

    def _lay_out(self, config: Config) -> _Laid:
        hardware = self.hardware
        sizes = dataclasses.asdict(config.mesh) | {"replica": config.mesh.replica or hardware.slices}
        left = hardware.devices // max(1, abs(math.prod(sizes.values())))
        shape = tuple(left if sizes[axis] == -1 else sizes[axis] for axis in AXES)
        if math.prod(shape) != hardware.devices or (shape[0] * shape[1]) % hardware.slices:
            raise UserError(f"The mesh does not divide the {hardware.devices} device(s) of {hardware.name}.")
        mesh: Any = AbstractMesh(shape, AXES)
        layout = dataclasses.replace(self._model.layout, mesh=mesh, platform=hardware.platform)
        for name, (axis, size) in self._dimensions:
            if size % layout.shards(axis):
                raise UserError(f"The mesh does not divide the model's {name} ({size}).")
        model = self._model.on(layout)
        return _Laid(model, shapes.packing_spec(config, model, self.prompt))


def changed(config: Config, section: str, **changes: Any) -> Config:
    return dataclasses.replace(config, **{section: dataclasses.replace(getattr(config, section), **changes)})

"""Tries the settings that change a run's memory and speed, but not what it learns, and ranks them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxrl.config import Config, MeshConfig, settings
from jaxrl.errors import UserError
from jaxrl.kernels.attention import ALIGNMENT
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.architecture import Architecture
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import AXES, Dimension
from jaxrl.parallel.sharding import round_up
from jaxrl.planning import shapes
from jaxrl.planning.estimate import Estimate, estimate, room_for_sampler
from jaxrl.planning.hardware import GPUS_PER_NODE, Hardware
from jaxrl.planning.sampler_size import cache_is_small, sampler_spec
from jaxrl.planning.speed import update_seconds
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import sampling_layout

LEAST_SPEEDUP = 1.15  # the ranking is too rough to overrule the user for less
_MOST_TOKENS = 16384  # on a device, in a micro-batch
_MOST_CONTEXT = 64


@dataclass(frozen=True)
class Candidate:
    """One choice of settings, with its estimated memory and time."""

    config: Config
    mesh: dict[str, int]
    tokens_per_device: int
    sampler: SamplerSpec | None  # the embedded one
    sampler_shards: int
    has_small_cache: bool  # whether it keeps many slots idle, even though most responses end far before the limit
    estimate: Estimate
    seconds: float  # of an update


class _Placement(NamedTuple):
    """The model on a mesh with no devices, and the shapes of a run there."""

    model: Transformer
    packing: PackingSpec


class Search:
    """The candidates for one run on some hardware."""

    def __init__(self, config: Config, arch: Architecture, hardware: Hardware, longest_prompt: int) -> None:
        self.config = config
        self.arch = arch
        self.hardware = hardware
        self.longest_prompt = longest_prompt
        self._model = shapes.build_model(dataclasses.replace(config, mesh=MeshConfig()), arch, jax.devices("cpu")[:1])
        self._auxiliary = AuxiliaryModels.of(self._model, config)
        models = (self._model, *filter(None, self._auxiliary))
        self._dimensions = [item for model in models for item in model.arch.dimensions().items()]
        self._has_frozen = bool(config.model.lora_rank or self._auxiliary.reference or self._auxiliary.teacher)

    def as_given(self) -> Candidate:
        """The user's own settings. Raises a `UserError` if they do not suit the hardware, as training would."""
        return self._candidate(self.config, self._place(self.config))

    def ranked(self, limit: float) -> list[Candidate]:
        """All candidates: those that fit in `limit` bytes, best first, and then the rest, smallest first."""
        candidates = list(self._candidates(limit))
        given = None
        with suppress(UserError):
            given = self.as_given()
            candidates.insert(0, given)
        # The model of speed knows nothing of a CPU, so there any settings that fit are kept.
        head_start = math.inf if self.hardware.platform == "cpu" else LEAST_SPEEDUP

        def rank(candidate: Candidate) -> tuple[float, ...]:
            if candidate.estimate.least_peak > limit:
                return math.inf, candidate.estimate.least_peak
            # Sampling takes longer than training, so what the sampler gives up counts first.
            sharded = candidate.config.rollout.shard_weights > self.config.rollout.shard_weights
            seconds = candidate.seconds / (head_start if candidate is given else 1)
            return candidate.has_small_cache, sharded, seconds, candidate.estimate.least_peak

        return sorted(candidates, key=rank)

    def first_fit(self, limit: float) -> Candidate | None:
        """The first candidate found that fits in `limit` bytes. Quicker than `ranked`, which tries them all."""
        fitting = (candidate for candidate in self._candidates(limit) if candidate.estimate.least_peak <= limit)
        return next(fitting, None)

    def flags(self, candidate: Candidate) -> list[str]:
        """The flags that turn the user's settings into the candidate's."""
        pairs = zip(settings(self.config), settings(candidate.config), strict=True)
        return [f"--config.{key}={str(new).lower()}" for (key, _, old), (_, _, new) in pairs if new != old]

    def _candidates(self, limit: float) -> Iterator[Candidate]:
        for mesh in self._meshes():
            with suppress(UserError):
                for candidate in self._on_mesh(dataclasses.replace(self.config, mesh=mesh), limit):
                    if candidate.estimate.offloaded <= self.hardware.offload_limit:
                        yield candidate

    def _meshes(self) -> Iterator[MeshConfig]:
        hardware = self.hardware

        def divisors(most: int) -> list[int]:
            return [size for size in range(1, most + 1) if hardware.chips % size == 0]

        sizes = itertools.product(divisors(_MOST_CONTEXT), divisors(GPUS_PER_NODE), divisors(self.arch.experts or 1))
        for context, tensor, expert in sizes:
            data, rest = divmod(hardware.chips, expert * context * tensor)
            if rest:
                continue
            # Where the weights cannot be split that many ways, the devices that are left hold copies.
            width = math.gcd(*(size for _, (axis, size) in self._dimensions if axis == "embed"))
            split = math.gcd(data, max(1, width // (expert * context)))
            copies = 0 if split == data else data // split * hardware.slices
            yield MeshConfig(data=-1, tensor=tensor, expert=expert, context=context, replica=copies)

    def _on_mesh(self, config: Config, limit: float) -> Iterator[Candidate]:
        """Yields candidates from the fastest to the leanest. Skips those that are leaner than one that fits."""
        config = changed(config, "memory", tokens_per_device=0)
        placement = self._place(config)
        remats = ["none", "attention", "full"]
        # Each budget is just enough for a whole number of the longest sequences.
        share = (placement.packing.longest_sequence - 1) / config.mesh.context
        least, *larger = sorted({round_up(math.ceil(share * 2**power), 2 * ALIGNMENT) for power in range(8)})
        budgets = [least, *(budget for budget in larger if budget <= _MOST_TOKENS)]
        offloads = [(False, False)]  # of the optimiser, and of the frozen weights
        if self.hardware.platform != "cpu":
            remats.append("offload")
            offloads += [(False, True), (True, False), (True, True)] if self._has_frozen else [(True, False)]
        for optimizer, frozen in offloads:
            base = changed(config, "memory", offload_optimizer=optimizer, offload_frozen=frozen)
            base = self._fit_sampler(base, placement, limit)
            # A kind of rematerialisation that does not fit one budget fits no larger one.
            remats_left = list(remats)
            for budget in budgets:
                while remats_left:
                    trial = changed(base, "memory", tokens_per_device=budget, remat=remats_left[0])
                    candidate = self._candidate(trial, placement)
                    yield candidate
                    if candidate.estimate.least_peak <= limit:
                        break
                    remats_left.pop(0)
            if "none" in remats_left:
                return

    def _fit_sampler(self, config: Config, placement: _Placement, limit: float) -> Config:
        """Lets a cache that is too large size itself, and shards the sampler's weights if that leaves too little."""
        if not _samples_here(config):
            return config
        if config.rollout.cache_gib and self._candidate(config, placement).estimate.total("rollout") > limit:
            config = changed(config, "rollout", cache_gib=0.0)
        candidate = self._candidate(config, placement)
        is_short = candidate.has_small_cache or candidate.estimate.total("rollout") > limit
        layout = placement.model.layout
        if is_short and sampling_layout(layout, self.arch, shard_weights=True).mesh.shape != layout.mesh.shape:
            return changed(config, "rollout", shard_weights=True)
        return config

    def _candidate(self, config: Config, placement: _Placement) -> Candidate:
        model, packing = placement
        if budget := config.memory.tokens_per_device:
            packing = dataclasses.replace(packing, row_length=budget * model.layout.context)
        sampler = None
        has_small_cache = False
        if _samples_here(config):
            longest = shapes.sampling_limits(config, self.arch, self.longest_prompt).sequence
            sampler = sampler_spec(config, model, longest, (), room_for_sampler(config, model, self.hardware.capacity))
            # Slots that were given up, to make room for the others' states, are idle too.
            slots = sampler_spec(config, model, longest, ()).slots if sampler.snapshots else sampler.slots
            has_small_cache = cache_is_small(dataclasses.replace(sampler, slots=slots))
        return Candidate(
            config,
            dict(model.layout.mesh.shape),
            packing.row_length // model.layout.context,
            sampler,
            sampling_layout(model.layout, self.arch, config.rollout.shard_weights).shards("tokens"),
            has_small_cache,
            estimate(config, model, self._auxiliary, packing, sampler),
            update_seconds(config, model, packing, self.hardware),
        )

    def _place(self, config: Config) -> _Placement:
        model = on_abstract_mesh(self._model, config.mesh, self.hardware, self._dimensions)
        return _Placement(model, shapes.packing_spec(config, model, self.longest_prompt))


def on_abstract_mesh(
    model: Transformer, mesh: MeshConfig, hardware: Hardware, dimensions: Iterable[tuple[str, Dimension]]
) -> Transformer:
    """The model as it would lie on `hardware`. Raises a `UserError` if the mesh does not suit both."""
    sizes = dataclasses.asdict(mesh) | {"replica": mesh.replica or hardware.slices}
    left = hardware.devices // max(1, abs(math.prod(sizes.values())))
    shape = tuple(left if sizes[axis] == -1 else sizes[axis] for axis in AXES)
    if math.prod(shape) != hardware.devices or (shape[0] * shape[1]) % hardware.slices:
        raise UserError(f"The mesh does not divide the {hardware.devices} device(s) of {hardware.name}.")
    layout = dataclasses.replace(model.layout, mesh=cast(Mesh, AbstractMesh(shape, AXES)), platform=hardware.platform)
    for name, (axis, size) in dimensions:
        if size % layout.shards(axis):
            raise UserError(f"The mesh does not divide the model's {name} ({size}).")
    return model.on(layout)


def _samples_here(config: Config) -> bool:
    return config.rollout.engine == "embedded" and not config.sft.enabled


def changed(config: Config, section: str, **changes: object) -> Config:
    """A copy of `config` with these settings of one section changed."""
    return dataclasses.replace(config, **{section: dataclasses.replace(getattr(config, section), **changes)})

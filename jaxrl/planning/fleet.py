"""Sizes the TPU slices that run `jaxrl serve` for a trainer: each one's mesh and memory, and how many it takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import jax

from jaxrl.config import Config, MeshConfig
from jaxrl.config.tpu_fleet import check_fleet_mesh, read_fleet_mesh, server_config
from jaxrl.errors import UserError, naming
from jaxrl.models.architecture import Architecture
from jaxrl.models.transformer import Transformer
from jaxrl.planning import shapes
from jaxrl.planning.footprint import Parts
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.sampler_size import least_cache_bytes, sequence_bytes
from jaxrl.planning.search import LEAST_SPEEDUP, changed, on_abstract_mesh
from jaxrl.planning.server_size import server_memory, server_spec
from jaxrl.planning.speed import decode_seconds, prefill_seconds
from jaxrl.rollout.limits import limits
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import sampling_model

MOST_SLICES = 256
_MOST_TENSOR = 8


@dataclass(frozen=True)
class Server:
    """One slice on one mesh. Sizes are bytes on one chip."""

    mesh: MeshConfig | None  # as `--fleet-mesh` gives it
    model: Transformer  # as it lies for sampling
    spec: SamplerSpec
    phases: dict[str, Parts]
    least_peak: float  # with the least cache that works, unless the settings fix it
    sequence_bytes: float  # the cache of a response that is halfway to the limit

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def shards(self) -> int:
        """The data shards, each with slots and pages of its own."""
        return self.model.layout.shards("tokens")


class Servers:
    """The slices that `--fleet` and `--fleet-mesh` name, on the best mesh unless that is given."""

    def __init__(self, config: Config, arch: Architecture, fleet: str, fleet_mesh: str, longest_prompt: int) -> None:
        with naming("--fleet"):
            hardware = Hardware.named(fleet)
        if hardware.platform != "tpu":
            raise UserError(f"--fleet takes TPU slices, such as v6e-8 or 2xv6e-8; got {fleet!r}.")
        self.config = config
        self.slices = hardware.slices
        self.hardware = dataclasses.replace(hardware, slices=1)
        self._limits = limits(config, longest_prompt)
        self._longest = shapes.sampling_limits(config, arch, longest_prompt).sequence
        # A server is sent the weights with any adapters merged.
        plain = changed(dataclasses.replace(config, mesh=MeshConfig()), "model", lora_rank=0, lora_modules=())
        self._model = shapes.build_model(plain, arch, jax.devices("cpu")[:1])

        mesh = read_fleet_mesh(fleet_mesh)
        check_fleet_mesh(mesh, self.hardware.chips)
        with naming("--fleet"):
            self.server = self._on_mesh(mesh, self.hardware) if mesh else self._best(self.hardware)

    def step_seconds(self, slices: int) -> float:
        """The time that so many slices take to sample a step's batch, if every response reaches the limit."""
        return self._step_seconds(self.server, self.hardware, slices)

    def slices_for(self, seconds: float) -> int | None:
        """The fewest slices that sample a step's batch in that time, or None if no number does."""
        if self.step_seconds(MOST_SLICES) > seconds:
            return None
        return next(slices for slices in range(1, MOST_SLICES + 1) if self.step_seconds(slices) <= seconds)

    def least_that_fits(self) -> Hardware | None:
        """The smallest larger slice that a server fits on."""
        for hardware in self.hardware.larger():
            if any(server.least_peak <= hardware.limit for server in self._candidates(hardware)):
                return hardware
        return None

    def _best(self, hardware: Hardware) -> Server:
        def rank(server: Server) -> tuple[float, float]:
            if server.least_peak > hardware.limit:
                return math.inf, server.least_peak
            return 0, self._step_seconds(server, hardware, self.slices) * (LEAST_SPEEDUP if server.mesh else 1)

        # With no candidate, the default mesh raises the reason.
        return min(list(self._candidates(hardware)) or [self._on_mesh(None, hardware)], key=rank)

    def _candidates(self, hardware: Hardware) -> Iterator[Server]:
        meshes: list[MeshConfig | None] = [None]
        experts = self._model.arch.experts or 1
        for tensor, expert in itertools.product(range(1, _MOST_TENSOR + 1), range(1, experts + 1)):
            if hardware.chips % (tensor * expert) == 0 and experts % expert == 0:
                meshes.append(MeshConfig(tensor=tensor, expert=expert))
        for mesh in meshes:
            with suppress(UserError):
                yield self._on_mesh(mesh, hardware)

    def _on_mesh(self, mesh: MeshConfig | None, hardware: Hardware) -> Server:
        config = server_config(self.config, mesh)
        stored = on_abstract_mesh(self._model, config.mesh, hardware, self._model.arch.dimensions().items())
        spec = server_spec(config, stored, self._longest, (), hardware.capacity)
        phases = server_memory(stored, spec)
        sampling = phases["rollout"]
        optional = 0 if config.rollout.cache_gib else sampling["kv_cache"] - least_cache_bytes(stored, spec)
        return Server(
            mesh=mesh,
            model=sampling_model(stored, spec.shard_weights),
            spec=spec,
            phases=phases,
            least_peak=max(sum(sampling.values()) - optional, sum(phases["weight_sync"].values())),
            sequence_bytes=sequence_bytes(stored, spec, self._mean_length),
        )

    @property
    def _mean_length(self) -> int:
        return (self._limits.prompt + self._limits.sequence) // 2

    def _step_seconds(self, server: Server, hardware: Hardware, slices: int) -> float:
        rollout = self.config.rollout
        shards = slices * server.shards
        episodes = rollout.prompts_per_step * rollout.samples_per_prompt
        in_flight = episodes * max(1, rollout.max_staleness) / shards
        in_cache = server.phases["rollout"]["kv_cache"] / server.sequence_bytes
        running = min(server.spec.slots, in_cache, in_flight)
        passes = self._limits.budget * episodes / (shards * running)
        decoding = decode_seconds(server.model, hardware, max(1, running), self._mean_length, server.sequence_bytes)
        # A group's first prompt is computed once. Each further sequence of an episode has a prompt of its own.
        prompts = rollout.prompts_per_step + episodes * (self._limits.sequences - 1)
        return passes * decoding + prompts / shards * prefill_seconds(server.model, hardware, self._limits.prompt)

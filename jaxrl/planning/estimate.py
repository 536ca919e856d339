"""Estimates a run's peak memory on one device, by arithmetic on its shapes. docs/planning.md gives its accuracy.

Weights, Adam's state, the KV cache and what rematerialisation keeps are counted exactly. What one layer needs while it
runs is a few multiples of its arrays, read from the TPU compiler's buffer assignments.
"""

import dataclasses
import logging
from dataclasses import dataclass

import jax

from jaxrl.config import Config
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import PackingSpec
from jaxrl.learner.reference import reference_kind
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.step import fuses_head
from jaxrl.models.parts.moe import route_type
from jaxrl.models.transformer import Transformer
from jaxrl.planning.footprint import Footprint, Parts, footprint_of
from jaxrl.planning.sampler_size import least_cache_bytes, sampler_memory
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.chips import GIB, MARGIN_MIB, MIB
from jaxrl.telemetry.gauges import Gauges

log = logging.getLogger("jaxrl")

_BATCH_BYTES_PER_TOKEN = 40
_FILLED_SHARE = 0.85  # of an accelerator while it samples; the rest allows for this estimate's error
_CPU_SAMPLER_SHARE = 0.25  # of the machine's memory
_CPU_RUNTIME = 1.0 * GIB  # Python, the libraries and the compiler


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device; on CPU, in the whole process."""

    phases: dict[str, Parts]
    # What the compiler's figure for a phase's main program should be. The rest of the phase lies beside that program.
    programs: dict[str, float]
    offloaded: float  # to the host, for each device
    optional_cache: float = 0  # the part of the sampler's cache that it has only because there is room

    @property
    def phase(self) -> str:
        """The phase of the peak."""
        return max(self.phases, key=self.total)

    @property
    def peak(self) -> float:
        return self.total(self.phase)

    @property
    def least_peak(self) -> float:
        """The peak if the sampler has only the least cache that works."""
        return max(self.total(phase) - (self.optional_cache if phase == "rollout" else 0) for phase in self.phases)

    def total(self, phase: str) -> float:
        return sum(self.phases[phase].values())

    def corrected(self, phase: str, compiled: float) -> "Estimate":
        """Takes the compiler's figure for a phase's program. The difference goes to the least certain parts."""
        parts = dict(self.phases[phase])
        error = compiled - self.programs[phase]
        for name in ("activations", "cast_weights", "gradients"):
            if name in parts:
                size = parts[name] + error
                parts[name] = max(0, size)
                error = min(0, size)
        return dataclasses.replace(
            self, phases=self.phases | {phase: parts}, programs=self.programs | {phase: compiled}
        )


def device_capacity() -> int:
    """Bytes that this process may use on one device; on CPU, in all."""
    reading = Gauges(jax.local_devices()[:1]).read()[0][0]
    return (reading.allocator or reading.device).capacity * MIB


def usable_memory(model: Transformer, capacity: float) -> float:
    """Bytes of one device that may be filled while it samples."""
    if model.layout.platform == "cpu":
        return _CPU_SAMPLER_SHARE * capacity / _devices_in_process(model)
    return _FILLED_SHARE * (capacity - MARGIN_MIB * MIB)


def room_for_sampler(config: Config, model: Transformer, capacity: float) -> float:
    """Bytes of one device that the embedded sampler may fill, beside what the trainer keeps there."""
    if model.layout.platform == "cpu":
        return usable_memory(model, capacity)
    resident, _ = _resident(config, model, AuxiliaryModels.of(model, config))
    return usable_memory(model, capacity) - sum(resident.values())


def warn_if_too_large(config: Config, model: Transformer, packing: PackingSpec, sampler: SamplerSpec | None) -> None:
    """Logs the estimate for this process's devices, and warns if the run may not fit."""
    capacity = device_capacity()
    found = estimate(config, model, AuxiliaryModels.of(model, config), packing, sampler)
    log.info("Memory: about %.1f GiB at the peak, in %s.", found.peak / GIB, found.phase)
    if capacity and found.peak > capacity - MARGIN_MIB * MIB:
        largest = sorted(found.phases[found.phase].items(), key=lambda part: -part[1])[:3]
        log.warning(
            "This run %s run out of memory in %s: it needs about %.1f GiB of the %.1f GiB there is (%s). "
            "`jaxrl plan`, with the same --config flags, finds settings that fit.",
            "will probably" if found.peak > capacity else "may",
            found.phase,
            found.peak / GIB,
            capacity / GIB,
            ", ".join(f"{name} {size / GIB:.1f}" for name, size in largest),
        )


def estimate(
    config: Config, model: Transformer, auxiliary: AuxiliaryModels, packing: PackingSpec, sampler: SamplerSpec | None
) -> Estimate:
    """Estimates each phase of a step. All models lie on `model.layout`, whose mesh may be abstract."""
    layout = model.layout
    memory = config.memory
    on_cpu = layout.platform == "cpu"
    learners = _learners(model, auxiliary)
    policy = learners[0]
    kl_targets = _kl_targets(config, model, auxiliary)
    resident, offloaded = _resident(config, model, auxiliary)

    tokens = packing.row_length // layout.context
    batch = packing.capacity * tokens * (_BATCH_BYTES_PER_TOKEN + _route_bytes_per_token(packing))
    with_batches = resident | {"batches": batch * config.algorithm.mini_batches}
    compared = [(auxiliary.teacher, config.distill.estimator), (auxiliary.reference, config.kl.estimator)]
    exact_kls = sum(estimator == "exact" for other, estimator in compared if other)
    fused_head = fuses_head(model, StepSettings.of(config))
    scratches = [policy.update_scratch(config, tokens, fused_head=fused_head, exact_kls=exact_kls)]
    scratches += [critic.update_scratch(config, tokens, fused_head=False, exact_kls=0) for critic in learners[1:]]
    # The learners take turns, so only the larger one's scratch counts.
    scratch = max(scratches, key=lambda parts: sum(parts.values()))
    phases = {"actor_update": with_batches | scratch}
    # The teacher or the reference is an argument of the train step only for an exact KL.
    outside_step = 0
    if on_cpu or not memory.offload_frozen:
        outside_step = sum(other.stored * other.itemsize for other, estimator in kl_targets if estimator != "exact")
    programs = {"actor_update": sum(resident.values()) - outside_step + batch + sum(scratch.values())}
    if memory.remat == "offload" and not on_cpu:
        offloaded += max(learner.layer_inputs(tokens) for learner in learners)
    if kl_targets:
        forward = max(other.forward_scratch(tokens) for other, _ in kl_targets)
        phases["reference_logprob"] = with_batches | {"activations": forward}

    optional_cache = 0.0
    if sampler:
        sampling, programs["rollout"] = sampler_memory(model, sampler)
        if not config.rollout.cache_gib and not on_cpu:
            optional_cache = sampling["kv_cache"] - least_cache_bytes(model, sampler)
        phases["rollout"] = resident | sampling
    elif not config.sft.enabled:
        largest = max(policy.count([weight]) for weight in model.weights.values())
        phases["weight_sync"] = resident | {"sampler_weights": largest * policy.itemsize}

    if on_cpu:
        # The process keeps what it frees, and the step's one large block does not fit into the pieces that the
        # sampler and a checkpoint's writers leave.
        last_phase = phases.get("rollout" if sampler else "weight_sync", {})
        freed = last_phase.get("sampler_weights", 0) + last_phase.get("kv_cache", 0)
        phases["actor_update"]["freed_but_kept"] = freed + resident["weights"]
        sharing = _devices_in_process(model)
        phases = {
            phase: {name: size * sharing for name, size in parts.items()} | {"runtime": _CPU_RUNTIME}
            for phase, parts in phases.items()
        }
        programs = {phase: size * sharing for phase, size in programs.items()}
    return Estimate(phases, programs, offloaded, optional_cache)


def _route_bytes_per_token(packing: PackingSpec) -> int:
    if not packing.replay:
        return 0
    layers, top_k, experts = packing.replay
    return layers * top_k * route_type(experts).itemsize


def _learners(model: Transformer, auxiliary: AuxiliaryModels) -> list[Footprint]:
    """The policy, and then the critic if there is one."""
    return [footprint_of(learner, model.layout) for learner in (model, auxiliary.critic) if learner]


def _kl_targets(config: Config, model: Transformer, auxiliary: AuxiliaryModels) -> list[tuple[Footprint, str]]:
    """The teacher and the reference, each with its KL estimator. With LoRA, the reference may share the base."""
    compared: list[tuple[Transformer | None, str]] = [(auxiliary.teacher, config.distill.estimator)]
    if auxiliary.reference and (not config.model.lora_rank or reference_kind(config) == "model"):
        compared.append((auxiliary.reference, config.kl.estimator))
    return [(footprint_of(other, model.layout), estimator) for other, estimator in compared if other]


def _resident(config: Config, model: Transformer, auxiliary: AuxiliaryModels) -> tuple[Parts, float]:
    """What stays on the device in every phase, and the bytes that are offloaded instead."""
    learners = _learners(model, auxiliary)
    frozen = sum(learner.frozen * learner.itemsize for learner in learners)
    frozen += sum(other.stored * other.itemsize for other, _ in _kl_targets(config, model, auxiliary))
    resident: Parts = {
        "weights": sum(4 * learner.trained for learner in learners),
        "optimizer": sum(8 * learner.trained for learner in learners),
        "frozen_weights": frozen,
    }
    offloaded = 0.0
    offloads = {"optimizer": config.memory.offload_optimizer, "frozen_weights": config.memory.offload_frozen}
    for name, is_offloaded in offloads.items():
        if is_offloaded and model.layout.platform != "cpu":  # on CPU, host memory is the same memory
            offloaded += resident[name]
            resident[name] = 0
    return resident, offloaded


def _devices_in_process(model: Transformer) -> int:
    return max(1, model.layout.mesh.size // jax.process_count())

"""A run's peak memory on one device, by arithmetic on its shapes. docs/planning.md compares it with the compiler.

Weights, Adam's state, the KV cache and what rematerialisation keeps are counted exactly. What one layer needs while it
runs is a few multiples of its arrays, read from the TPU compiler's buffer assignments.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np

from jaxrl.config import Config
from jaxrl.learner.companions import Companions
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.layers import Weight
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.sharding import Layout, gathered, round_up
from jaxrl.samplers.embedded.decoder import DecoderSpec
from jaxrl.telemetry.chips import GIB, MARGIN_MIB, MIB
from jaxrl.telemetry.gauges import Gauges

log = logging.getLogger("jaxrl")

_BATCH_BYTES_PER_TOKEN = 40
_TPU_LANES = 128
_KL_TILE = 512  # tokens
_CPU_RUNTIME = 1.0 * GIB  # Python, the libraries and the compiler

Parts = dict[str, float]


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device; on CPU, in the whole process."""

    phases: dict[str, Parts]
    # What the compiler's figure for a phase's main program should be. The rest of the phase lies beside that program.
    programs: dict[str, float]
    offloaded: float  # to the host, for each device

    @property
    def phase(self) -> str:
        return max(self.phases, key=self.total)

    @property
    def peak(self) -> float:
        return self.total(self.phase)

    def total(self, phase: str) -> float:
        return sum(self.phases[phase].values())

    def corrected(self, phase: str, compiled: float) -> "Estimate":
        """With the compiler's figure for the phase's program. The difference goes to the least certain parts."""
        parts, error = dict(self.phases[phase]), compiled - self.programs[phase]
        for name in ("activations", "cast_weights", "gradients"):
            if name in parts:
                parts[name], error = max(0, parts[name] + error), min(0, parts[name] + error)
        return dataclasses.replace(
            self, phases=self.phases | {phase: parts}, programs=self.programs | {phase: compiled}
        )


def warn_if_too_large(config: Config, model: Transformer, packing: PackingSpec, decoder: DecoderSpec | None) -> None:
    reading = Gauges(jax.local_devices()[:1]).read()[0][0]
    capacity = (reading.allocator or reading.device).capacity * MIB
    found = estimate(config, model, Companions.of(model, config), packing, decoder)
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
    config: Config, model: Transformer, companions: Companions, packing: PackingSpec, decoder: DecoderSpec | None
) -> Estimate:
    """All models lie on `model.layout`, whose mesh may be abstract."""
    layout, memory = model.layout, config.memory
    on_cpu = layout.platform == "cpu"
    policy = Footprint(model, layout)
    critic = companions.critic and Footprint(companions.critic, layout)
    compared = [(companions.teacher, config.distill.estimator), (companions.reference, config.kl.estimator)]
    # With LoRA the reference is the policy's own base.
    judged = [(Footprint(other, layout), how) for other, how in compared[: 1 if config.model.lora_rank else 2] if other]
    judges = [judge for judge, _ in judged]
    learners = [policy, critic] if critic else [policy]

    # On CPU, host memory is the same memory.
    adam_stays, frozen_stays = (on_cpu or not away for away in (memory.offload_optimizer, memory.offload_frozen))
    adam = sum(8 * learner.trained for learner in learners)
    frozen = sum(learner.frozen * learner.bytes for learner in learners) + sum(j.stored * j.bytes for j in judges)
    resident = {
        "weights": sum(4 * learner.trained for learner in learners),
        "optimizer": adam * adam_stays,
        "frozen_weights": frozen * frozen_stays,
    }
    offloaded: float = adam * (not adam_stays) + frozen * (not frozen_stays)

    tokens = packing.row_length // layout.context
    routes = math.prod(packing.replay[:2]) * (1 + (packing.replay[2] > 256)) if packing.replay else 0
    batch = packing.capacity * tokens * (_BATCH_BYTES_PER_TOKEN + routes)
    staged = resident | {"batches": batch * config.algorithm.mini_batches}
    # The learners take turns, so only the larger one's scratch counts.
    exact = sum(estimator == "exact" for other, estimator in compared if other)
    scratch = [one.update(config, tokens, packing.capacity > 1, exact * (one is policy)) for one in learners]
    update = max(scratch, key=lambda parts: sum(parts.values()))
    phases = {"actor_update": staged | update}
    # A judge is part of the train step only where its whole distribution is compared.
    beside = sum(judge.stored * judge.bytes for judge, estimator in judged if estimator != "exact") * frozen_stays
    programs = {"actor_update": sum(resident.values()) - beside + batch + sum(update.values())}
    if memory.remat == "offload" and not on_cpu:
        offloaded += max(learner.layer_inputs(tokens) for learner in learners)
    if judges:
        phases["reference_logprob"] = staged | {"activations": max(judge.forward(tokens) for judge in judges)}

    if decoder:
        sampling, programs["rollout"] = policy.sampling(decoder)
        phases["rollout"] = resident | sampling
    else:
        largest = max(policy.count([weight]) for weight in model.weights.values())
        phases["weight_sync"] = resident | {"sampler_weights": largest * policy.bytes}

    if on_cpu:
        # The process keeps what it frees, and the step's one large block does not fit into the pieces that the
        # sampler and a checkpoint's writers leave.
        sampler = sum(size for name, size in [*phases.values()][-1].items() if name in ("sampler_weights", "kv_cache"))
        phases["actor_update"]["freed_but_kept"] = sampler + resident["weights"]
        sharing = max(1, layout.mesh.size // jax.process_count())
        phases = {
            phase: {name: size * sharing for name, size in parts.items()} | {"runtime": _CPU_RUNTIME}
            for phase, parts in phases.items()
        }
        programs = {phase: size * sharing for phase, size in programs.items()}
    return Estimate(phases, programs, offloaded)


class Footprint:
    """What one model takes on one device. Weights are counted in entries, and all else in bytes."""

    def __init__(self, model: Transformer, layout: Layout) -> None:
        self.model, self.arch, self.layout = model, model.arch, layout
        self.bytes, self.tensor = np.dtype(layout.dtype).itemsize, layout.shards("heads")
        # DeepSeek-V4 carries several residual streams from layer to layer.
        self._residual = self.arch.width * getattr(getattr(self.arch, "deepseek", None), "streams", 1)
        self._shards = {axis: layout.shards(axis) for w in model.weights.values() for axis in w.axes if axis}
        self._trained = [weight for name, weight in model.weights.items() if model.is_trained(name)]
        self.stored, self.trained = self.count(model.weights.values()), self.count(self._trained)
        self.frozen = self.stored - self.trained
        self._stacked = np.dtype(layout.stack_dtype).itemsize
        matrices = [w for w in model.weights.values() if "layers" in w.axes and len(w.shape) > 2]
        self._projections = [w for w in matrices if "experts" not in w.axes]
        # Of one layer, gathered for use.
        self.dense = self.count(self._projections, whole=True) / self.arch.layers
        self.experts = self.count(matrices, whole=True) / self.arch.layers - self.dense

    def count(self, weights: Iterable[Weight], *, whole: bool = False) -> int:
        return sum(math.prod(self._shape(weight, whole=whole)) for weight in weights)

    def routed_rows(self, tokens: int) -> float:
        """Rows that a device's experts get. An exchange has room for a quarter more than an even share."""
        return tokens * self.arch.top_k * (1.25 if self.layout.shards("experts") > 1 else 1)

    def layer_inputs(self, tokens: int) -> float:
        return self.arch.layers * tokens * self._residual * self._stacked

    def update(self, config: Config, tokens: int, accumulates: bool, exact_kls: int) -> Parts:
        """The train step's scratch: at the start or the end of a micro-batch's backward pass, or in the optimiser."""
        in_layers = sum(self._padded(weight) for weight in self._trained if "layers" in weight.axes)
        at_ends = [self._padded(weight) for weight in self._trained if "layers" not in weight.axes]
        total = 4 * (in_layers + sum(at_ends))
        kept, vocab = self._kept(config.memory.remat, tokens), self.arch.vocab / self.tensor
        # An exact KL gathers both output tables whole, with copies of the gradient and a few tiles of logits.
        comparing = vocab * (self.arch.width * (4 * self.bytes + 4) + 7 * 4 * min(tokens, _KL_TILE))
        # On TPU, each layer's weights are cast as the layer runs.
        cast = self._cast(w for w in self._trained if "layers" not in w.axes or self.layout.platform != "tpu")
        head = {
            "gradients": total * accumulates,
            "cast_weights": cast,
            "activations": kept + exact_kls * comparing,
        }
        backward = {
            # The head's gradient comes first, and waits for the rest unless there is a total to add it to.
            "gradients": self._stacked * in_layers + (total if accumulates else 4 * max(at_ends, default=0)),
            "cast_weights": cast,
            "activations": kept + self._layer(tokens),
        }
        # Offloaded moments come over a layer at a time, but those of the ends come whole.
        stepping = {"gradients": total, "activations": 8 * sum(at_ends) * config.memory.offload_optimizer}
        return max(head, backward, stepping, key=lambda parts: sum(parts.values()))

    def forward(self, tokens: int) -> float:
        return self._layer(tokens) / 2

    def sampling(self, decoder: DecoderSpec) -> tuple[Parts, float]:
        """The embedded sampler's parts, and how much of them its decoding program takes."""
        arch, layout = self.arch, self.layout
        weights = self.bytes * self.count(self.model.weights.values(), whole=not decoder.shard_weights)
        per_token = 2 * arch.layers * arch.kv_heads // self.tensor * arch.head_dim * self.bytes
        slots, prompts = decoder.slots // layout.shards("tokens"), decoder.prefill_row // layout.context
        one_slot = jax.eval_shape(lambda: self.model.family.empty_cache(1, decoder.longest_sequence))
        split = self.tensor if "heads" in self.model.family.cache_axes else 1
        cache = slots * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one_slot)) / split
        decoding = 3 * 4 * slots * arch.vocab
        if decoder.shard_weights:
            decoding += self.bytes * (arch.vocab * arch.width / self.tensor + self.dense + self.experts)
        scratch = max(decoding, self._cast(self._trained) + self.forward(prompts))
        parts = {"sampler_weights": weights, "kv_cache": cache + prompts * per_token, "activations": scratch}
        return parts, weights + cache + decoding

    def _shape(self, weight: Weight, *, whole: bool = False) -> list[int]:
        axes = gathered(weight.axes) if whole else weight.axes
        return [size // self._shards[axis] if axis else size for size, axis in zip(weight.shape, axes, strict=True)]

    def _padded(self, weight: Weight) -> float:
        """A TPU pads an array's last axis to its lanes. For about a third of the gradients that is the narrow one."""
        shape = self._shape(weight)
        narrow = min(shape[-2:]) if self.layout.platform == "tpu" and len(shape) > 1 else _TPU_LANES
        return math.prod(shape) * (2 + round_up(narrow, _TPU_LANES) / narrow) / 3

    def _cast(self, weights: Iterable[Weight]) -> float:
        """The compiler casts float32 weights whole, ahead of its loops."""
        return self.bytes * self.count(weights) if self.bytes < 4 else 0

    def _kept(self, remat: str, tokens: int) -> float:
        """From the forward pass of all layers, for the backward pass."""
        arch = self.arch
        if remat == "offload" and self.layout.platform != "cpu":
            return 3 * self.layer_inputs(tokens) / arch.layers  # on their way to or from the host
        kept = self.layer_inputs(tokens)
        if remat in ("attention", "none"):
            kept += arch.layers * tokens * arch.heads // self.tensor * (arch.head_dim * self._stacked + 4)
        if remat == "none":
            shapes = [self._shape(weight, whole=True) for weight in self._projections if not weight.adapter]
            # The output of a dense MLP goes only into the next layer's input.
            outputs = sum(math.prod(shape[:-1]) for shape in shapes) - (0 if arch.experts else arch.layers * arch.width)
            kept += tokens * outputs * self._stacked
        return kept

    def _layer(self, tokens: int) -> float:
        """The working arrays of one layer's backward pass. Norms and rotations work in float32."""
        arch, layout, size = self.arch, self.layout, self.bytes
        queries, keys = (heads * arch.head_dim / self.tensor for heads in (arch.heads, arch.kv_heads))
        hidden = arch.mlp_width / self.tensor
        total = size * self.dense + tokens * (self._residual * (size + 4) + queries * (4 * size + 8))
        total += 4 * size * keys * tokens * (layout.context - 1)
        if not arch.experts:
            return total + 5 * size * tokens * hidden
        # The exchange is rematerialised inside the layer, and sums its turns' gradients.
        copies, buffers = (4, 10) if layout.shards("experts") > 1 else (2, 3)
        return total + size * (copies * self.experts + buffers * self.routed_rows(tokens) * (arch.width + hidden))

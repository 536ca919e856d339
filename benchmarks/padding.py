"""The share of computed token slots that is padding, at the full-size presets' shapes, on long-tailed lengths.

Every slot of every micro-batch that runs is counted, empty rows too. `CASE/floor` is the gaps in rows that no packer
could avoid.
"""

import dataclasses
import json
import math
from collections.abc import Sequence as Many

import numpy as np
from jax.sharding import AbstractMesh

from jaxrl.config import Config
from jaxrl.data.types import Problem
from jaxrl.flags import load_config
from jaxrl.learner.batches import make_batches
from jaxrl.learner.packing import Batch, PackingSpec, computed_tokens
from jaxrl.models.families import read_architecture
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import AXES
from jaxrl.parallel.sharding import Layout
from jaxrl.planning.shapes import packing_spec
from jaxrl.rewards.types import Score
from jaxrl.rollout.limits import limits
from jaxrl.rollout.types import Attempt, Group, Trajectory
from jaxrl.samplers.types import Sequence

# Each on the devices that its recipe names. Presets that differ from these only in the model or the data are left out.
DEVICES = {
    "grpo:qwen2.5-1.5b-gsm8k": 2,
    "ppo:qwen2.5-1.5b-gsm8k": 2,
    "dapo:qwen3-8b": 16,
    "dapo:qwen3-30b-a3b": 32,
    "gspo:qwen3-30b-a3b": 32,
    "dapo:qwen2.5-32b": 128,
    "dapo:deepseek-v4-flash": 64,
    "delethink:r1-1.5b-24k": 8,
    "delethink:r1-1.5b-96k": 8,
    "delethink:r1-1.5b-15-chunk": 8,
}
PROBLEMS = 20_000
# A case runs steps until it has this many slots or this many steps, since one step's last micro-batch is luck.
SLOTS, STEPS = 40_000_000, 20


def measure(smoke: bool) -> dict[str, float]:
    shares, floors = {}, {}
    for preset in list(DEVICES)[: 1 if smoke else None]:
        for sharing in ("plain",) if "deepseek" in preset else ("plain", "shared"):
            config = load_config(preset, [f"--config.memory.share_prompts={sharing == 'shared'}"])
            name = f"{preset}/{sharing}"
            shares[name], floors[f"{name}/floor"] = run_case(config, DEVICES[preset], 1 if smoke else STEPS)
    return {"padding": max(shares.values()), **shares, **floors}


def run_case(config: Config, devices: int, steps: int) -> tuple[float, float]:
    """The share of padding, and its floor."""
    rng = np.random.default_rng(0)
    prompts = np.clip(rng.lognormal(math.log(120), 0.5, PROBLEMS), 20, config.data.max_prompt_tokens).astype(int)
    spec = spec_of(config, devices, int(prompts.max()))
    real = slots = fewest = 0
    for step in range(1, steps + 1):
        groups = [draw_group(config, rng, n) for n in rng.choice(prompts, config.rollout.prompts_per_step)]
        batches, _ = make_batches(groups, step, config, spec)
        real += sum(int(batch.micro.real.sum()) for batch in batches)
        slots += sum(computed_tokens(batch) for batch in batches)
        fewest += fewest_slots(groups, batches, spec)
        if slots >= SLOTS:
            break
    return 1 - real / slots, 1 - real / fewest


def spec_of(config: Config, devices: int, longest_prompt: int) -> PackingSpec:
    """The shapes follow from the mesh and the settings, whatever the model. Replayed routes would only take memory."""
    sizes = dataclasses.asdict(config.mesh) | {"replica": 1, "data": 1}
    sizes["data"] = devices // math.prod(sizes.values())
    layout = Layout(AbstractMesh(tuple(sizes[axis] for axis in AXES), AXES), platform="gpu")
    model = Transformer(read_architecture({"model_type": "qwen3"}), layout, Lora(0, 1.0), "full")
    return dataclasses.replace(packing_spec(config, model, longest_prompt), replay=None)


def draw_group(config: Config, rng: np.random.Generator, prompt_length: int) -> Group:
    """Lengths are log-normal about a quarter of the budget, and 6% reach it. Half the variance is the problem's."""
    samples, budget = config.rollout.samples_per_prompt, limits(config, prompt_length).budget
    lengths = np.ceil(budget / 4 * np.exp(0.9 * (rng.normal() + rng.normal(size=samples)) / math.sqrt(2)))
    correct = rng.random(samples) < rng.random()
    while config.algorithm.dynamic_sampling and len(set(correct)) == 1:
        correct = rng.random(samples) < rng.random()
    prompt = rng.integers(1000, size=prompt_length, dtype=np.int32)
    attempts = (
        Attempt(trajectory_of(config, rng, prompt, min(int(length), budget)), "", Score(float(right), bool(right), {}))
        for length, right in zip(lengths, correct, strict=True)
    )
    return Group(0, Problem(0, prompt, "", {}), tuple(attempts))


def trajectory_of(config: Config, rng: np.random.Generator, prompt: np.ndarray, length: int) -> Trajectory:
    """One sequence, or Delethink's chunks, each of the later ones after a carry of its own."""
    room, chunks, made = limits(config, len(prompt)).sequence, config.delethink, list[Sequence]()
    while length:
        carry = rng.integers(1000, size=(chunks.keep_head + chunks.keep_tail) * bool(made), dtype=np.int32)
        size = min(length, room - len(prompt) - len(carry))
        tokens, logprobs, mask = (np.broadcast_to(x, size) for x in (np.int32(1), np.float32(0), True))
        made.append(Sequence(np.concatenate([prompt, carry]), tokens, logprobs, mask, tokens, "stop"))
        length -= size
    return Trajectory(tuple(made))


def fewest_slots(groups: Many[Group], batches: Many[Batch], spec: PackingSpec) -> int:
    """A sequence lies in one row. This is Martello and Toth's bound L2."""
    row, tokens = spec.row_length, sum(int(batch.micro.real.sum()) for batch in batches)
    sizes = np.array(
        [
            len(sequence.response) + (0 if spec.share_prompts and not chunk else len(sequence.prompt) - 1)
            for group in groups
            if not spec.skip_zero_advantage or len({score.reward for score in group.scores}) > 1
            for attempt in group.attempts
            for chunk, sequence in enumerate(attempt.trajectory.sequences)
        ]
    )
    # Of the sequences of at least `least` tokens, one that leaves less room than that has its row to itself.
    bounds = (np.where(sizes > row - least, row, sizes)[sizes >= least].sum() for least in range(0, row // 2 + 1, 16))
    return max(tokens, *bounds)


if __name__ == "__main__":
    print(json.dumps(measure(smoke=False), indent=2))

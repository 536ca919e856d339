"""The TPU compiler's peak memory per chip for the train step of the full-size presets. Needs no TPU.

JAX_PLATFORMS=cpu python benchmarks/studies/tpu_memory.py [--models FOLDER] [CASE ...]
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import jax
from huggingface_hub import hf_hub_download

from jaxrl.config import Config
from jaxrl.flags import load_config
from jaxrl.learner.state import describe_state
from jaxrl.models.checkpoints.files import read_json
from jaxrl.models.families import read_architecture
from jaxrl.models.transformer import Transformer
from jaxrl.planning import shapes, tracing
from jaxrl.planning.estimate import room_for_sampler
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.telemetry.chips import CHIPS

GIB = 2**30


class Case(NamedTuple):
    preset: str
    topology: str
    flags: tuple[str, ...] = ()
    maxtext_gib: float | None = None  # MaxText 0.2.7's pre-training step, as recorded with JAX 0.12.1's compiler


LONG = ("--config.mesh.context=4", "--config.rollout.max_new_tokens=31744")
CASES = {
    "8b": Case("qwen3-8b", "v6e:4x4", maxtext_gib=12.21),
    "30b": Case("qwen3-30b-a3b", "v5p:2x4x4", maxtext_gib=24.47),
    "30b-32k": Case("qwen3-30b-a3b", "v5p:2x4x4", LONG),
}


def build(case: Case, models: Path | None, flags: list[str]) -> tuple[Config, Transformer]:
    config = load_config(f"dapo:{case.preset}", [*case.flags, *flags])
    file = models / case.preset / "config.json" if models else Path(hf_hub_download(config.model.path, "config.json"))
    return config, shapes.build_model(config, read_architecture(read_json(file)), tracing.tpu_devices(case.topology))


def weights_gib(model: Transformer, config: Config) -> float:
    described = describe_state(model, config).params.values()
    return sum(4 * math.prod(like.sharding.shard_shape(like.shape)) for like in described) / GIB


def measure_sampler(case: Case, config: Config, model: Transformer) -> None:
    longest = shapes.sampling_limits(config, model.arch, config.data.max_prompt_tokens).sequence
    capacity = CHIPS[case.topology.partition(":")[0]].memory_gib * GIB
    spec = sampler_spec(config, model, longest, (0,), room_for_sampler(config, model, capacity))
    decode = Devices(model, spec).trace_decode(spec.slots).lower().compile()
    peak = decode.memory_analysis().peak_memory_in_bytes / GIB + 3 * weights_gib(model, config)
    print(f"  decoding in {spec.slots} slots: peak {peak:.2f} GiB, with the trainer's weights and Adam", flush=True)


def measure(case: Case, config: Config, model: Transformer, dump: Path | None) -> float:
    """Prints the case's figures. Returns its activations: the peak less weights, Adam's state and gradients."""
    spec = shapes.packing_spec(config, model, config.data.max_prompt_tokens)
    compiled = tracing.trace_train_step(model, config, spec).lower().compile()
    if dump:
        dump.write_text(compiled.as_text())

    weights = weights_gib(model, config)
    peak, gather = compiled.memory_analysis().peak_memory_in_bytes / GIB, tracing.largest_gather(compiled.as_text())
    versus = f", {peak / case.maxtext_gib:.2f}x MaxText's {case.maxtext_gib}" if case.maxtext_gib else ""
    print(f"{case.preset} on {case.topology}, rows of {spec.row_length}")
    print(f"  peak {peak:.2f} GiB{versus}; weights and Adam {3 * weights:.2f}; activations {peak - 4 * weights:.2f}")

    stack = max(math.prod(w.shape) for n, w in model.weights.items() if n.startswith("layers."))
    layer, logits = stack // model.arch.layers, spec.row_length // model.layout.context * model.arch.vocab
    print(f"  largest all-gather {gather}: {math.prod(gather) / layer:.2f}x one layer's largest weight", flush=True)
    if math.prod(gather) >= min(4 * layer, logits):
        raise SystemExit("That gather is as large as several layers' weights, or as the logits.")
    return peak - 4 * weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--models", type=Path, help="holds PRESET/config.json; default: fetch them from the hub")
    parser.add_argument("--sampler", action="store_true", help="compile the sampler instead of the train step")
    parser.add_argument("--dump", type=Path, help="write the last compiled program here")
    arguments, flags = parser.parse_known_args()
    print(f"JAX {jax.__version__}")
    rest = {}
    for name in arguments.cases or CASES:
        config, model = build(CASES[name], arguments.models, flags)
        if arguments.sampler:
            print(name)
            measure_sampler(CASES[name], config, model)
        else:
            rest[name] = measure(CASES[name], config, model, arguments.dump)
    if {"30b", "30b-32k"} <= set(rest):
        print(f"Activations, 32k with context 4 over 8k: {rest['30b-32k'] / rest['30b']:.2f}x")


if __name__ == "__main__":
    main()

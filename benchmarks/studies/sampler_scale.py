"""Compiles a preset's sampler for many simulated devices, and reads its memory and collectives from the programs.

    python benchmarks/studies/sampler_scale.py dapo:qwen3-8b --devices 16 256 [--config.KEY=VALUE ...]

The sizes are those that the sampler takes on a TPU with 4 GiB of cache, and the batch grows with the devices, so that
each has a full set of slots. The programs are compiled for CPU devices, which partitions them in the same way, but
with the plain kernels and a float32 cache. Only the model's config.json is read.
"""

import argparse
import dataclasses
import json
import math
import re
import sys

import jax

from jaxrl.config import Config
from jaxrl.flags import load_config
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import shapes
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.telemetry.chips import GIB, MIB

COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


def collectives(program: str) -> list[tuple[str, tuple[int, ...], int]]:
    """The kind, shape and bytes of each array that a collective leaves on one device."""
    found = set()
    for results, kind in COLLECTIVE.findall(program):
        for bits, dims in ARRAY.findall(results):
            shape = tuple(int(size) for size in dims.split(",") if size)
            found.add((kind, shape, math.prod(shape) * int(bits or 8) // 8))
    return sorted(found)


def measure(config: Config, devices: int, layers: int | None) -> dict[str, object]:
    arch = architecture_of(config.model.path)
    arch = dataclasses.replace(arch, layer_specs=arch.layer_specs[:layers])
    model = shapes.build_model(config, arch, jax.devices()[:devices])
    longest = shapes.sampling_limits(config, arch, config.data.max_prompt_tokens).sequence
    spec = sampler_spec(config, model.on(dataclasses.replace(model.layout, platform="tpu")), longest, (0,))
    sampler = Devices(model, spec)
    programs = {}
    traced = {
        "copy": sampler.trace_copy(),
        "prefill": sampler.trace_prefill(),
        "decode": sampler.trace_decode(spec.slots),
    }
    for name, program in traced.items():
        compiled = program.lower().compile()
        memory = compiled.memory_analysis()
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        programs[name] = {
            "bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs,
            "collectives": collectives(compiled.as_text()),
        }
    mesh = {axis: size for axis, size in sampler.model.layout.mesh.shape.items() if size > 1}
    return {"devices": devices, "mesh": mesh, "slots": spec.slots, "pages": spec.pages, "programs": programs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--devices", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--layers", type=int, help="compile only this many, which is quicker")
    parser.add_argument("--json", action="store_true")
    overrides = [word for word in sys.argv[1:] if word.startswith("--config.")]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(options.devices))
    for devices in options.devices:
        sizes = ["--config.rollout.cache_gib=4", f"--config.rollout.prompts_per_step={32 * devices}"]
        config = load_config(options.recipe, [*sizes, *overrides])
        result = measure(config, devices, options.layers)
        print(json.dumps(result) if options.json else _as_text(result), flush=True)


def _as_text(result: dict) -> str:
    lines = [f"{result['devices']} devices: mesh {result['mesh']}, {result['slots']} slots, {result['pages']} pages"]
    for name, program in result["programs"].items():
        lines.append(f"  {name}: {program['bytes'] / GIB:.3f} GiB on each device")
        lines += [f"    {kind} {shape}: {size / MIB:.2f} MiB" for kind, shape, size in program["collectives"]]
    return "\n".join(lines)


if __name__ == "__main__":
    main()

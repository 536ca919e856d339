"""The TPU compiler's memory per chip for DeepSeek-V4-Flash's train step, at its length and at twice it. Needs no TPU.

JAX_PLATFORMS=cpu python benchmarks/studies/deepseek_memory.py [--config.model.path=FOLDER] [--config.KEY=VALUE ...]
"""

import argparse
import math
import time

import jax

from jaxrl.config import Config
from jaxrl.flags import load_config
from jaxrl.learner.state import describe_frozen, describe_state
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import shapes, tracing
from jaxrl.planning.compiler import compiled_bytes
from jaxrl.planning.hardware import Hardware
from jaxrl.telemetry.chips import GIB

MOST_GROWTH = 2.3


def measure(config: Config, hardware: Hardware, whole: bool) -> tuple[float, float]:
    """The peak, and the activations: the peak less the weights and their summed gradients."""
    arch, prompt, started = architecture_of(config.model.path), config.data.max_prompt_tokens, time.monotonic()
    model = shapes.build_model(config, arch, tracing.tpu_devices(f"{hardware.chip}:{hardware.topology}"))
    weights, frozen = (
        sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in described.values())
        for described in (describe_state(model, config).params, describe_frozen(model, config))
    )
    peak = compiled_bytes(config, arch, hardware, prompt, "actor_update", whole=whole)
    activations = peak - 2 * weights - frozen
    spec = shapes.packing_spec(config, model, prompt)
    print(f"Responses of {config.rollout.max_new_tokens} in rows of {spec.row_length}, {dict(model.layout.mesh.shape)}")
    sizes = {"peak": peak, "limit": hardware.limit, "weights": weights, "activations": activations}
    figures = "; ".join(f"{name} {size / GIB:.2f}" for name, size in sizes.items())
    print(f"  GiB: {figures}. Compiled in {time.monotonic() - started:.0f} s", flush=True)
    return peak, activations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", type=Hardware.named, default="v5p-256")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 2], help="multiples of the preset's length")
    parser.add_argument("--whole", action="store_true", help="finish each compile; it stops once memory is assigned")
    arguments, flags = parser.parse_known_args()
    print(f"JAX {jax.__version__}, {arguments.hardware.name}")
    peaks, activations = {}, {}
    for times in arguments.lengths:
        config = load_config("dapo:deepseek-v4-flash", flags)
        config.rollout.max_new_tokens *= times
        config.memory.tokens_per_device *= times
        peaks[times], activations[times] = measure(config, arguments.hardware, arguments.whole)
    growth = {times: activations[2 * times] / activations[times] for times in peaks if 2 * times in peaks}
    for times, ratio in growth.items():
        print(f"Activations at {2 * times}x the length, over those at {times}x: {ratio:.2f}")
    if peaks.get(1, 0) > arguments.hardware.limit or max(growth.values(), default=0) > MOST_GROWTH:
        raise SystemExit(f"The preset must fit, and doubling its length may cost at most {MOST_GROWTH}x.")


if __name__ == "__main__":
    main()

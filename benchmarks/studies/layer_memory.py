"""How near the estimate of the train step's scratch is to the CPU compiler's, for each kind of layer.

JAX_PLATFORMS=cpu python benchmarks/studies/layer_memory.py [--as-on-cpu] [CASE ...]

The estimate's multiples come from the TPU compiler, for plain attention. So `plain` shows what is due to the CPU, and
the other cases should be about as far off as it is. The step is in float32, and is compiled with XLA's scheduler that
saves memory, as an accelerator's does. --as-on-cpu compares a plan for `cpu` with the CPU's own scheduler.
"""

import argparse
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.stages import Lowered

from jaxrl.flags import load_config
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes, tracing
from jaxrl.planning.footprint import Footprint
from jaxrl.telemetry.chips import MIB

TOKENS = 4096
SIZES = {
    "vocab_size": 2048,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": TOKENS,
}
_WINDOWS = {"head_dim": 128, "sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 4}
MODELS = {
    "plain": {"model_type": "qwen3", "head_dim": 128},
    "windows": {"model_type": "gemma3_text", **_WINDOWS, "layer_types": ["sliding_attention"] * 8},
    "shared-keys": {
        "model_type": "gemma4_text",
        "vocab_size_per_layer_input": 2048,
        "num_kv_shared_layers": 4,
        "global_head_dim": 256,
        **_WINDOWS,
    },
    "delta-rule": {
        "model_type": "qwen3_5_text",
        "head_dim": 128,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "layer_types": ["linear_attention"] * 8,
    },
    "hybrid": {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "latent": {
        "model_type": "deepseek_v3",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 384,
        "kv_lora_rank": 128,
        "first_k_dense_replace": 8,  # A CPU runs every expert on every token, so experts would hide the rest.
    },
}
CASES = [f"{model}:{remat}" for model in MODELS for remat in ("full", "none")]


def lower(case: str, as_on_cpu: bool) -> tuple[float, Lowered]:
    """The estimate of a case's scratch, and its train step."""
    name, remat = case.split(":")
    settings = [f"memory.remat={remat}", f"memory.tokens_per_device={TOKENS}", "rollout.max_new_tokens=3072"]
    config = load_config("dapo", [f"--config.{setting}" for setting in settings])
    model = shapes.build_model(config, read_architecture(SIZES | MODELS[name]), jax.devices()[:1])
    layout = model.layout if as_on_cpu else dataclasses.replace(model.layout, platform="gpu")
    estimated = Footprint(model, layout).update_scratch(config, TOKENS, fused_head=True, exact_kls=0)
    step = tracing.trace_train_step(model, config, shapes.packing_spec(config, model, 1024))
    return sum(estimated.values()), step.lower()


def compiled_scratch(step: Lowered, as_on_cpu: bool) -> int:
    options: dict[str, str | bool | int] = {"xla_backend_optimization_level": 0}  # quicker, with the same buffers
    if not as_on_cpu:
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"  # An accelerator keeps barriers while it schedules.
    memory = step.compile(options).memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"default: {' '.join(CASES)}")
    parser.add_argument("--as-on-cpu", action="store_true")
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as threads:
        started = {}
        for case in options.cases:
            estimated, step = lower(case, options.as_on_cpu)
            started[case] = estimated, threads.submit(compiled_scratch, step, options.as_on_cpu)
        for case, (estimated, compiling) in started.items():
            true = compiling.result()
            print(f"{case}: {estimated / MIB:.0f} MiB against {true / MIB:.0f} MiB, {estimated / true - 1:+.1%}")


if __name__ == "__main__":
    main()

"""The TPU compiler's peak on each chip for a preset's train step, against MaxText's pre-training step. Needs no TPU.

Both have float32 weights and Adam, bfloat16 compute, full rematerialisation, one row of 8,192 tokens on each chip, one
micro-batch, and by default the same JAX.
"""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from benchmarks.harness import Bench, Result
from benchmarks.table import Line

TARGET = 0.9
RECORDED = "recorded, JAX 0.12.1"


class Case(NamedTuple):
    hardware: str
    model: dict[str, Any]  # the shapes in its config.json
    maxtext_gib: float  # version 0.2.7's
    maxtext_flags: tuple[str, ...] = ()


_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
_DENSE = {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
_MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 768}
_ROUTER = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
CASES = {
    "qwen3-8b": Case("v6e-16", _QWEN3 | _DENSE | {"num_key_value_heads": 8}, 12.21),
    "qwen3-30b-a3b": Case(
        "v5p-64", _QWEN3 | _MOE | _ROUTER | {"num_key_value_heads": 4}, 24.47, ("ici_expert_parallelism=4",)
    ),
}
_SMALL = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SMALL_MAXTEXT = ("base_emb_dim=256", "base_mlp_dim=256", "base_num_decoder_layers=2", "vocab_size=1024")


def row(bench: Bench) -> Iterator[Line]:
    cases = CASES
    if bench.smoke:
        dense, flags = CASES["qwen3-8b"], (*_SMALL_MAXTEXT, "override_model_config=true", "max_target_length=512")
        cases = {"qwen3-8b": dense._replace(model=dense.model | _SMALL, maxtext_flags=flags)}
    for name, case in cases.items():
        arguments = {"preset": name, "hardware": case.hardware, "shapes": case.model, "whole": bench.options.whole}
        ours = bench.call(
            f"jaxrl: {name}", __name__, arguments | {"flags": bench.options.overrides}, environment="jaxrl-tpu"
        )
        theirs = {"chip_gib": case.maxtext_gib, "compiler": RECORDED}
        if bench.options.maxtext and bench.peers:
            flags = (f"model_name={name}", f"compile_topology={case.hardware}", *case.maxtext_flags)
            module = "benchmarks.peers.maxtext_memory"
            theirs = bench.call(f"maxtext: {name}", module, {"flags": flags}, environment="maxtext")
        share, stopped = ours["chip_gib"] / theirs["chip_gib"], "" if bench.options.whole else ", buffers as placed"
        yield Line(
            f"TPU peak for each chip, {name} on {case.hardware}",
            f"{ours['chip_gib']:.2f} GiB ({ours['compiler']}{stopped})",
            f"MaxText: {theirs['chip_gib']:.2f} GiB ({theirs['compiler']})",
            f"{share:.3f}x",
            f"at most {TARGET}x MaxText",
            share <= TARGET,
        )


def measure(preset: str, hardware: str, shapes: dict[str, Any], whole: bool, flags: list[str]) -> Result:
    from jaxrl.flags import load_config
    from jaxrl.models.families import read_architecture
    from jaxrl.planning.compiler import compiled_bytes
    from jaxrl.planning.hardware import Hardware
    from jaxrl.planning.shapes import build_model, packing_spec
    from jaxrl.planning.tracing import tpu_devices

    config, arch, chips = load_config(f"dapo:{preset}", flags), read_architecture(shapes), Hardware.named(hardware)
    # One response for each chip in an update, so that it has one micro-batch.
    config.rollout.prompts_per_step, config.rollout.samples_per_prompt = config.algorithm.mini_batches, chips.devices
    model = build_model(config, arch, tpu_devices(f"{chips.chip}:{chips.topology}"))
    spec = packing_spec(config, model, config.data.max_prompt_tokens)
    if (spec.capacity, spec.rows * spec.row_length) != (1, 8192 * chips.devices):
        raise SystemExit(f"Not MaxText's work: {spec.capacity} micro-batches of {spec.rows} x {spec.row_length}.")
    peak = compiled_bytes(config, arch, chips, config.data.max_prompt_tokens, "actor_update", whole=whole)
    return {"chip_gib": peak / 2**30, "compiler": f"JAX {version('jax')}, libtpu {version('libtpu')}"}

"""The real programs, compiled or lowered for TPU with none present. tests/kernels/test_gpu.py lowers them for CUDA."""

import dataclasses
import json
import math

import jax
import pytest

from jaxrl.flags import load_config
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes, tracing
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.samplers.embedded.spec import BURST
from tests import tiny

SIZES = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 8192}
ARCH = read_architecture(tiny.hf_config("qwen3_moe", **SIZES))
ONE_LAYER = dataclasses.replace(ARCH, layer_specs=ARCH.layer_specs[:1])


def configure(**settings):
    settings = {"model.dtype": "bfloat16", "memory.remat": "full", "memory.tokens_per_device": 512} | settings
    return load_config("dapo", [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()])


def compile_for_tpu(config, arch=ARCH, topology="v6e:4x4", slices=1):
    pytest.importorskip("libtpu", reason="needs the tpu extra")
    model = shapes.build_model(config, arch, tracing.tpu_devices(topology, slices))
    return model, tracing.trace_train_step(model, config, shapes.packing_spec(config, model, 100)).lower().compile()


def test_the_step_compiles_for_tpu_with_fused_kernels_and_no_large_gather():
    _, compiled = compile_for_tpu(
        configure(mesh__expert=2, mesh__context=2, mesh__tensor=2, algorithm__routing_replay=True)
    )
    program = compiled.as_text()
    calls = [line for line in program.splitlines() if "tpu_custom_call" in line]
    for kernel in ("splash_mha_fwd", "splash_mha_dkv", "splash_mha_dq", "gmm", "tgmm"):
        assert any(kernel in line for line in calls), kernel
    assert "all-to-all" in program
    # Under a device's stack of one expert matrix, and far under its logits.
    assert 0 < math.prod(tracing.largest_gather(program)) < 6 * 4 * 128 * 256 < 512 * 4096


def test_host_memory_lowers_the_peak_on_two_tpu_slices():
    arch = read_architecture(
        tiny.hf_config("qwen3", **SIZES | {"intermediate_size": 512, "num_hidden_layers": 96, "vocab_size": 512})
    )

    def on_device(**settings):
        model, compiled = compile_for_tpu(configure(**settings), arch, "v6e:2x2", slices=2)
        assert [{device.slice_index for device in part.flat} for part in model.layout.mesh.devices] == [{0}, {1}]
        memory = compiled.memory_analysis()  # its peak counts host memory too
        return memory.peak_memory_in_bytes - memory.host_argument_size_in_bytes - memory.host_temp_size_in_bytes

    plain = on_device()
    optimizer = on_device(memory__offload_optimizer=True) / plain
    adapters = on_device(model__lora_rank=8, memory__offload_frozen=True, memory__remat="offload") / plain
    print({"optimizer on the host": optimizer, "LoRA, its base and the layers' inputs on the host": adapters})
    assert optimizer < 0.75 and adapters < 0.35


def test_the_sampler_compiles_for_tpu():
    pytest.importorskip("libtpu", reason="needs the tpu extra")
    config = configure(mesh__expert=2, algorithm__routing_replay=True, model__lora_rank=8, memory__offload_frozen=True)
    model = shapes.build_model(config, ONE_LAYER, tracing.tpu_devices("v6e:2x2"))
    devices = Devices(model, sampler_spec(config, model, 116, (0,)))
    prefill, decode = (traced.lower().compile() for traced in (devices.trace_prefill(), devices.trace_decode(8)))
    assert "ragged_paged_attention" in prefill.as_text() and "gmm" in decode.as_text()
    cache, burst = decode.out_info
    assert burst.routes.shape == (32, BURST, 1, 2)
    assert decode.memory_analysis().alias_size_in_bytes >= 2 * cache[0]["keys_and_values"].size // 4, "it is copied"


def test_the_sampler_lowers_with_the_librarys_paged_attention(tpu_v6e):
    config = configure(mesh__expert=2, mesh__tensor=2, algorithm__routing_replay=True, rollout__top_k=20)
    model = shapes.build_model(config, ONE_LAYER)
    model = model.on(dataclasses.replace(model.layout, platform="tpu"))
    for name, traced in Devices(model, sampler_spec(config, model, 32768, (0,))).trace().items():
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
        has_kernel = any("tpu_custom_call" in line and "paged_attention" in line for line in program.splitlines())
        assert has_kernel == (name.startswith("decode") or name == "prefill"), name


@pytest.mark.parametrize("preset", ["qwen3-8b", "qwen3-30b-a3b"])
def test_each_preset_lowers(shared_data, preset):
    config = load_config(f"dapo:{preset}")
    arch = read_architecture(json.loads((shared_data / "models" / preset / "config.json").read_text()))
    model = shapes.build_model(config, arch, jax.devices())
    spec = shapes.packing_spec(config, model, config.data.max_prompt_tokens)
    assert spec.row_length == 8192
    assert tracing.trace_train_step(model, config, spec).lower().as_text()

"""Every family's published weights, against SGLang's own model classes.

`SERVE_FAMILIES=yes` also starts a real server for each family that SGLang can run on a CPU, which takes minutes.
"""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.models.transformer import Rows
from jaxrl.samplers.fleet.install import environment as sglang_environment
from jaxrl.samplers.fleet.install import installed_kind
from jaxrl.samplers.fleet.launch import Launch
from jaxrl.trainer import export_adapter
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang import VERSION_PREFIX
from jaxrl_sglang.store import new_version
from tests import saved_runs, servers, tiny, tiny_families, tiny_runs
from tests.saved_runs import base_model, loaded

pytest.importorskip("torch", reason="transformers makes the models, and needs torch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.sglang,
    pytest.mark.skipif(installed_kind() != "cpu", reason="SGLang is not installed: run `jaxrl install-sglang --cpu`"),
]

_DEEPSEEK = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_intermediate_size": 32}
_KIMI = {
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "rope_scaling": tiny_families.CASES["deepseek_v3"]["rope_scaling"],
    "rope_interleave": True,
    "attention_bias": False,
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "rms_norm_eps": 1e-6,
}
_QWEN3_5 = {"full_attention_interval": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}}
# What SGLang needs of a config: keys that the published ones have, and sizes that it does not pad on a CPU.
CHANGES = {
    "qwen2": {"head_dim": 8},
    "olmo3": {"head_dim": 8, "rope_theta": 500000.0},  # At any other, transformers gives its windows another table.
    "mistral": {"sliding_window": None},  # SGLang has no window for these two
    "phi3": {"sliding_window": None},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "glm4_moe": {"moe_intermediate_size": 32},
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK | _KIMI,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | {"num_key_value_heads": 2},
    "gemma4_moe": {"moe_intermediate_size": 32},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
}
_GEMMA4 = ("gemma4", "gemma4_moe", "gemma4_unified")
# SGLang has no place for Llama's MLP biases and cannot tie Qwen3-MoE's head. It reads Gemma 4 only as multimodal.
_UNSUPPORTED = ("llama_biases", "qwen3_moe_raw_gates", *_GEMMA4)
# The fleet's own tests serve these.
_TESTED_ELSEWHERE = ("qwen3", "qwen3_moe")
# It refuses these with a CPU's attention backend. Their weights load the same under a GPU's.
_NEED_TRITON = ("gpt_oss", *_GEMMA4)

# Each model: its case, whether it is inside a multimodal one, and its ranks.
MODELS = {case: (case, False, 1) for case in tiny_families.CASES if case not in (*_UNSUPPORTED, *_TESTED_ELSEWHERE)}
MODELS |= {f"{case}-multimodal": (case, True, 1) for case in tiny_families.MULTIMODAL}
MODELS |= {f"{case}-2-ranks": (case, False, 2) for case in ("gpt_oss", "qwen3_5_moe")}
# Linear attention has only GPU kernels. SGLang's windows for Ministral are a token too long.
_NOT_SERVED = (*_NEED_TRITON, "qwen3_5", "qwen3_5_moe", "ministral")
SERVED = [name for name, (case, _, _) in MODELS.items() if case not in _NOT_SERVED]
serving = pytest.mark.skipif(os.environ.get("SERVE_FAMILIES") != "yes", reason="SERVE_FAMILIES=yes starts real servers")


def write(folder, name):
    case, multimodal, ranks = MODELS[name]
    with mock.patch.dict(tiny_families.CASES[case], CHANGES.get(case, {})):
        tiny_families.write(folder, case, multimodal=multimodal)
    if case == "gemma4_unified":  # SGLang has no defaults for these.
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"] |= {"model_patch_size": 12, "mm_posemb_size": 16}
        (folder / "config.json").write_text(json.dumps(config))
    arguments = "--attention-backend triton" if case in _NEED_TRITON else ""
    return base_model(folder, folder.with_name("run"), sglang__tensor=ranks, sglang__args=arguments)


def publish(base, store):
    """Returns the path that a server loads the version by."""
    with jax.disable_jit():  # or each weight of each model would compile a program
        manifest = (
            Publisher(base.model, str(store), 1, 10).publish(jax.device_put(loaded(base)), new_version(0)).result()
        )
    return f"{VERSION_PREFIX}{store}/{manifest.version}"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each rank of each model found, from one process in SGLang's environment."""
    folder = tmp_path_factory.mktemp("families")
    jobs = {}
    for name in MODELS:
        base = write(folder / name, name)
        launch = Launch.plan(base.config, beside_trainer=False)
        python, _, _, *arguments = launch.command(str(base.folder_for_servers()), "127.0.0.1", 0, 128)
        environment = launch.environment(0, str(folder / f"{name}.rendezvous"))
        jobs[name] = {
            "arguments": arguments,
            "environment": {key: value for key, value in environment.items() if key not in os.environ},
            "ranks": base.config.sglang.tensor,
            "version": publish(base, folder / f"{name}.store"),
            "folder": str(folder / name),
        }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [python, Path(__file__).with_name("sglang_models.py"), folder / "jobs.json"]
    subprocess.run(command, env=environment | {"PYTHONPATH": tiny_runs.python_path()}, check=True, timeout=900)
    return {
        name: [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in range(job["ranks"])]
        for name, job in jobs.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_synced_model_is_the_one_that_sglang_loads_from_files(reports, name):
    for report in reports[name]:
        assert report.get("differing") == [], report.get("error", report)


@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5_moe"])
def test_a_rank_holds_only_its_share_of_fused_tensors(reports, case):
    (whole,) = reports[case]
    assert all(report["held"] < 0.62 * whole["held"] for report in reports[f"{case}-2-ranks"])


def serve(model, *flags):
    arguments = ["fleet", "--config=dapo", f"--config.model.path={model}", "--config.sglang.restarts=0", *flags]
    return servers.running(model, arguments, "fired up", OMP_NUM_THREADS="1")


def largest_gap(server, model, params, **request):
    """Between a server's log-probabilities and ours, over a response that it samples."""
    prompt = np.random.default_rng(0).integers(2, tiny.VOCAB, 40).tolist()
    request |= {"input_ids": prompt, "sampling_params": {"max_new_tokens": 24, "ignore_eos": True}}
    status, answer = server.post("generate", request | {"return_logprob": True})
    assert status == 200, answer
    theirs, response, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    tokens = np.array([*prompt, *response])
    logits = jax.jit(model.logits)(params, Rows(tokens, np.arange(64), np.full(64, 63)))
    gap = np.abs(np.asarray(jax.nn.log_softmax(logits))[np.arange(39, 63), tokens[40:]] - theirs).max()
    print(f"largest gap {gap:.1e}")
    return gap


@serving
@pytest.mark.parametrize("name", SERVED)
def test_a_server_with_synced_weights_gives_our_log_probabilities(tmp_path, name):
    base = write(tmp_path / "model", name)
    with serve(tmp_path / "model") as server:
        update = {"model_path": publish(base, tmp_path / "store"), "load_format": "auto"}
        status, answer = server.post("update_weights_from_disk", update)
        assert status == 200, answer
        assert largest_gap(server, base.model, loaded(base)) < 1e-3


@serving
def test_a_server_with_exported_adapters_gives_our_log_probabilities(tmp_path):
    tiny_families.write(tmp_path / "model", "qwen3")
    runs = {}
    for name, modules in {"all": "", "some": "q_proj,up_proj"}.items():
        base = base_model(tmp_path / "model", tmp_path / f"{name}.run", model__lora_rank=4, model__lora_modules=modules)
        runs[name] = (base.model, saved_runs.save(base))
        export_adapter.export(base.config.run_dir, str(tmp_path / name))
    paths = " ".join(f"{name}={tmp_path / name}" for name in runs)
    python = tmp_path / "python"
    unpinned = Path(__file__).with_name("unpinned_sglang.py")
    python.write_text(f'#!/bin/sh\nexec "{sglang_environment()}/bin/python" "{unpinned}" "$@"\n')
    python.chmod(0o755)
    flags = ["--config.sglang.dummy_load=false", f"--config.sglang.python={python}"]
    flags.append(f"--config.sglang.args=--lora-backend torch_native --lora-paths {paths}")
    with serve(tmp_path / "model", *flags) as server:
        for name, (model, params) in runs.items():
            assert largest_gap(server, model, params, lora_path=name) < 1e-3
        assert largest_gap(server, *runs["some"]) > 0.01, "without the adapter"

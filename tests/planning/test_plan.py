import json
import math
import pickle
import subprocess
import sys
import threading

import jax
import pytest

from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.state import describe_auxiliary, describe_frozen, describe_state
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import compiler, estimate, shapes
from jaxrl.planning.command import plan
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.sampler_size import sampler_memory, sampler_spec
from jaxrl.planning.search import Search
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.telemetry import gauges
from jaxrl.telemetry.chips import CHIPS
from tests import tiny

GIB = 2**30
EIGHT_B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
}


def write_config(folder, family="qwen3", **sizes):
    (folder / "config.json").write_text(json.dumps(tiny.hf_config(family, **sizes)))
    return f"--config.model.path={folder}"


def flags(settings):
    return [f"--config.{setting}" for setting in settings.split()]


@pytest.fixture
def ask(tmp_path, capsys):
    """Plans Qwen3-8B's preset from a folder with only a config.json."""
    path = write_config(tmp_path, **EIGHT_B)

    def run(hardware, *more, as_json=True, quick=True):
        assert plan(load_config("dapo:qwen3-8b", [path, *more]), hardware, as_json=as_json, quick=quick) == 0
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    return run


def test_the_parts_are_those_of_the_published_model(ask):
    answer = ask("v6e-16")
    assert answer["fits"] and answer["source"] == "estimate" and answer["label"] == "within_margin"
    parts = answer["phases"]["rollout"]
    assert parts["weights"] == pytest.approx(8.19e9 * 4 / 16 / GIB, abs=0.01)
    assert parts["optimizer"] == pytest.approx(8.19e9 * 8 / 16 / GIB, abs=0.01)
    assert parts["kv_cache"] == pytest.approx(answer["cache_tokens"] * 36 * 2 * 8 * 128 * 2 / 16 / GIB, rel=0.01)
    assert 0.7 * 31.25 < parts["total"] < 0.85 * 31.25, "the cache takes the room that is left"
    assert answer["peak_gib"] == max(phase["total"] for phase in answer["phases"].values())
    assert answer["margin_gib"] == pytest.approx(31.25 - answer["peak_gib"], abs=0.011)


def test_the_flags_make_settings_fit_and_need_no_more_change(ask):
    too_large = flags("rollout.cache_gib=18 memory.remat=none")
    answer = ask("v5e-16", *too_large)
    assert answer["fits"] and not answer["as_given"]["fits"]
    again = ask("v5e-16", *too_large, *answer["flags"])
    assert (again["flags"], again["peak_gib"]) == ([], answer["peak_gib"])
    assert " ".join(answer["flags"]) in ask("v5e-16", *too_large, as_json=False)


def test_when_nothing_fits_each_suggestion_does(ask):
    answer = ask("v5e-4")
    assert not answer["fits"] and answer["peak_gib"] > answer["capacity_gib"]
    larger, adapters = answer["would_fit"]
    assert larger["hardware"] == "v5e-8" and "--config.model.lora_rank=32" in adapters["flags"]
    for other in (larger, adapters):
        assert ask(other["hardware"], *other["flags"])["as_given"]["fits"]


def test_a_slice_without_wraparound_gathers_its_weights_at_half_the_speed(ask, tmp_path, monkeypatch):
    def seconds(link_gbps):
        monkeypatch.setitem(CHIPS, "v6e", CHIPS["v6e"]._replace(link_gbps=link_gbps))
        return Search(config, arch, Hardware.named("v6e-16"), 1024).as_given().seconds

    assert "A 4x4 slice has no wraparound links on any axis" in ask("v6e-16", as_json=False)
    config = load_config("dapo:qwen3-8b", [write_config(tmp_path, **EIGHT_B)])
    arch = architecture_of(str(tmp_path))
    capacity = Search(config, arch, Hardware.named("v6e-16"), 1024)._place(config).packing.capacity
    # Three times a micro-batch, a chip gets 15/16 of the layers in bfloat16, over one 90 GB/s link on each of two axes.
    gathering = capacity * 3 * 6.95e9 * 2 * 15 / 16 / (2 * 90e9)
    assert seconds(360) - seconds(1e12) == pytest.approx(gathering, rel=0.01)


def test_a_mesh_that_does_not_suit_is_named_and_replaced(ask):
    answer = ask("h100-24", "--config.mesh.tensor=16")
    assert "does not divide" in answer["as_given"]["error"]
    assert answer["fits"] and math.prod(answer["mesh"].values()) == 24 and answer["mesh"]["replica"] == 3
    with pytest.raises(UserError, match="32768 positions"):
        ask("h100-8", "--config.rollout.max_new_tokens=40000")


def test_a_plan_that_the_compiler_refutes_gives_way_to_a_leaner_one(ask, monkeypatch):
    def larger_than_estimated(config, arch, hardware, prompt, phase):
        return Search(config, arch, hardware, prompt).as_given().estimate.programs[phase] * 1.6

    monkeypatch.setattr(compiler, "why_not_compiled", lambda _: None)
    monkeypatch.setattr(compiler, "compiled_bytes", larger_than_estimated)
    fleet = flags("rollout.engine=sglang memory.remat=none mesh.tensor=2")
    estimated, checked = ask("v6e-16", *fleet), ask("v6e-16", *fleet, quick=False)
    assert estimated["peak_gib"] * 1.6 > estimated["capacity_gib"]
    assert (checked["source"], checked["label"]) == ("compiler", "within_margin")
    assert checked["flags"] != estimated["flags"] and "rollout" not in checked["phases"]


def test_a_gpu_plan_says_that_it_is_an_estimate_and_loads_no_libtpu(tmp_path):
    code = "import sys, jaxrl.cli; jaxrl.cli.main(); print([name for name in sys.modules if 'libtpu' in name])"
    code += "; print('libtpu.so' in open('/proc/self/maps').read())"
    arguments = ["plan", "--config=dapo:qwen3-8b", write_config(tmp_path, **EIGHT_B), "--hardware=h100-8"]
    out = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    assert out.startswith("Fits on h100-8") and "only an estimate" in out and out.endswith("[]\nFalse\n")


@pytest.mark.slow
def test_the_estimate_and_the_early_figure_agree_with_the_tpu_compiler(tmp_path):
    pytest.importorskip("libtpu", reason="needs the tpu extra")
    path = write_config(tmp_path, **EIGHT_B)
    config, hardware = load_config("dapo:qwen3-8b", [path]), Hardware.named("v6e-16")
    arch = architecture_of(str(tmp_path))
    compiled = compiler.compiled_bytes(config, arch, hardware, 1024, "actor_update")
    # As recorded in docs/performance.md. A bfloat16 copy of all the layers would add 0.81 GiB.
    assert compiled / GIB == pytest.approx(12.87, rel=0.05)
    estimated = Search(config, arch, hardware, 1024).as_given().estimate.programs["actor_update"]
    assert estimated == pytest.approx(compiled, rel=0.15)


@pytest.mark.slow
def test_a_cpu_plan_measures_the_prompts_and_compiles_the_step(tiny_folder, task, capsys):
    settings = [f"--config.model.path={tiny_folder}", f"--config.data.train={task}/train.jsonl", "--config.data.eval="]
    plan(load_config("dapo", settings), "cpu", as_json=True, quick=False)
    answer = json.loads(capsys.readouterr().out)
    # The longest question is "18+18" and 18 spaces, between "<s>" and "=".
    assert (answer["longest_prompt"], answer["source"], answer["flags"]) == (25, "compiler", [])


def python_config(model_folder):
    """A config that cannot be pickled."""
    config = load_config("dapo", [f"--config.model.path={model_folder}", "--config.data.max_prompt_tokens=32"])
    lock = threading.Lock()
    rows = [{"question": "a private question", "answer": 1}]
    config.data.train = rows
    config.eval.sets = {"more": {"source": rows, "max_problems": 1}}
    config.reward.name = lambda response, lock: 0.0
    config.reward.args = {"lock": lock}
    config.rollout.episode = lambda sampler, problem: None
    config.rollout.max_sequences = 2
    config.algorithm.objective = lambda tokens: -tokens.logprobs
    return config


def test_the_compiler_gets_the_shapes_of_a_config_but_not_its_functions_or_rows(tiny_folder):
    config = python_config(tiny_folder)
    message = pickle.dumps(compiler.portable_config(config))
    assert b"a private question" not in message
    assert callable(config.algorithm.objective) and config.eval.sets["more"]["source"] is config.data.train
    model = tiny.model()
    ours, theirs = (shapes.packing_spec(each, model, 10) for each in (config, pickle.loads(message)))
    assert (theirs.row_length, theirs.capacity, theirs.sequences) == (ours.row_length, ours.capacity, 2)
    plain = load_config("dapo:qwen3-8b")
    assert compiler.portable_config(plain) == plain


@pytest.mark.slow
def test_a_config_with_lambdas_compiles(tiny_folder):
    arch = architecture_of(str(tiny_folder))
    assert compiler.compiled_bytes(python_config(tiny_folder), arch, Hardware.named("cpu"), 10, "actor_update") > 0


@pytest.mark.parametrize(
    "settings",
    [
        "mesh.expert=2 mesh.tensor=2 kl.coef=0.1 critic.enabled=true algorithm.advantage=gae",
        "mesh.context=2 model.lora_rank=4 kl.coef=0.1 distill.teacher=FOLDER rollout.shard_weights=true",
    ],
)
def test_what_stays_on_the_devices_is_what_the_trainer_allocates(tmp_path, settings):
    def size(tree):
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    path = write_config(tmp_path, "qwen3_moe")
    config = load_config("dapo", [path, *flags(settings.replace("FOLDER", str(tmp_path)))])
    model = shapes.build_model(config, architecture_of(str(tmp_path)), jax.devices()[:8])
    spec = sampler_spec(config, model, 46, ())
    found = estimate.estimate(
        config, model, AuxiliaryModels.of(model, config), shapes.packing_spec(config, model, 30), spec
    )
    parts = {name: total / 8 for name, total in found.phases["rollout"].items()}

    state, frozen = describe_state(model, config), describe_frozen(model, config)
    resident = parts["weights"] + parts["optimizer"] + parts["frozen_weights"]
    assert resident == pytest.approx(size((state, frozen, describe_auxiliary(model, config))), abs=8)
    devices = Devices(model, spec)
    devices.load(lambda: weights.zeros(state.params | frozen))
    assert (parts["sampler_weights"], parts["kv_cache"]) == (size(devices.weights), size(devices.cache))


def test_the_cache_takes_its_budget_or_what_a_step_can_use_or_what_fits(tmp_path):
    def cache_gib(*settings, room=math.inf):
        config = load_config("dapo", [write_config(tmp_path, **EIGHT_B), *flags(" ".join(settings))])
        model = shapes.build_model(config, architecture_of(str(tmp_path)), jax.devices()[:1])
        parts, _ = sampler_memory(model, sampler_spec(config, model, 1024, (), room * GIB))
        assert sum(parts.values()) <= room * GIB
        return parts["kv_cache"] / GIB

    page = 16 * 2 * 36 * 8 * 128 * 4 / GIB
    assert cache_gib() == 32 * 65 * page
    assert 2 - page < cache_gib("rollout.cache_gib=2") <= 2
    assert 1 < cache_gib(room=36) < 4
    with pytest.raises(UserError, match=r"cannot hold one sequence of 1024 tokens\. Raise it to 0\.2857"):
        cache_gib("rollout.cache_gib=0.1")


def test_training_warns_only_when_memory_is_short(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(estimate.log, "warning", lambda text, *values: warnings.append(text % values))
    config = load_config("dapo", [write_config(tmp_path, **EIGHT_B)])
    model = shapes.build_model(config, architecture_of(str(tmp_path)), jax.devices()[:1])
    for capacity in (512, 64):
        monkeypatch.setattr(gauges, "host_capacity", lambda capacity=capacity: capacity * GIB)
        estimate.warn_if_too_large(config, model, shapes.packing_spec(config, model, 30), None)
    (warning,) = warnings
    assert "will probably run out of memory in actor_update" in warning and "optimizer 61.0" in warning


def test_a_supervised_run_has_no_sampler_and_is_offered_only_flags_that_it_takes(tmp_path, capsys):
    def ask(hardware, *more, as_json=True):
        settings = flags("sft.max_tokens=32768 memory.tokens_per_device=0 data.train=chats.jsonl")
        config = load_config("sft:qwen3-8b", [write_config(tmp_path, **EIGHT_B), *settings, *more])
        plan(config, hardware, as_json=as_json, quick=True)
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    answer = ask("v5e-4")
    assert list(answer["phases"]) == ["actor_update"] and (answer["slots"], answer["longest_prompt"]) == (0, 32768)
    assert not answer["fits"] and answer["would_fit"]
    for other in answer["would_fit"]:
        text = ask(other["hardware"], *other["flags"], as_json=False)
        assert text.startswith("Fits") and "conversations of up to" in text and "sampler" not in text

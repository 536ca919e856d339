"""One published model of each family, at its full size: counted, planned, and lowered for TPU with none present."""

import json
import math

import jax
import jaxtyping
import pytest

from jaxrl.flags import load_config
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import shapes, tracing
from jaxrl.planning.command import plan
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.planning.search import on_abstract_mesh
from jaxrl.samplers.embedded.devices import Devices
from tests import published


@pytest.fixture
def unchecked():
    """Checking annotations slows tracing, and the tiny models' tests check the same ones."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


def count_in_transformers(folder):
    torch = pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


@pytest.mark.parametrize("name", published.MODELS)
def test_it_has_the_published_number_of_parameters(tmp_path, name):
    folder = published.write_config(tmp_path, name)
    model = shapes.build_model(load_config("dapo"), architecture_of(folder), jax.devices()[:1])
    trained = sum(math.prod(weight.shape) for weight in model.weights.values() if weight.trained)
    assert trained / 1e9 == pytest.approx(published.MODELS[name].billions, rel=0.01)
    assert trained == count_in_transformers(folder)


@pytest.mark.parametrize("name", published.MODELS)
def test_it_fits_by_its_plan_and_the_planned_programs_lower_for_tpu(tmp_path, capsys, tpu_v6e, unchecked, name):
    recipe = published.PRESETS.get(name, "dapo:qwen3-8b")
    hardware = Hardware.named(published.MODELS[name].hardware)
    path = f"--config.model.path={published.write_config(tmp_path, name)}"
    plan(load_config(recipe, [path]), hardware.name, as_json=True, quick=True)
    answer = json.loads(capsys.readouterr().out)
    assert answer["label"] == "within_margin"
    in_all = answer["phases"]["actor_update"]["weights"] * 2**30 * hardware.devices
    assert in_all / 4e9 == pytest.approx(published.MODELS[name].billions, rel=0.02)
    if name in published.PRESETS:
        assert load_config(recipe).model.path == name and answer["as_given"]["peak_gib"] < answer["capacity_gib"] - 2

    config = load_config(recipe, [path, *([] if name in published.PRESETS else answer["flags"])])
    arch = architecture_of(config.model.path)
    unplaced = shapes.build_model(load_config(recipe, ["--config.mesh.expert=1"]), arch, jax.devices()[:1])
    unplaced.remat = config.memory.remat
    model = on_abstract_mesh(unplaced, config.mesh, hardware, arch.dimensions().items())
    sampler = Devices(model, sampler_spec(config, model, 8192, (0,), hardware.capacity / 2))
    programs = {
        "splash_mha_fwd": [tracing.trace_train_step(model, config, shapes.packing_spec(config, model, 1024))],
        "tpu_custom_call": [sampler.trace_prefill(), sampler.trace_decode(sampler.spec.slots)],
    }
    for kernel, traces in programs.items():
        for traced in traces:
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert f"mhlo.num_partitions = {hardware.devices} " in text and kernel in text

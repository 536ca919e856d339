"""Real servers for tiny models: SGLang's, started from dummy weights by `jaxrl fleet`, and those of `jaxrl serve`."""

import json

import pytest

from jaxrl.samplers.fleet.install import installed_kind
from jaxrl_sglang import ADMIN_KEY_VARIABLE, START_METHOD_VARIABLE
from tests import servers, tiny


@pytest.fixture(scope="module", params=[pytest.param("sglang", marks=pytest.mark.sglang), "jaxrl"])
def kind(request):
    if request.param == "sglang" and installed_kind() != "cpu":
        pytest.skip("SGLang is not installed: run `jaxrl install-sglang --cpu`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ADMIN_KEY_VARIABLE, servers.KEY)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield request.param


def serve(kind, model, *flags, **variables):
    flags = ["--config=dapo", f"--config.model.path={model}", *flags]
    if kind == "sglang":
        return servers.running(model, ["fleet", *flags], "fired up", **variables)
    return servers.running(model, ["serve", *flags, "--port=0", "--config.rollout.slots=8"], JAX_NUM_CPU_DEVICES="2")


@pytest.fixture(scope="module")
def dense(kind, tmp_path_factory):
    """Its head is tied. SGLang starts its processes as on a GPU, and its /health gives up after a second."""
    changes = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    model = tiny.write_model(tmp_path_factory.mktemp("dense") / "model", "qwen3", **changes)
    with serve(kind, model, SGLANG_HEALTH_CHECK_TIMEOUT="1", **{START_METHOD_VARIABLE: "spawn"}) as served:
        yield served


@pytest.fixture
def dynamic(kind, tmp_path_factory):
    """Its rotary scaling is one that SGLang applies at every length, and transformers only beyond the trained one."""
    changes = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    changes["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0}
    with serve(kind, tiny.write_model(tmp_path_factory.mktemp("dynamic") / "model", "qwen3", **changes)) as served:
        yield served


@pytest.fixture(scope="module")
def moe(kind, tmp_path_factory):
    """Its head is not tied, and it has two ranks. Its YaRN has a factor that SGLang must be given by a flag."""
    model = tiny.write_model(
        tmp_path_factory.mktemp("moe") / "model",
        "qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        moe_intermediate_size=64,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 1024,
            "attention_factor": 1.5,
        },
    )
    override = json.dumps({"rope_scaling": {"attn_factor": 1.5, "mscale": 1, "mscale_all_dim": 1}})
    flags = {
        "sglang": ["--config.sglang.tensor=2", f"--config.sglang.args=--json-model-override-args '{override}'"],
        "jaxrl": ["--config.mesh.expert=2"],
    }
    with serve(kind, model, "--config.algorithm.routing_replay", *flags[kind]) as served:
        yield served

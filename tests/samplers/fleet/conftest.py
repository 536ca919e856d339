"""Real SGLang servers for tiny models, started from dummy weights by `jaxrl fleet`."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from jaxrl.samplers.fleet.install import installed_kind
from jaxrl_sglang import ADMIN_KEY_VARIABLE, START_METHOD_VARIABLE
from tests import tiny, tiny_runs

KEY = "k3y-that-no-log-may-hold"


@dataclass
class Served:
    model: Path
    url: str
    log: Path
    process: psutil.Process

    def get(self, route):
        """Returns the status and the body."""
        try:
            with urllib.request.urlopen(f"{self.url}/{route}", timeout=120) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def post(self, route, body, key=KEY):
        """Returns the status and the answer."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{self.url}/{route}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)


@pytest.fixture(scope="module")
def sglang():
    if installed_kind() != "cpu":
        pytest.skip("SGLang is not installed: run `jaxrl install-sglang --cpu`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ADMIN_KEY_VARIABLE, KEY)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def serve(model, *flags, **variables):
    command = [sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())", "fleet", "--config=dapo"]
    log, listed = model.parent / "fleet.log", model.parent / "servers" / "node.txt"
    command += [f"--config.model.path={model}", "--list", str(listed), *flags]
    with log.open("w") as errors:
        process = subprocess.Popen(
            command, cwd=tiny_runs.ROOT, env=os.environ | variables, stdout=subprocess.PIPE, stderr=errors, text=True
        )
    try:
        url = process.stdout.readline().strip()
        tiny_runs.wait_until(lambda: "fired up" in log.read_text(), process)
        assert listed.read_text() == f"{url}\n"
        yield Served(model, url, log, psutil.Process(process.pid))
    finally:
        process.terminate()
        process.wait(60)
    assert not listed.exists()


@pytest.fixture(scope="module")
def dense(sglang, tmp_path_factory):
    """Its head is tied. It starts its processes as a server on a GPU does, and /health gives up after a second."""
    changes = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    model = tiny.write_model(tmp_path_factory.mktemp("dense") / "model", "qwen3", **changes)
    yield from serve(model, SGLANG_HEALTH_CHECK_TIMEOUT="1", **{START_METHOD_VARIABLE: "spawn"})


@pytest.fixture
def dynamic(sglang, tmp_path_factory):
    """Its rotary scaling is one that SGLang applies at every length, and transformers only beyond the trained one."""
    changes = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    changes["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0}
    yield from serve(tiny.write_model(tmp_path_factory.mktemp("dynamic") / "model", "qwen3", **changes))


@pytest.fixture(scope="module")
def moe(sglang, tmp_path_factory):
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
    arguments = f"--config.sglang.args=--json-model-override-args '{override}'"
    yield from serve(model, "--config.sglang.tensor=2", "--config.algorithm.routing_replay", arguments)

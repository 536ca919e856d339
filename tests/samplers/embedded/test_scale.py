"""The presets' samplers, compiled with one layer for 16 and for 256 simulated devices."""

import itertools
import json
import subprocess
import sys

import pytest

from tests import tiny_runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "shard_weights"), [("qwen3-8b", True), ("qwen3-30b-a3b", False), ("qwen3-30b-a3b", True)]
)
def test_bytes_per_device_do_not_grow_and_only_activations_travel(shared_data, preset, shard_weights):
    folder = shared_data / "models" / preset
    settings = {"model.path": folder, "rollout.shard_weights": shard_weights, "rollout.cache_gib": 0.25}
    command = [sys.executable, "-m", "benchmarks.studies.sampler_scale", f"dapo:{preset}", "--layers=1", "--json"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    done = subprocess.run(command, cwd=tiny_runs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    small, large = map(json.loads, done.stdout.splitlines())
    assert (small["devices"], large["devices"], small["slots"], large["slots"]) == (16, 256, 256, 256)

    model = json.loads((folder / "config.json").read_text())
    for name, program in large["programs"].items():
        assert program["bytes"] <= small["programs"][name]["bytes"]
    for result, name in itertools.product((small, large), large["programs"]):
        tensor = result["mesh"].get("tensor", 1)
        moved = result["programs"][name]["collectives"]
        assert bool(moved) == (name != "copy")
        for kind, shape, size in moved:
            is_number_for_each_token = len(shape) <= 1
            is_hidden_states = shape[1:] == [model["hidden_size"]] and shape[0] <= 1024 and kind != "all-gather"
            is_share_of_logits = kind == "all-to-all" and size == 4 * 256 * model["vocab_size"] // tensor**2
            assert is_number_for_each_token or is_hidden_states or is_share_of_logits, (name, kind, shape)

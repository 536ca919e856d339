"""`jaxrl plan --fleet`, for Qwen3-8B unless a test says otherwise."""

import json

import pytest

from jaxrl import cli
from jaxrl.config.tpu_fleet import TRAINER_FLAGS
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning.fleet import Servers
from tests import published
from tests.planning.test_plan import EIGHT_B, GIB, flags, write_config

CACHE_BYTES_PER_TOKEN = 36 * 2 * 8 * 128 * 2


@pytest.fixture
def servers(tmp_path):
    def servers(fleet, mesh="", settings="", model=None):
        published.write_config(tmp_path, model) if model else write_config(tmp_path, **EIGHT_B)
        config = load_config("dapo:qwen3-8b", [*TRAINER_FLAGS, *flags(settings)])
        return Servers(config, architecture_of(str(tmp_path)), fleet, mesh, 1024)

    return servers


def test_the_pair_is_sized_and_the_slices_that_it_asks_for_keep_up(tmp_path, capsys):
    def ask(fleet, *more):
        command = ["plan", "--config=dapo:qwen3-8b", write_config(tmp_path, **EIGHT_B), "--hardware=v6e-16", "--quick"]
        assert cli.main([*command, f"--fleet={fleet}", *more]) == 0
        return capsys.readouterr().out

    ahead = "--config.rollout.max_staleness=1"
    answer = json.loads(ask("v6e-8", ahead, "--json"))
    fleet = answer["fleet"]
    assert answer["fits"] and set(answer["phases"]) == {"actor_update", "weight_sync"}
    assert fleet["fits"] and fleet["mesh"]["tensor"] == 8 and fleet["slots"] == 256
    sampling, loading = fleet["phases"]["rollout"], fleet["phases"]["weight_sync"]
    assert sampling["sampler_weights"] == loading["new_weights"] == pytest.approx(8.19e9 * 2 / 8 / GIB, abs=0.01)
    assert sampling["kv_cache"] == pytest.approx(fleet["cache_tokens"] * CACHE_BYTES_PER_TOKEN / 8 / GIB, rel=0.01)
    assert "kv_cache" not in loading and 0.75 * 31.25 < fleet["peak_gib"] < 0.85 * 31.25
    assert fleet["flags"] == ["--fleet=v6e-8", "--config.sglang.concurrency=384"]

    needed = fleet["slices_to_keep_up"]
    assert not fleet["keeps_up"] and needed - 1 < fleet["sample_seconds"] / fleet["train_seconds"] <= needed
    text = ask(f"{needed}xv6e-8")
    assert "Sampling keeps up. This is a rough estimate" in text and f"--fleet-slices={needed} " in text
    assert "the two take turns" in text


def test_sampling_takes_little_longer_than_reading_the_cache_and_the_weights(servers):
    found = servers("v6e-8")
    responses, passes = 512 * 16, 7168
    each_pass = 256 * (1024 + 8192) / 2 * CACHE_BYTES_PER_TOKEN + (8.19e9 - 151936 * 4096) * 2
    reading = responses / 256 * passes * each_pass / (8 * 1640e9 * 0.7)
    assert reading < found.step_seconds(1) < 1.25 * reading
    # A step's responses fill 32 slices. Beyond that, only sampling further ahead keeps them full.
    assert found.step_seconds(32) == pytest.approx(found.step_seconds(1) / 32)
    assert found.step_seconds(128) > 1.3 * found.step_seconds(32) / 4 and found.slices_for(1) is None
    ahead = servers("v6e-8", settings="rollout.max_staleness=4")
    assert ahead.step_seconds(128) == pytest.approx(found.step_seconds(32) / 4)


def test_adapters_and_the_trainers_mesh_leave_a_server_as_it_is(servers):
    other = servers("v6e-8", settings="model.lora_rank=64 mesh.context=4 rollout.shard_weights=false")
    assert other.server.phases == servers("v6e-8").server.phases
    assert servers("v6e-8", "tensor=2").server.shards == 4


def test_a_server_that_does_not_fit_is_given_a_slice_on_which_it_does(servers):
    small = servers("v5e-4", model="zai-org/GLM-4.5-Air")
    larger = small.least_that_fits()
    # Its 199 GiB of weights are held twice while a version loads.
    assert small.server.peak > small.hardware.capacity and larger.name in ("v5e-32", "v5e-64")
    assert servers(larger.name, model="zai-org/GLM-4.5-Air").server.peak < larger.limit


@pytest.mark.parametrize(
    ("fleet", "mesh", "message"),
    [
        ("h100-8", "", "--fleet takes TPU slices"),
        ("v6e-12", "", "--fleet: v6e-12 is not a size of slice"),
        ("v6e-8", "tensor=3", "do not divide a slice's 8"),
        ("v6e-8", "expert=2", "--fleet: The mesh does not divide the model's number of experts"),
        ("v6e-8", "tensor=2,tensor=2", "--fleet-mesh must be like"),
    ],
)
def test_mistakes_are_named(servers, fleet, mesh, message):
    with pytest.raises(UserError, match=message):
        servers(fleet, mesh)

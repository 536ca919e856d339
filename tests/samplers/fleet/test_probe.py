"""The probe's prompts and limits. `test_real_servers.py` runs it against real servers."""

import asyncio
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.config import Config
from jaxrl.learner.packing import pack
from jaxrl.rollout.types import Trajectory
from jaxrl.trainer.fleet_probe import _prompts, _timely_answers, tolerance
from tests import tiny


@pytest.mark.parametrize("longest", [2, 3, 33, 171, 32768])
def test_the_prompts_reach_the_last_position_with_little_decoding(longest):
    problems = [SimpleNamespace(tokens=np.arange(5, 5 + length)) for length in (3, 7)]
    prompts = _prompts(problems, longest)
    assert max(len(prompt) + count for prompt, count in prompts) == longest
    assert all(len(prompt) and 0 < count <= 128 for prompt, count in prompts)


@pytest.mark.parametrize(
    ("dtype", "has_experts", "server", "limit"),
    [
        ("float32", False, {"dtype": "float32", "cache_dtype": "auto"}, 0.01),
        ("float32", False, {"dtype": "float32", "cache_dtype": "bf16"}, 0.1),
        ("float32", False, {"dtype": "float32"}, 0.1),  # an older plugin
        ("float32", False, {"dtype": "bfloat16", "cache_dtype": "auto"}, 0.1),
        ("bfloat16", False, {"dtype": "float32", "cache_dtype": "auto"}, 0.1),
        ("bfloat16", False, {"dtype": "bfloat16", "cache_dtype": "fp8_e4m3"}, 0.25),
        ("float32", True, {"dtype": "float32", "cache_dtype": "auto"}, 0.25),
    ],
)
def test_the_limit_follows_the_coarsest_side(dtype, has_experts, server, limit):
    config = Config()
    config.model.dtype = dtype
    assert tolerance(config, has_experts, server) == limit


def test_gaps_are_capped_means_from_the_program_that_training_uses():
    config = Config()
    config.algorithm.epochs = 2
    model = tiny.model()
    spec = tiny.packing(model)
    learner = tiny.learner(model, config)
    trajectories = [tiny.trajectory([1, 2], [3, 4, 5, 6]), tiny.trajectory([1, 2], [7, 8])]
    learner.stage(pack(trajectories, [1, 1], spec))
    micro = learner._staged[0].micro

    def shifted(number, errors):
        exact = np.asarray(micro.old_logprobs)[np.asarray(micro.loss_mask & (micro.trajectory == number))]
        return Trajectory((dataclasses.replace(trajectories[number].sequences[0], logprobs=exact + errors),))

    gaps = learner.logprob_gaps(pack([shifted(0, [0.1, -0.1, 0, -9]), shifted(1, [0, 0])], [1, 1], spec))
    assert gaps[:3] == pytest.approx([0.3, 0, 0], abs=1e-5)
    assert learner._policy_logprobs._cache_size() == 1


def test_a_server_that_hangs_does_not_hold_up_the_probe(caplog):
    async def ask():
        answers = [(0, []), (0.2, ["slow, but the first"]), (0.21, ["in time"]), (600, ["late"])]
        return await _timely_answers([asyncio.create_task(asyncio.sleep(*each)) for each in answers], seconds=0.1)

    assert asyncio.run(ask()) == [[], ["slow, but the first"], ["in time"]]
    assert "1 server(s) did not answer" in caplog.text

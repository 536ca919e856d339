"""Whole runs of the methods that need more than the train step, on a tiny model."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxrl import cli
from tests import tiny, tiny_runs

pytestmark = pytest.mark.slow

EPISODE = """
async def nudged(sampler, problem, hint):
    if problem.index == 3:
        raise RuntimeError("the tool is down")
    sequence = await sampler.generate(problem.tokens, 4)
    sequence = await sampler.reply(sequence, hint)
    return [sequence, await sampler.extend(await sampler.generate([1, *sequence.response[-3:]], 2), [5, 6])]
"""


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with tiny_runs.on_devices(1):
        yield


@pytest.fixture(scope="module")
def run(tiny_folder, task):
    def train(run_dir, **changes):
        plain = {"algorithm__dynamic_sampling": False, "algorithm__overlong_buffer": 0, "eval__every": 0}
        assert cli.main(["train", *tiny_runs.flags(tiny_folder, task, run_dir, **plain | changes)]) == 0
        return tiny_runs.metrics(run_dir)

    return train


def responses(run_dir):
    return [tiny_runs.lines(file) for file in sorted(run_dir.glob("*/step_*.jsonl"))]


def test_delethink_with_one_chunk_is_exactly_the_plain_run(run, tmp_path):
    plain, chunked, common = tmp_path / "plain", tmp_path / "chunked", {"steps": 2, "algorithm__overlong_buffer": 4}
    lines = run(plain, **common)
    assert run(chunked, rollout__episode="delethink", delethink__chunks=1, **common) == lines
    assert lines[2]["grad_norm"] > 0 and len(responses(plain)) == 4 and responses(chunked) == responses(plain)
    jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(chunked, 2), tiny_runs.arrays(plain, 2))


@pytest.fixture(scope="module")
def ppo(run, task, tmp_path_factory):
    """PPO on Delethink's chunks, with an adaptive KL in the reward and two more evaluation sets."""
    folder = tmp_path_factory.mktemp("ppo")
    (folder / "own.jsonl").write_text('{"question": "1+1", "sum": "5+5", "total": 10}\n')
    sets = {"few": {"source": str(task / "test.csv"), "max_problems": 3, "samples_per_prompt": 2}}
    sets["own"] = {"source": str(folder / "own.jsonl"), "prompt_key": "sum", "answer_key": "total"}
    settings = {
        "steps": 5,
        "checkpoint__every": 3,
        "rollout__episode": "delethink",
        "delethink__chunks": 2,
        "delethink__keep_head": 1,
        "delethink__keep_tail": 3,
        "eval__chunks": 4,
        "eval__sets": json.dumps(sets),
        "algorithm__advantage": "gae",
        "algorithm__whiten": True,
        "critic__enabled": True,
        "critic__warmup_steps": 1,
        "critic__optimizer__learning_rate": 2e-3,
        "kl__coef": 0.01,
        "kl__estimator": "k3",
        "kl__placement": "reward",
        "kl__target": 1e-4,
        "kl__horizon": 32,
    }
    run(folder / "run", **settings)
    return folder / "run", settings


def test_the_critic_learns_first_and_the_kl_coefficient_adapts(ppo):
    lines = tiny_runs.metrics(ppo[0])[1:]
    assert (lines[0]["learning_rate"], lines[0]["critic/value"], lines[0]["kl"]) == (0, 0, None)
    assert lines[-1]["critic/value"] > 0 and lines[-1]["critic/loss"] > 0
    assert lines[1]["kl"] == pytest.approx(0, abs=1e-6) and lines[2]["kl"] > 1.2e-4
    assert [line["kl_coef"] for line in lines] == pytest.approx([0.01, 0.01, 0.008, 0.0096, 0.01152])
    assert (tiny_runs.arrays(ppo[0], 5, "adam")["count"], tiny_runs.arrays(ppo[0], 5, "critic_adam")["count"]) == (4, 5)
    assert all(line["response/sequences"] > 1.5 and line["mismatch/max_logprob_gap"] < 1e-4 for line in lines[1:])


def test_evaluation_has_more_chunks_and_several_sets(ppo):
    trained, evaluated = (
        tiny_runs.lines(ppo[0] / kind / "step_000005.jsonl") for kind in ("trajectories", "evaluations")
    )
    assert [max(record["length"] for record in records) for records in (trained, evaluated)] == [8 + 4, 8 + 3 * 4]
    assert [record.get("set") for record in evaluated] == [None] * 32 + ["few"] * 6 + ["own"] * 4
    assert (evaluated[-1]["prompt"], evaluated[-1]["answer"]) == ("<s>5+5=", "10")
    line = tiny_runs.metrics(ppo[0])[5]
    for prefix, own in (("eval/", evaluated[:32]), ("eval/few/", evaluated[32:38]), ("eval/own/", evaluated[38:])):
        assert line[f"{prefix}reward_mean"] == pytest.approx(np.mean([record["reward"] for record in own]))


def test_a_resumed_ppo_run_ends_as_an_unbroken_one(run, ppo, tmp_path):
    unbroken, settings = ppo
    resumed = shutil.copytree(unbroken, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "5")
    assert run(resumed, **settings) == tiny_runs.metrics(unbroken)
    for item in ("params", "adam", "critic_params", "critic_adam"):
        jax.tree.map(
            np.testing.assert_array_equal, tiny_runs.arrays(resumed, 5, item), tiny_runs.arrays(unbroken, 5, item)
        )


def test_trainer_and_sampler_agree_over_several_turns_with_replayed_routes(run, tiny_moe_folder, tmp_path):
    (tmp_path / "episode.py").write_text(EPISODE)
    teacher = tiny.write_model(tmp_path / "teacher", "llama", num_hidden_layers=1)
    lines = run(
        tmp_path / "run",
        steps=2,
        model__path=tiny_moe_folder,
        data__eval="",
        data__shuffle=False,
        data__max_prompt_tokens=32,
        rollout__episode=f"{tmp_path / 'episode.py'}:nudged",
        rollout__episode_args='{"hint": "go"}',
        rollout__max_sequences=2,
        rollout__max_new_tokens=12,
        rollout__temperature=0.6,
        algorithm__routing_replay=True,
        distill__teacher=teacher,
    )
    for line in lines[1:]:
        assert line["mismatch/max_logprob_gap"] < 1e-4 and line["distill/kl"] > 0 and line["response/sequences"] == 2
    records = tiny_runs.lines(tmp_path / "run/trajectories/step_000001.jsonl")
    trained, dropped = records[:32], records[32:]
    assert all("go=" in record["sequences"][0] for record in trained)
    assert lines[1]["tokens/sampled"] == sum(record["length"] - len("go=") - 2 for record in trained)
    assert [(record["status"], record["row"]) for record in dropped] == [("dropped_episode_error", 3)] * 8
    assert "the tool is down (episode.py, line 4)" in dropped[0]["error"]

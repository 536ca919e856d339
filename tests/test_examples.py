"""The scripts in examples/, on a tiny model."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.rewards.types import Response
from tests import tiny_runs

EXAMPLES = tiny_runs.ROOT / "examples"


def run_example(name, flags):
    with tiny_runs.on_devices(1), mock.patch.object(sys, "argv", [name, *flags]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def short_run(model, run_dir):
    """With more than 8 slots, decoding compiles for several widths."""
    return [
        f"--config.model.path={model}",
        f"--config.run_dir={run_dir}",
        "--config.steps=2",
        "--config.rollout.slots=8",
    ]


def test_a_lambda_rewards_a_list_of_dicts_in_15_lines(tiny_folder, tmp_path, capsys):
    assert len((EXAMPLES / "lambda_reward.py").read_text().splitlines()) <= 15
    lines = run_example("lambda_reward.py", short_run(tiny_folder, tmp_path))["lines"]
    assert lines == tiny_runs.lines(tmp_path / "metrics.jsonl") and lines[-1]["step"] == 2
    records = tiny_runs.lines(tmp_path / "trajectories/step_000001.jsonl")
    assert [record["reward"] for record in records] == [record["answer"] in record["response"] for record in records]
    assert "Accuracy went from" in capsys.readouterr().out


def test_a_plain_function_is_an_episode_with_a_tool(tiny_folder, tmp_path):
    lines = run_example("tool_episode.py", short_run(tiny_folder, tmp_path))["lines"]
    assert [line["response/episode_errors"] for line in lines[1:]] == [0, 0]
    records = tiny_runs.lines(tmp_path / "trajectories/step_000001.jsonl")
    assert all("No such name." in record["response"] or ": room " in record["response"] for record in records)
    assert lines[1]["tokens/sampled"] < sum(record["length"] for record in records)


def test_reasoning_gym_generates_and_scores_a_mixture(tiny_folder, tmp_path):
    gym = pytest.importorskip("reasoning_gym", reason="needs the examples extra")
    short = ["--config.eval.max_problems=2", "--config.rollout.max_new_tokens=4"]
    example = run_example("reasoning_gym_tasks.py", [*short_run(tiny_folder, tmp_path), *short])
    records = tiny_runs.lines(tmp_path / "trajectories/step_000001.jsonl")
    assert {record["task"] for record in records} == {"chain_sum", "leg_counting"}
    for record in records:
        row = gym.create_dataset(record["task"], size=1, seed=record["row"])[0]
        assert record["answer"] == row["answer"] and "error" not in record
    right = Response(f"<answer>{row['answer']}</answer>", [], "stop", "", row, task=record["task"])
    assert example["reward"](right) == {"reward": 1, "correct": True}


def test_a_game_from_textarena_is_played_and_scored_without_labels(tiny_folder, tmp_path):
    pytest.importorskip("textarena")
    sizes = ["data.max_prompt_tokens=640", "rollout.prompts_per_step=1", "rollout.samples_per_prompt=2"]
    sizes += ["eval.max_problems=1", "steps=1"]
    flags = [*short_run(tiny_folder, tmp_path)[:2], *(f"--config.{size}" for size in sizes)]
    lines = run_example("textarena_game.py", flags)["lines"]
    assert lines[0]["eval/episode_errors"] == lines[1]["response/episode_errors"] == 0
    # A random model makes no valid move. The game allows one mistake, and ends at the second.
    for record in tiny_runs.lines(tmp_path / "trajectories/step_000001.jsonl"):
        assert "Guess The Number" in record["prompt"] and record["turn_rewards"] == [0, 0]
        assert [message["role"] for message in record["messages"]] == ["assistant", "user", "assistant"]
        assert "invalid move" in record["messages"][1]["content"]


@pytest.mark.slow
def test_a_killed_loop_of_ones_own_resumes_exactly(tiny_folder, task, tmp_path):
    def flags(run_dir):
        return tiny_runs.flags(tiny_folder, task, run_dir, steps=10, rollout__samples_per_prompt=4)[1:]

    whole, killed = tmp_path / "whole", tmp_path / "killed"
    run_example("own_loop.py", flags(whole))
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": tiny_runs.python_path()}
    command = [sys.executable, EXAMPLES / "own_loop.py", *flags(killed)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            tiny_runs.wait_until((killed / "trajectories/step_000005.jsonl").exists, process)
        finally:
            process.kill()
        assert "Step 1/10" in process.stderr.read()
    assert any((killed / f"checkpoints/{step}").exists() for step in (2, 4, 6, 8))  # A late kill finds 2 deleted.
    assert not (killed / "checkpoints/10").exists()
    run_example("own_loop.py", flags(killed))

    lines = tiny_runs.metrics(whole)
    assert tiny_runs.metrics(killed) == lines
    assert any(line["groups/filtered"] for line in lines[1:]) and any(line["grad_norm"] for line in lines[5:])
    for item in ("params", "adam"):
        jax.tree.map(np.testing.assert_array_equal, *(tiny_runs.arrays(run, 10, item) for run in (killed, whole)))
    for file in (whole / "trajectories").iterdir():
        assert (killed / "trajectories" / file.name).read_bytes() == file.read_bytes()

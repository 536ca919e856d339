"""`jaxrl.train` and `jaxrl.open_run`, on a tiny model."""

import asyncio
import dataclasses
import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import datasets
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import Stopped, UserError
from jaxrl.flags import load_config
from tests import tiny_runs

ROWS = [{"question": f"{i}+{i}", "answer": 2 * i} for i in range(20)]


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with tiny_runs.on_devices(1):
        yield


@pytest.fixture(scope="module")
def configure(tiny_folder, task):
    def configure(run_dir, steps=3):
        config = load_config("grpo", tiny_runs.flags(tiny_folder, task, run_dir, steps=steps)[1:])
        config.data.train = ROWS
        config.data.eval = ROWS[:4]
        config.reward.name = lambda response: sum(map(str.isdigit, response.text)) / 8
        return config

    return configure


@pytest.fixture(scope="module")
def trained(configure, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert jaxrl.train(configure(folder)) == tiny_runs.lines(folder / "metrics.jsonl")
    return folder


def assert_same_run(got, wanted):
    def logs(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.glob("*/step_*")}

    assert tiny_runs.metrics(got) == tiny_runs.metrics(wanted) and logs(got) == logs(wanted)
    jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(got, 3), tiny_runs.arrays(wanted, 3))


def saved(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir() if path.name.isdecimal())


def test_jax_is_not_imported_before_a_run_starts():
    code = "import sys, jaxrl; from jaxrl.flags import load_config; jaxrl.train, load_config('delethink')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'jax' not in sys.modules"], check=True, cwd=tiny_runs.ROOT)


def test_a_loop_of_ones_own_leaves_the_same_folder_even_inside_an_event_loop(configure, trained, tmp_path):
    async def cell():
        with jaxrl.open_run(config) as run:
            lines = []
            while run.step < config.steps:
                lines.append(run.update(run.collect()))
            evaluation = run.evaluate()
            run.save()
        return lines, evaluation

    config = configure(tmp_path)
    lines, evaluation = asyncio.run(cell())
    assert lines == tiny_runs.lines(tmp_path / "metrics.jsonl")[1:]
    assert "eval/accuracy" in evaluation and evaluation.items() <= lines[-1].items()
    assert_same_run(tmp_path, trained)
    assert saved(tmp_path) == saved(trained) == [2, 3]


def test_a_thread_trains_on_a_dataset_with_an_object_as_the_episode(configure, trained, tmp_path):
    class Episode:
        async def __call__(self, sampler, problem):
            tools.add(await asyncio.to_thread(lambda: threading.current_thread().name))
            return await sampler.generate(problem.tokens)

    config, tools = configure(tmp_path), set()
    config.data.train = datasets.Dataset.from_list(ROWS)
    config.data.max_prompt_tokens = 8
    config.rollout.episode = Episode()
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(jaxrl.train, config).result()
    assert lines[1]["reward/mean"] == tiny_runs.metrics(trained)[1]["reward/mean"] and lines[-1]["step"] == 3
    assert tools == {"jaxrl-tool"}


def test_ctrl_c_saves_and_raises_and_the_same_process_resumes(configure, trained, tmp_path):
    config, handler = configure(tmp_path), signal.getsignal(signal.SIGINT)
    with pytest.raises(Stopped, match="Stopped after step 1") as stop, jaxrl.open_run(config) as run:
        groups = run.collect()
        signal.raise_signal(signal.SIGINT)
        run.update(groups)
        try:
            run.collect()
        finally:
            run.save()
    assert stop.value.exit_code == 130 and saved(tmp_path) == [1] and signal.getsignal(signal.SIGINT) == handler

    with pytest.raises(Stopped, match="Stopped after step 2"), jaxrl.open_run(config) as run:
        run.update(run.collect())
        signal.raise_signal(signal.SIGTERM)
    jaxrl.train(config)
    assert_same_run(tmp_path, trained)


def test_a_second_ctrl_c_in_a_notebook_ends_only_the_run(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    before = len(jax.live_arrays())
    with pytest.raises(KeyboardInterrupt), jaxrl.open_run(configure(tmp_path)):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert len(jax.live_arrays()) <= before
    assert "jaxrl-loop" not in [thread.name for thread in threading.enumerate()]


def test_groups_may_be_dropped_reordered_and_rescored(configure, tmp_path):
    config = configure(tmp_path)
    with jaxrl.open_run(config) as run:
        config.rollout.prompts_per_step = 1
        first, _, third, _ = run.collect()
        line = run.update([third.with_rewards(np.arange(8)), first])
        assert (line["groups/kept"], line["groups/filtered"]) == (2, 2)
        assert "eval/accuracy" in run.evaluate() and (tmp_path / "evaluations/step_000001.jsonl").exists()
        assert run.update(group.with_rewards([1] * 8) for group in run.collect())["grad_norm"] == 0
        run.collect()
        assert run.update([])["groups/filtered"] == 4

    records = [record for file in sorted(tmp_path.glob("trajectories/*")) for record in tiny_runs.lines(file)]
    assert [(record["draw"], record["reward"]) for record in records[:8]] == [(2, reward) for reward in range(8)]
    assert [record["response"] for record in records[8:16]] == first.texts
    assert {record["draw"] for record in records if record["status"] == "dropped_filtered"} == {1, 3, 8, 9, 10, 11}
    draws = json.loads((tmp_path / "checkpoints/3/record/metadata").read_text())["progress"]["draws"]
    assert draws == {"cursor": 12, "unused": []}
    assert Counter(record["draw"] for record in records) == dict.fromkeys(range(12), 8)


def test_a_misused_call_says_why_and_changes_nothing(configure, trained, tmp_path):
    def refused(message, call, *arguments):
        with pytest.raises(UserError, match=message):
            call(*arguments)

    with jaxrl.open_run(configure(tmp_path)) as run:
        refused("needs the groups of a new collect", run.update, [])
        old = run.collect()
        run.update(old)
        refused("needs the groups of a new collect", run.update, old)
        groups = run.collect()
        group = groups[0]
        refused("twice in a row", run.collect)
        refused("cannot come between", run.evaluate)
        refused("got 5 groups, but collect.. returned 4", run.update, [*groups, group])
        refused("draw 4 twice", run.update, [group, group])
        refused("from another collect", run.update, old)
        refused("got Group", run.update, group)
        refused("one is a list", run.update, [group.rewards])
        refused("has 3 scored responses", run.update, [dataclasses.replace(group, attempts=group.attempts[:3])])
        refused("2 rewards for a group of 8", group.with_rewards, [0, 1])
        refused("finite", group.with_rewards, [np.nan] * 8)
        refused("a number for each", group.with_rewards, [None] * 8)
        refused("during another call", run.update, (run.save() for _ in groups))
        run.update(groups)
        run.update(run.collect())
        refused("all its 3 steps", run.collect)
    refused("with-block has ended", run.evaluate)
    assert_same_run(tmp_path, trained)


def test_an_edited_config_is_checked_again(configure, tmp_path):
    config = configure(tmp_path / "run")
    config.rollout.temperature = 0
    with pytest.raises(UserError, match="temperature must be above 0"):
        jaxrl.train(config)
    with pytest.raises(UserError, match="load_config; got str"):
        jaxrl.train("grpo")
    with pytest.raises(UserError, match="for language models"), jaxrl.open_run(load_config("appo_latency")):
        pass
    assert not (tmp_path / "run").exists()


def test_an_episode_that_exits_ends_the_caller_and_not_only_the_loops_thread(configure, tmp_path):
    async def episode(sampler, problem):
        sys.exit(3)

    config = configure(tmp_path)
    config.rollout.episode = episode
    with pytest.raises(SystemExit, match="3"):
        jaxrl.train(config)

"""`jaxrl.train` and `jaxrl.open_run`, on a tiny model."""

import asyncio
import dataclasses
import gc
import json
import logging
import signal
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import datasets
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.errors import Stopped, UserError
from jaxrl.flags import load_config
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.console import log_unless_configured
from jaxrl.trainer.evaluation import Evaluator
from jaxrl.trainer.event_loop import BackgroundLoop, ForegroundLoop
from jaxrl.user_code import forget_edited_files, load_function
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
            lines = run.metrics()
            while run.step < config.steps:
                lines.append(run.update(run.collect()))
            evaluation = run.evaluate()
            run.save()
        return lines, evaluation

    config = configure(tmp_path)
    lines, evaluation = asyncio.run(cell())
    assert lines == tiny_runs.lines(tmp_path / "metrics.jsonl")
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


def test_step_1_waits_for_no_evaluation_and_a_stop_between_them_loses_neither(configure, trained, tmp_path):
    async def stop(*_):
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()

    def count(event, _, fun_name="", **__):
        counts[event.rpartition("/")[2], fun_name] += 1

    config, counts = configure(tmp_path), Counter()
    jax.monitoring.register_event_duration_secs_listener(count)
    with mock.patch.object(Evaluator, "run", stop), pytest.raises(Stopped, match="Stopped after step 1"):
        jaxrl.train(config)
    jax.monitoring.unregister_event_duration_listener(count)
    assert saved(tmp_path) == [1] and not (tmp_path / "metrics.jsonl").exists()
    assert counts["backend_compile_duration", "jit(train_step)"] == 1  # ahead of the step, which then found it
    jaxrl.train(config)
    assert_same_run(tmp_path, trained)


def test_a_second_ctrl_c_in_a_notebook_ends_only_the_run(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    gc.collect()
    before, threads = len(jax.live_arrays()), threading.enumerate()
    with pytest.raises(KeyboardInterrupt), jaxrl.open_run(configure(tmp_path)):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert len(jax.live_arrays()) <= before
    assert "jaxrl-loop" not in [thread.name for thread in threading.enumerate() if thread not in threads]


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
    assert [record["response"] for record in records[8:16]] == list(first.texts)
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
        refused("from another collect", run.update, [dataclasses.replace(group, problem=old[0].problem)])
        refused("got Group", run.update, group)
        refused("one is a tuple", run.update, [group.rewards])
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
    config.data = ROWS
    with pytest.raises(UserError, match=r"data is a section\. .* data\.train\.$"):
        jaxrl.train(config)
    with pytest.raises(UserError, match="load_config; got str"):
        jaxrl.train("grpo")
    with pytest.raises(UserError, match="for language models"), jaxrl.open_run(load_config("appo_latency")):
        pass
    assert not (tmp_path / "run").exists()


def test_episodes_run_in_the_callers_thread_and_edits_of_the_config_do_not_reach_the_run(configure, tmp_path):
    database = sqlite3.connect(":memory:")  # which refuses any other thread

    async def episode(sampler, problem, query):
        database.execute(query)
        config.steps = 0
        config.rollout.episode_args["query"] = "nonsense"
        return await sampler.generate(problem.tokens)

    config = configure(tmp_path, steps=1)
    config.run_dir = tmp_path
    config.data.max_prompt_tokens = 8
    config.rollout.episode = episode
    config.rollout.episode_args = {"query": "select 1"}
    assert jaxrl.train(config)[1]["response/episode_errors"] == 0 and saved(tmp_path) == [1]

    config.steps = 1
    with pytest.raises(Stopped, match="stop signal came") as stop, jaxrl.open_run(config):
        signal.raise_signal(signal.SIGTERM)
    assert stop.value.exit_code == 143


@pytest.mark.parametrize("error", [SystemExit(0), asyncio.CancelledError()], ids=repr)
def test_an_episode_that_exits_or_is_cancelled_does_not_pass_for_success(configure, tmp_path, error):
    async def episode(sampler, problem):
        raise error

    config = configure(tmp_path)
    config.data.max_prompt_tokens = 8
    config.rollout.episode = episode
    with pytest.raises(Stopped, match=f"failed in every group.*{type(error).__name__}") as stop:
        jaxrl.train(config)
    assert stop.value.exit_code == 1


@pytest.mark.parametrize("kind", [ForegroundLoop, BackgroundLoop])
def test_a_task_that_ignores_being_cancelled_does_not_hold_up_the_end(kind):
    may_end = threading.Event()

    async def stubborn():
        while not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)

    async def start():
        return asyncio.create_task(stubborn())

    with kind(tool_threads=1) as loop:
        task = loop.run(start())
    assert not task.done()
    may_end.set()


def test_the_next_run_gets_a_file_as_it_was_edited(tmp_path):
    def load(value):
        file.write_text(f"def reward(): return {value}")
        forget_edited_files()
        return load_function(f"{file}:reward")

    file = tmp_path / "reward.py"
    assert load(1) is load(1) and load(2)() == 2


def test_a_forked_child_does_not_keep_the_folder_locked(tmp_path):
    folder = RunFolder(str(tmp_path))
    folder.lock()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[folder._lock]):
        folder.unlock()
        folder.lock()
    folder.unlock()


@pytest.mark.parametrize(("root_level", "ours"), [(logging.WARNING, True), (logging.INFO, False)])
def test_progress_shows_unless_the_root_log_already_shows_it(caplog, root_level, ours):
    log = logging.getLogger("jaxrl")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    with caplog.at_level(root_level):
        log_unless_configured()
    assert bool(log.handlers) == ours

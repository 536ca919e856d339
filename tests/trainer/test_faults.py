"""Each fault is injected into a copy of the stored run, which has checkpoints of steps 1 and 2."""

import asyncio
import gc
import json
import logging
import multiprocessing
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote

import jax
import numpy as np
import pytest
import wandb
from etils import epath

from jaxrl import cli
from jaxrl.config import CheckpointConfig, SGLangConfig, WandbConfig
from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.process import configure_process
from jaxrl.runs import checkpoints
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.member import DesiredState
from jaxrl.samplers.fleet.sampler import FleetSampler
from jaxrl.telemetry.trackers import background
from jaxrl.telemetry.trackers.wandb import WandbTracker
from jaxrl.weights.manager import StoreManager
from jaxrl.weights.publisher import Publisher
from tests import tiny, tiny_runs
from tests.launch.bucket import serving
from tests.stored import make

SAMPLE = Path(__file__).parents[1] / "stored" / "format_1"

# Without refills a step is 8 calls, and the first here is of step 3.
REWARDS = """
import asyncio, itertools, os, signal, sys, time

calls = itertools.count()

def huge(response, steps):
    return response.tokens[0] * (1e30 if 3 + next(calls) // 8 in steps else 1)

def faulty(response):
    call = next(calls)
    if call == 0:
        raise KeyError("no such column")
    while call == 16:
        time.sleep(0.01)
    return float("nan") if call == 32 else response.tokens[0] % 2

def unruly(response):
    if next(calls) == 0:
        raise ValueError("half a character: " + chr(0xDC80))
    return {"reward": response.tokens[0] % 2, "huge": 1.7e308}

def leaves(response):
    return os._exit(0) if response.tokens[0] % 4 == 0 else response.tokens[0] % 2

async def exits_in_a_task(sampler, problem):
    async def leave():
        sys.exit(0)
    if next(calls) == 0:
        await asyncio.gather(leave())
    return await sampler.generate(problem.tokens)

def interrupted(response):
    call = next(calls)
    if call == 8:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    return response.tokens[0] % 2
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample", ignore=shutil.ignore_patterns("atari", "weights")))
    Path("faults.py").write_text(REWARDS)
    with tiny_runs.on_devices(1):
        yield Path("run").resolve()


@pytest.fixture
def train(run, capfd, caplog):
    def train(code, **changes):
        """Returns the warnings and the errors."""
        returned = cli.main(make.command("grpo", make.LANGUAGE, data__eval="", **changes))
        gc.collect()  # abandoned tasks complain when they are collected
        errors = capfd.readouterr().err
        # Under pytest, what the libraries log goes to `caplog` and not to the terminal.
        assert returned == code and "Traceback" not in errors + caplog.text, errors + caplog.text
        return [line for line in errors.splitlines() if line.startswith(("Warning: ", "Error: ", "Stopped "))]

    return train


@pytest.fixture
def warned(monkeypatch):
    given = []
    monkeypatch.setattr(logging.getLogger("jaxrl"), "warning", lambda text, *values: given.append(text % values))
    return given


def saved(run):
    return checkpoints.saved_steps(epath.Path(run))


@contextmanager
def full_disk(room):
    """The system refuses to let any file grow past `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_gradient_that_is_not_finite_is_skipped_and_three_in_a_row_stop_the_run(run, train):
    reward = {"reward__name": "faults.py:huge", "reward__args": '{"steps": [3, 5, 6, 7]}'}
    *skips, error = train(1, steps=9, algorithm__advantage="mean", checkpoint__keep=9, **reward)
    assert skips == [f"Warning: Step {step} skipped 1 update(s): the gradient was not finite." for step in (3, 5, 6)]
    assert "3 steps in a row" in error and "optimizer.learning_rate" in error
    assert [line["skipped_updates"] for line in tiny_runs.metrics(run)[3:]] == [1, 0, 1, 1, 1]
    for item in ("params", "adam"):
        jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(run, 3, item), tiny_runs.arrays(run, 2, item))
        jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(run, 7, item), tiny_runs.arrays(run, 4, item))
    assert tiny_runs.arrays(run, 7, "adam")["count"] == 3


def test_a_reward_that_raises_hangs_or_gives_nan_costs_only_its_group(run, train):
    (warning,) = train(
        0, steps=8, reward__name="faults.py:faulty", reward__retries=0, reward__timeout=1, checkpoint__every=0
    )
    assert "no such column" in warning
    records = [record for file in sorted((run / "trajectories").iterdir()) for record in tiny_runs.lines(file)]
    raised, hung, nan = (record["error"] for record in records if "error" in record)
    assert "KeyError" in raised and "reward.timeout" in hung and "finite" in nan
    assert sum(record["status"] == "dropped_reward_error" for record in records) == 3 * 4
    assert all(line["groups/kept"] == 2 and not line["skipped_updates"] for line in tiny_runs.metrics(run)[3:])


def test_a_lone_surrogate_and_a_huge_part_from_a_reward_are_logged(run, train):
    train(0, steps=3, reward__name="faults.py:unruly", reward__retries=0)
    (error,) = (each["error"] for each in tiny_runs.lines(run / "trajectories/step_000003.jsonl") if "error" in each)
    assert "half a character: \udc80" in error
    assert tiny_runs.metrics(run)[3]["reward/parts/huge"] == pytest.approx(1.7e308)


def test_os_exit_in_a_reward_costs_only_its_response(run, train):
    train(0, steps=4, reward__name="faults.py:leaves", reward__retries=0)
    records = [record for step in (3, 4) for record in tiny_runs.lines(run / f"trajectories/step_{step:06d}.jsonl")]
    failed = [record for record in records if "error" in record]
    assert failed and all("exited with status 0" in record["error"] for record in failed)
    assert {record["response"][:1] for record in failed}.isdisjoint(
        record["response"][:1] for record in records if "error" not in record and record["response"]
    )
    assert saved(run)[-1] == 4


def test_sys_exit_costs_a_group_in_an_episodes_task_and_is_an_error_elsewhere(run, train):
    (warning,) = train(0, steps=3, rollout__episode="faults.py:exits_in_a_task")
    assert "SystemExit: 0" in warning and saved(run)[-1] == 3
    Path("recipe.py").write_text("import sys\ndef get_config(): sys.exit(0)")
    assert cli.main(["train", "--config=recipe.py"]) == 1


def test_a_checkpoint_whose_array_has_changed_is_set_aside(run, train, capfd):
    """The record is changed, since a tiny model's arrays lie inside indexes that have checksums of their own."""
    train(0, steps=4)
    wanted, file = tiny_runs.arrays(run, 4), run / "checkpoints/4/record/metadata"
    record = json.loads(file.read_text())
    record["checksums"]["params"]["norm.weight"] ^= 1
    file.write_text(json.dumps(record))
    assert cli.main(["export", "run", "out"]) == 1 and "does not match its checksum" in capfd.readouterr().err
    (warning,) = train(0, steps=4)
    assert "norm.weight in params/ does not match its checksum" in warning and "goes back to step 3" in warning
    jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(run, 4), wanted)


def test_ctrl_c_saves_the_last_whole_step_while_a_reward_and_wandb_hang(run, train, monkeypatch, never):
    monkeypatch.setattr(wandb, "init", lambda **_: Mock(log=never))
    changes = {"reward__name": "faults.py:interrupted", "checkpoint__every": 0, "wandb__project": "tests"}
    warning, message = train(130, steps=9, **changes)
    assert "wandb is not answering" in warning and message == "Stopped after step 3. Run the same command to resume."
    assert saved(run) == [2, 3] and len(tiny_runs.metrics(run)) == 4


def test_a_full_disk_during_a_checkpoint_stops_the_run_soon_and_keeps_the_others(run, train, monkeypatch):
    before, save = tiny_runs.contents(run / "checkpoints"), checkpoints.Saver.save

    def fill_once_saved(saver, *arguments):
        save(saver, *arguments)
        with full_disk(16):
            while saver._manager.is_saving_in_progress():
                time.sleep(0.01)

    monkeypatch.setattr(checkpoints.Saver, "save", fill_once_saved)
    (error,) = train(1, steps=9, checkpoint__every=3, checkpoint__keep=1)
    assert error.startswith(f"Error: Cannot write {run}/checkpoints/3: File too large. No finished checkpoint is lost.")
    assert saved(run) == [1, 2] and before.items() <= tiny_runs.contents(run / "checkpoints").items()
    assert not (run / "trajectories/step_000004.jsonl").exists()


SAVING_HOST = """
import os, resource, sys, time
import jax, numpy
from etils import epath
from jaxrl.config import CheckpointConfig
from jaxrl.errors import UserError
from jaxrl.runs.checkpoints import Saver

address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate")
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
weights = jax.make_array_from_process_local_data(split, numpy.random.default_rng(index).random(2**16, "float32"))
saver = Saver(epath.Path(folder), CheckpointConfig(keep=1))
saver.save(1, {"params": {"w": weights}}, {})
saver.wait()
if index == 1:
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
saver.save(2, {"params": {"w": weights}}, {})
try:
    while True:
        saver.check()
        time.sleep(0.01)
except UserError as error:
    print(error, flush=True)
    os._exit(1)
"""


@pytest.mark.slow
def test_a_host_whose_disk_is_full_says_so_without_waiting_for_the_others(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tiny_runs.ROOT}
    hosts = [subprocess.Popen([sys.executable, "-c", SAVING_HOST, address, i, tmp_path], **pipes) for i in "01"]
    try:
        output, _ = hosts[1].communicate(timeout=200)
    finally:
        for host in hosts:
            host.kill()
    assert f"Cannot write {tmp_path}/checkpoints/2: File too large" in output and "Traceback" not in output
    assert saved(tmp_path) == [1]


@pytest.mark.parametrize(
    ("method", "file"), [("append", "metrics.jsonl"), ("write_responses", "trajectories/step_000003.jsonl")]
)
def test_a_full_disk_during_a_log_is_named_and_what_it_tore_is_rolled_back(run, train, monkeypatch, method, file):
    before, logged = tiny_runs.contents(run / "checkpoints"), (run / "metrics.jsonl").read_bytes()
    room = len(logged) + 20 if method == "append" else 20
    monkeypatch.setattr(RunFolder, method, full_disk(room)(getattr(RunFolder, method)))
    (error,) = train(1, steps=9, checkpoint__every=0)
    assert error.startswith(f"Error: Cannot write {run}/{file}: File too large.")
    assert tiny_runs.contents(run / "checkpoints") == before
    assert RunFolder("run").roll_back(2) and (run / "metrics.jsonl").read_bytes() == logged


def test_a_full_weight_store_stops_the_run_and_shows_no_half_version(tmp_path):
    """The loop saves on any `Stopped`, as on Ctrl-C."""
    model, store_manager = tiny.model(changes=make.SIZES), StoreManager(str(tmp_path), "")
    publisher = Publisher(model, store_manager.url, 25, 10)
    blocks = publisher.copy(tiny.params(model))

    async def call(url, version):
        return publisher.write(blocks, version)

    async def publish():
        async with Fleet(list, DesiredState(store_manager.url, print, True), SGLangConfig()) as fleet:
            sampler = FleetSampler(call, fleet, store_manager, SGLangConfig(), (0,), str)
            with full_disk(2000):
                await sampler.publish(0)
                await sampler.ready(0)

    with pytest.raises(Stopped, match=f"cannot write to weights.store {tmp_path}: .*File too large$"):
        asyncio.run(publish())
    assert not list(tmp_path.glob("*/manifest.json"))


def test_a_run_sets_a_damaged_checkpoint_aside_and_trains_that_step_again(run, train, capfd):
    for file in (run / "checkpoints/2/params").glob("ocdbt.*/d/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert cli.main(["export", "run", "out"]) == 1 and f"{run}/checkpoints/2 is damaged" in capfd.readouterr().err
    damaged = {
        path.relative_to(run / "checkpoints"): x for path, x in tiny_runs.contents(run / "checkpoints/2").items()
    }
    (warning,) = train(0)
    assert f"{run}/checkpoints/2 is damaged" in warning and f"{run}/damaged/2" in warning and "step 1" in warning
    assert {
        path.relative_to(run / "damaged"): x for path, x in tiny_runs.contents(run / "damaged/2").items()
    } == damaged
    assert [line["step"] for line in tiny_runs.metrics(run)] == [0, 1, 2] and tiny_runs.arrays(run, 2, "adam")[
        "count"
    ] == 2


def test_whichever_file_is_cut_or_lost_the_checkpoint_to_resume_from_can_be_read(tmp_path, warned):
    arrays, folder = {"w": np.random.default_rng(0).random(999)}, epath.Path(tmp_path / "run")
    saver = checkpoints.Saver(folder, CheckpointConfig(), keep_best=True)
    for step in (1, 2):
        saver.save(step, {"params": {"w": jax.numpy.asarray(arrays["w"])}}, {}, score=1.0)
    saver.wait()
    newest = tmp_path / "run/checkpoints/2"
    assert checkpoints.resume_point(folder).name == "2"
    whole = shutil.move(newest, tmp_path / "whole")
    for file, content in tiny_runs.contents(whole).items():
        for left in (content[: len(content) // 2], None):
            shutil.copytree(whole, newest, dirs_exist_ok=True)
            victim = newest / file.relative_to(whole)
            victim.write_bytes(left) if left else victim.unlink()
            start = checkpoints.resume_point(folder)
            if start.name == "2":  # Orbax writes some files that it never needs
                np.testing.assert_allclose(checkpoints.read(start, "params", arrays)["w"], arrays["w"], rtol=1e-6)
                assert checkpoints.find(str(folder), "best") == start
                checkpoints.Saver(folder, CheckpointConfig(), keep_best=True)
    assert len(warned) == len(list(tmp_path.glob("run/damaged/*/params"))) > 10


def test_with_no_whole_checkpoint_nothing_is_moved_or_rolled_back(run, train):
    for step in (1, 2):
        (run / f"checkpoints/{step}/record/metadata").write_text('{"form')
    (run / ".lock").touch()
    before = tiny_runs.contents(run)
    (error,) = train(1)
    assert "checkpoints/2 is damaged: record/metadata is broken" in error and tiny_runs.contents(run) == before


def resumes_from():
    try:
        return checkpoints.resume_point(epath.Path("gs://bucket/run")).name
    except UserError as error:
        return str(error)


@pytest.mark.slow
def test_a_bucket_that_fails_to_answer_is_not_taken_for_damage(tmp_path, monkeypatch):
    def faulty(method, url, headers, body):
        path = unquote(url.partition("?")[0])
        if "/moveTo/" in path:
            source, target = path.partition("/o/")[2].split("/moveTo/o/")
            if source not in bucket.objects:
                return 404, {"error": {"code": 404, "message": "No such object."}}
            bucket.put(target, bucket.objects.pop(source)[1])
            return 200, {"name": target}
        if refused and refused in unquote(url):
            return 403, {"error": {"code": 403, "message": "The token has expired."}}
        return answer(method, url, headers, body)

    with serving() as bucket, ExitStack() as cleanup:
        for name, value in bucket.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        for file, content in tiny_runs.contents(SAMPLE / "run").items():
            bucket.put(str(file.relative_to(SAMPLE)), content)
        answer, bucket.answer, before = bucket.answer, faulty, bucket.files()
        # The libraries read their endpoints once, some on import.
        client = cleanup.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_process))
        for refused in ("checkpoints/2", "2/record/", "2/adam/manifest", "2/adam/ocdbt"):
            assert client.submit(resumes_from).result().startswith("Cannot read gs://"), refused
        refused = ""
        assert client.submit(resumes_from).result() == "2" and bucket.files() == before

        for name, content in before.items():
            if "2/adam/ocdbt" in name:
                bucket.put(name, content[:100])
        damaged = bucket.files("run/checkpoints/2/")
        assert client.submit(resumes_from).result() == "1"
        assert bucket.files("run/damaged/2/") == damaged and not bucket.files("run/checkpoints/2")


@pytest.fixture
def never(monkeypatch):
    """A call to wandb that does not return until the test is over."""
    for name in ("START_SECONDS", "FINISH_SECONDS"):
        monkeypatch.setattr(background, name, 0.5)
    monkeypatch.setattr(wandb, "teardown", Mock())
    over = threading.Event()
    yield lambda *_, **__: over.wait() and Mock()
    over.set()


def show_steps(steps, between=lambda: None):
    with closing(background.BackgroundTracker(WandbTracker(WandbConfig(project="tests"), "run", "id", {}))) as tracker:
        for step in range(steps):
            tracker.log({"step": step}, ())
            between()


@pytest.mark.parametrize("call", ["init", "log", "finish"])
@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_wandb_outage_gives_one_warning(monkeypatch, warned, never, call, fault):
    broken = never if fault == "hangs" else Mock(side_effect=wandb.errors.CommError("no route"))
    monkeypatch.setattr(wandb, "init", broken if call == "init" else lambda **_: Mock(**{call: broken}))
    show_steps(3)
    (warning,) = warned
    assert ("not answering" if fault == "hangs" else "no route") in warning and "metrics.jsonl" in warning
    assert wandb.teardown.called  # or wandb would hold up the exit


def test_wandb_gets_the_steps_that_it_missed_once_it_starts(monkeypatch, warned, never):
    connected = Mock()
    monkeypatch.setattr(background, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(wandb, "init", Mock(side_effect=[ConnectionError("no route")] * 2 + [connected]))

    def until_connected():
        while not connected.log.called:
            time.sleep(0.01)

    show_steps(3, until_connected)
    assert [call.args[0]["step"] for call in connected.log.call_args_list] == [0, 1, 2] and len(warned) == 1


def test_a_missing_wandb_login_is_still_refused(monkeypatch):
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.errors.UsageError("No API key configured")))
    monkeypatch.setattr(wandb, "teardown", Mock())
    with pytest.raises(UserError, match=r"No API key.*Log in"):
        show_steps(1)

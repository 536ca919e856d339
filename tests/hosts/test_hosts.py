"""Two real processes on loopback."""

import json
import signal
import socket
import time

import pytest

from tests import forks, tiny, tiny_runs

pytestmark = pytest.mark.slow

TIMEOUT = 120
OPTIONS = {
    "mesh__expert": 2,
    "rollout__slots": 32,  # few passes, since each crosses between the hosts many times
    "algorithm__routing_replay": True,
    "optimizer__schedule": "constant",
    "optimizer__eps": 1e-4,
}


@pytest.fixture(scope="module")
def fork():
    with forks.forking() as start:
        yield start


@pytest.fixture
def start_hosts(fork, tiny_moe_folder, task, tmp_path):
    started = []

    def start(indices=(0, 1), **changes):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            hosts = {
                "hosts__coordinator": f"127.0.0.1:{probe.getsockname()[1]}",
                "hosts__count": 2,
                "hosts__timeout": TIMEOUT,
            }
        for index in indices:
            flags = tiny_runs.flags(
                tiny_moe_folder, task, tmp_path / "two", hosts__index=index, **OPTIONS | hosts | changes
            )
            started.append(fork(flags, devices=2))
        return started[-len(indices) :]

    yield start
    for process in started:
        process.kill()


def test_two_hosts_train_stall_stop_die_and_resume_to_the_result_of_one(
    fork, start_hosts, tiny_moe_folder, task, tmp_path
):
    def reach(step, process):
        tiny_runs.wait_until((two / "trajectories" / f"step_{step:06d}.jsonl").exists, process)

    def logged():
        return len(list((two / "trajectories").glob("step*")))

    one, two, steps = tmp_path / "one", tmp_path / "two", 10
    leader, follower = start_hosts(steps=steps)
    reach(1, leader)
    follower.send_signal(signal.SIGTERM)
    assert all("Stopped after step" in tiny_runs.finish(process, 143) for process in (leader, follower))

    # With all programs in the cache, a short time-out raises no false alarm.
    done = logged()
    leader, follower = start_hosts(steps=steps, hosts__timeout=10)
    reach(done + 2, leader)
    follower.send_signal(signal.SIGSTOP)
    message = tiny_runs.finish(leader, 1).partition("Error: ")[2]
    assert "Host 1" in message and "hosts.timeout" in message
    follower.kill()

    done = logged()
    leader, follower = start_hosts(steps=steps)
    reach(done + 2, leader)
    follower.kill()
    killed_at = time.monotonic()
    assert "Host 1" in tiny_runs.finish(leader, 75).partition("Error: ")[2]
    assert time.monotonic() - killed_at < TIMEOUT

    for process in start_hosts(steps=steps):
        tiny_runs.finish(process)
    tiny_runs.finish(fork(tiny_runs.flags(tiny_moe_folder, task, one, steps=steps, **OPTIONS), devices=4))
    for got, wanted in zip(tiny_runs.metrics(two), tiny_runs.metrics(one), strict=True):
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    tiny.assert_close(tiny_runs.arrays(two, steps), tiny_runs.arrays(one, steps))


def test_the_leaders_death_ends_the_others(start_hosts, tmp_path):
    leader, follower = start_hosts(steps=1000)
    tiny_runs.wait_until((tmp_path / "two" / "config.json").exists, leader)
    leader.kill()
    errors = follower.communicate(timeout=TIMEOUT)[1]
    # Host 0 takes JAX's coordinator with it, and JAX's own message may then come first.
    assert follower.returncode != 0 and ("Error: Host 0" in errors or "another task died" in errors), errors


def test_a_host_that_never_starts_is_named(start_hosts):
    (leader,) = start_hosts([0], hosts__timeout=3)
    assert "Host 1" in tiny_runs.finish(leader, 75).partition("Error: ")[2]


def test_the_leaders_bad_input_ends_every_host(start_hosts):
    assert all("missing.jsonl" in tiny_runs.finish(process, 1) for process in start_hosts(data__train="missing.jsonl"))


SCRIPT = """
import json, sys
import jaxrl
from jaxrl.flags import load_config

config = load_config("grpo", sys.argv[1:])
config.reward.name = lambda response: response.tokens[0] % 2
with jaxrl.open_run(config) as run:
    while run.step < config.steps:
        run.update(run.collect()[::2])
    evaluation = run.evaluate()
    run.save()
config.steps += 1
print(json.dumps([run.is_leader, evaluation, jaxrl.train(config)]))
"""


def test_one_script_on_both_hosts_runs_its_own_loop_and_then_trains_on(fork, tiny_folder, task, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = {"hosts__coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "hosts__count": 2}
    hosts["hosts__timeout"] = TIMEOUT
    (script := tmp_path / "script.py").write_text(SCRIPT)
    flags = tiny_runs.flags(tiny_folder, task, tmp_path / "run", steps=2, rollout__slots=16, **hosts)[1:]
    processes = [fork([*flags, f"--config.hosts.index={index}"], script=script) for index in (0, 1)]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    leader, follower = (json.loads(output.splitlines()[-1]) for output in outputs)
    lines = tiny_runs.lines(tmp_path / "run" / "metrics.jsonl")
    assert leader == [True, follower[1], lines] and follower == [False, leader[1], lines]
    assert "eval/accuracy" in leader[1] and [line["groups/kept"] for line in lines[1:]] == [2, 2, 4]

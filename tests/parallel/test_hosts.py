"""Two real processes on loopback."""

import signal
import socket
import time

import pytest

from tests import runs, tiny

pytestmark = pytest.mark.slow

TIMEOUT = 20
OPTIONS = {
    "mesh__expert": 2,
    "algorithm__routing_replay": True,
    "optimizer__schedule": "constant",
    "optimizer__eps": 1e-4,
}


@pytest.fixture
def start_hosts(tiny_moe_folder, task, tmp_path):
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
            flags = runs.flags(tiny_moe_folder, task, tmp_path / "two", hosts__index=index, **OPTIONS | hosts | changes)
            started.append(runs.start(flags, devices=2))
        return started[-len(indices) :]

    yield start
    for process in started:
        process.kill()


def test_two_hosts_train_stop_die_and_resume_to_the_result_of_one(start_hosts, tiny_moe_folder, task, tmp_path):
    def reach(step, process):
        runs.wait_until((two / "trajectories" / f"step_{step:06d}.jsonl").exists, process)

    one, two, steps = tmp_path / "one", tmp_path / "two", 16
    leader, follower = start_hosts(steps=steps, hosts__timeout=120)
    reach(1, leader)
    follower.send_signal(signal.SIGTERM)
    assert all("Stopped after step" in runs.finish(process, 143) for process in (leader, follower))

    for victim in (1, 0):
        done = len(list((two / "trajectories").glob("step*")))
        hosts = start_hosts(steps=steps)
        reach(done + 1, hosts[0])
        hosts[victim].kill()
        killed_at = time.monotonic()
        errors = hosts[1 - victim].communicate(timeout=400)[1]
        assert hosts[1 - victim].returncode != 0
        # Host 0 takes JAX's coordinator with it, and JAX's own message may then come first.
        assert f"Error: Host {victim}" in errors or (victim == 0 and "another task died" in errors), errors
        assert time.monotonic() - killed_at < TIMEOUT

    for process in start_hosts(steps=steps):
        runs.finish(process)
    runs.finish(runs.start(runs.flags(tiny_moe_folder, task, one, steps=steps, **OPTIONS), devices=4))
    for got, wanted in zip(runs.metrics(two), runs.metrics(one), strict=True):
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    tiny.assert_close(runs.arrays(two, steps), runs.arrays(one, steps))


def test_a_stalled_host_is_named(start_hosts, tmp_path):
    leader, follower = start_hosts(steps=1000)
    runs.wait_until((tmp_path / "two" / "config.json").exists, leader)
    follower.send_signal(signal.SIGSTOP)
    message = runs.finish(leader, 1).partition("Error: ")[2]
    assert "Host 1" in message and "hosts.timeout" in message


def test_a_host_that_never_starts_is_named(start_hosts):
    (leader,) = start_hosts([0], hosts__timeout=3)
    assert "Host 1" in runs.finish(leader, 1).partition("Error: ")[2]


def test_the_leaders_bad_input_ends_every_host(start_hosts):
    assert all("missing.jsonl" in runs.finish(process, 1) for process in start_hosts(data__train="missing.jsonl"))

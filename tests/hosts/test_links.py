"""Commands between real processes on loopback, with no model."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.tiny_runs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    started = []

    def start(scenario, count, timeout=60):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
        for index in range(count):
            arguments = map(str, (scenario, port, count, index, timeout))
            command = [sys.executable, "-m", "tests.hosts.cluster_script", *arguments]
            started.append(subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, **options))
        return started

    yield start
    for process in started:
        process.kill()


def result_of(processes):
    outputs = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return json.loads(outputs[0][0].splitlines()[-1])


def test_hosts_that_are_always_busy_raise_no_alarm(start):
    assert result_of(start("busy", count=3, timeout=3)) > 100


@pytest.mark.parametrize(
    ("action", "message"),
    [("die", "has gone"), ("freeze", "has been silent for 3 s"), ("hang", "has been behind the others for 3 s")],
)
def test_every_host_names_the_one_at_fault(start, action, message):
    for process in start(f"fault:{action}", count=3, timeout=3)[:2]:
        errors = process.communicate(timeout=200)[1]
        assert process.returncode == 1 and f"Error: Host 2 ({os.uname().nodename}) {message}" in errors, errors


@pytest.mark.parametrize("count", [2, 8])
def test_each_host_is_sent_only_its_own_rows(start, count):
    assert result_of(start("rows", count)) == pytest.approx(1 - 1 / count, abs=0.02)


def test_a_command_whose_caller_was_cancelled_ends_before_the_run_does(start):
    assert result_of(start("abandon", count=2)) is None


def test_a_stranger_cannot_connect(start):
    assert result_of(start("stranger", count=2)) == [False, False]

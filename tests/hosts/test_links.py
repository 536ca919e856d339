"""Commands between real processes on loopback, with no model."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.tiny_runs import ROOT

pytestmark = pytest.mark.slow

OWN_NETWORK = ["unshare", "--map-root-user", "--net"]
HAS_OWN_NETWORK = bool(
    shutil.which("unshare") and shutil.which("ip") and not subprocess.run([*OWN_NETWORK, "true"]).returncode
)


@pytest.fixture(scope="module")
def parent():
    """The process that the hosts are forks of. If it can, it has a network of its own, which a test may cut."""
    command = [*OWN_NETWORK * HAS_OWN_NETWORK, sys.executable, "-m", "tests.hosts.fork_hosts"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "OWN_NETWORK": "yes" * HAS_OWN_NETWORK}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        yield process
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(parent, tmp_path):
    """Returns each host's exit status and errors."""

    def run(scenario, count, timeout=60):
        print(json.dumps([scenario, count, timeout, str(tmp_path)]), file=parent.stdin, flush=True)
        statuses = json.loads(parent.stdout.readline())
        return [(status, (tmp_path / f"{index}.err").read_text()) for index, status in enumerate(statuses)]

    return run


@pytest.fixture
def result_of(run, tmp_path):
    def result_of(*arguments, **options):
        hosts = run(*arguments, **options)
        assert not any(status for status, _ in hosts), hosts
        return json.loads((tmp_path / "0.out").read_text().splitlines()[-1])

    return result_of


def test_hosts_that_are_always_busy_raise_no_alarm(result_of):
    assert result_of("busy", count=3, timeout=2) > 100


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("die", 75, "has gone"),
        ("freeze", 1, "has been silent for 2 s"),
        ("hang", 1, "has been behind the others for 2 s"),
        ("raise", 1, "failed: It is broken."),
        ("stop", 143, "was told to stop, with nothing to save."),
    ],
)
def test_every_host_names_the_one_at_fault_and_its_status_says_whether_that_one_failed(run, action, status, message):
    for found, errors in run(f"fault:{action}", count=3, timeout=2)[:2]:
        assert found == status and f"Error: Host 2 ({os.uname().nodename}) {message}" in errors, errors


@pytest.mark.skipif(not HAS_OWN_NETWORK, reason="needs unshare and ip")
def test_a_machine_that_vanishes_without_closing_its_connection_has_gone(run):
    for status, errors in run("fault:unplug", count=3, timeout=8):
        assert status == 75 and "has gone" in errors, errors


@pytest.mark.parametrize("count", [2, 8])
def test_each_host_is_sent_only_its_own_rows(result_of, count):
    assert result_of("rows", count) == pytest.approx(1 - 1 / count, abs=0.02)


def test_a_command_whose_caller_was_cancelled_ends_before_the_run_does(result_of):
    assert result_of("abandon", count=2) is None


def test_a_stranger_cannot_connect(result_of):
    assert result_of("stranger", count=2) == [False, False]

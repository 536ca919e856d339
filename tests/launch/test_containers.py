"""The images' entry points as PID 1 of a namespace, and what a JobSet makes of their exit statuses."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from argparse import Namespace
from pathlib import Path

import pytest
import yaml

from tests.tiny_runs import ROOT
from tpu import gke
from tpu.hardware import Slice

AS_PID_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
needs_namespaces = pytest.mark.skipif(
    not (shutil.which("tini") and shutil.which("unshare")) or subprocess.run([*AS_PID_1, "true"]).returncode != 0,
    reason="needs tini and unshare",
)

# In place of Python. `loading` has no handler for SIGTERM, and leaves an orphan that ends at once.
TRAINER = """#!/usr/bin/env bash
case ${*: -1} in
  loading) (true &); echo ready; exec sleep 1000 ;;
  training) trap 'sleep 0.2; echo saved; exit 143' TERM; echo ready; while true; do sleep 0.05; done ;;
  *) echo ready; exit "${*: -1}" ;;
esac
"""


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def names_below(pid):
    """Those of its descendants, dead or alive."""
    try:
        return [
            name
            for child in children(pid)
            for name in (Path(f"/proc/{child}/comm").read_text().strip(), *names_below(child))
        ]
    except OSError:  # one has just gone
        return ["?"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start(tmp_path):
    """Starts an image's entry point, with a folder in place of the image's root."""
    files = {
        "opt/jaxrl/gpu/launch": (ROOT / "gpu/launch").read_text(),
        "opt/jaxrl/scripts/install": "#!/bin/sh",
        "opt/jaxrl/.venv/bin/python": TRAINER,
        "jaxrl-pod/src/tpu/worker.sh": (ROOT / "tpu/worker.sh").read_text(),
        "jaxrl-pod/venv/bin/python": TRAINER,
        "jaxrl-pod/options": "",
        "jaxrl-pod/work/empty": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    started = []

    def start(image, fate, **variables):
        dockerfile = (ROOT / image / "Dockerfile").read_text()
        assert re.search(r"apt-get install .* tini\b", dockerfile)
        words = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
        command = [*AS_PID_1, *(f"{tmp_path}{word}" if word.startswith("/") else word for word in words), fate]
        process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
        started.append(process)
        assert process.stdout.readline() == "ready\n"
        return process

    yield start
    for process in started:
        process.kill()


def stop(container):
    """As the kubelet or `docker stop` does. Returns the exit status and the rest of the output."""
    (first,) = children(container.pid)
    os.kill(first, signal.SIGTERM)
    output = container.communicate(timeout=30)[0]
    return container.returncode, output


@needs_namespaces
@pytest.mark.parametrize("image", ["tpu", "gpu"])
def test_sigterm_ends_a_load_at_once_and_lets_training_save_and_orphans_are_reaped(start, image):
    loading = start(image, "loading", JAXRL_EXIT_DELAY="1000")
    wait_until(lambda: names_below(loading.pid) == ["tini", *["bash"] * (image == "tpu"), "sleep"])
    assert stop(loading) == (143, "")
    assert stop(start(image, "training", JAXRL_EXIT_DELAY="1000")) == (143, "saved\n")


@pytest.fixture(scope="module")
def jobset():
    options = Namespace(name="run", image="image", service_account="default", restarts=10, slices=2, spot=True)
    vars(options).update(topology="", chips_per_host=None, selector=[], secret=[])
    return yaml.safe_load(gke.manifest(options, Slice.of("v6e-16"), []))


def job_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


@needs_namespaces
def test_a_failure_shows_after_a_preemption_would_and_before_the_hosts_that_it_brought_down(start, jobset):
    def delay_of(status):
        container = start("tpu", str(status), **variables)
        wait_until(lambda: names_below(container.pid) == ["tini", "bash", "sleep"])
        (sleep,) = children(*children(*children(container.pid)))
        arguments = Path(f"/proc/{sleep}/cmdline")
        wait_until(arguments.read_text)  # exec gives a process its name before its arguments
        seconds = int(arguments.read_text().split("\0")[1])
        assert stop(container) == (status, ""), "a restart does not wait for the delay"
        return seconds

    (container,) = job_of(jobset)["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert 30 < delay_of(1) == delay_of(139) < delay_of(75) - 30
    assert [start("tpu", str(status), **variables).wait(30) for status in (0, 143)] == [0, 143]
    assert [start("tpu", str(status), JAXRL_EXIT_DELAY="0").wait(30) for status in (1, 75)] == [1, 75]


def counts_as_a_failure(jobset, slices):
    """Applies the policies as Kubernetes' and JobSet's controllers do, to the first pod to end in each slice."""

    def reason(status, disrupted=False):
        for rule in job_of(jobset)["podFailurePolicy"]["rules"]:
            assert rule["action"] == "FailJob"
            if status in rule["onExitCodes"]["values"] if "onExitCodes" in rule else disrupted:
                return "PodFailurePolicy"
        return "BackoffLimitExceeded"

    reasons = {reason(*pod) for pod in slices}
    rules = jobset["spec"]["failurePolicy"]["rules"]
    action = next((rule["action"] for rule in rules if reasons & set(rule["onJobFailureReasons"])), "RestartJobSet")
    return {"RestartJobSet": True, "RestartJobSetAndIgnoreMaxRestarts": False}[action]


@pytest.mark.parametrize(
    ("slices", "counts"),
    [
        pytest.param([(75,)], False, id="a slice waited in vain"),
        pytest.param([(137, True), (75,)], False, id="one was preempted, and the other lost it"),
        pytest.param([(143,), (143,)], False, id="both saved"),
        pytest.param([(1,)], True, id="an error"),
        pytest.param([(75,), (137,)], True, id="one ran out of memory, and the other lost it"),
    ],
)
def test_only_a_real_failure_uses_up_a_restart(jobset, slices, counts):
    assert counts_as_a_failure(jobset, slices) == counts

"""`gpu/launch`, and its batch job under a real Slurm. A shell script records what each task was given."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxrl.flags import load_config
from tests.tiny_runs import ROOT

AWKWARD = '--config.data.system_prompt=it\'s  "$HOME"; `touch x` * %j'

# The first attempt trains until it is told to stop. Later ones finish at once.
JAXRL = """#!/usr/bin/env bash
attempt=${SLURM_RESTART_COUNT:-0}
record=$1.$attempt.$SLURM_PROCID
trap 'sleep 1; touch "$record.saved"; exit 143' TERM
place="$SLURMD_NODENAME $SLURM_LOCALID/$SLURM_NTASKS $CUDA_VISIBLE_DEVICES"
printf '%s\\0' "$place" "$JAXRL_SGLANG_ADMIN_KEY" "$@" >"$record"
until [ -f "fleet.$attempt.0" ] && [ -f "train.$attempt.0" ]; do sleep 0.2; done
[ "$1" != "${FAILING:-}" ] || exit 1
while [ "$1" = fleet ] || [ "$attempt" = 0 ]; do sleep 0.2; done
"""


def launch(*arguments, gpus=8, inside=(), **variables):
    environment = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": "/nonexistent", **variables}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    command = [*inside, sys.executable, ROOT / "gpu" / "launcher.py", arguments[0], "--config=dapo", *arguments[1:]]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def settings(words):
    return load_config("dapo", [word for word in words if word.startswith("--config.")])


@pytest.mark.parametrize(
    ("flags", "replicas"),
    [("", 4), ("sglang.tensor=2", 2), ("sglang.colocate", 8), ("sglang.replicas=1", 1), ("sglang.replicas=6", 6)],
)
def test_a_node_gives_half_its_gpus_to_servers_unless_told_otherwise(flags, replicas):
    printed = launch("node", "--dry-run", AWKWARD, *(f"--config.{flag}" for flag in flags.split())).stdout
    install, train = map(shlex.split, printed.splitlines())
    assert (install[1], train[1]) == ("install-sglang", "train") and AWKWARD in train
    assert (settings(train).rollout.engine, settings(train).sglang.replicas) == ("sglang", replicas)


def test_a_fleet_node_lists_itself_where_the_trainer_looks():
    flags = ("--advertise=10.0.0.5", "--config.rollout.urls_file=gs://b/run/servers/*.txt", "--config.sglang.tensor=4")
    printed = launch("fleet", "--jaxrl=echo", *flags, JAXRL_SGLANG_ADMIN_KEY="private").stdout
    assert printed.startswith("install-sglang\nfleet ") and "--list=gs://b/run/servers/10.0.0.5-30000.txt" in printed
    assert settings(printed.split()).sglang.replicas == 2 and "private" not in printed


@pytest.mark.parametrize(
    ("arguments", "gpus", "message"),
    [
        ("node", 0, "No GPU is visible"),
        ("node", 1, "Set sglang.colocate"),
        ("node --config.sglang.replicas=9", 8, "a node has 8"),
        ("fleet --advertise=a", 8, "Set JAXRL_SGLANG_ADMIN_KEY"),
        ("slurm --nodes=2 --gres=8", 0, "--gres must be like"),
        ("slurm --nodes=2 --gres=gpu:8 --fleet-nodes=2", 0, "more than --fleet-nodes"),
        ("slurm --nodes=2 --gres=gpu:8 --fleet-nodes=1 --config.sglang.colocate", 0, "rules out"),
        ("slurm --nodes=2 --gres=gpu:8 --config.rollout.engine=sglang", 0, "give --fleet-nodes"),
        ("slurm --nodes=2 --gres=gpu:8 --config.stpes=1", 0, "Did you mean"),
    ],
)
def test_mistakes_are_refused_in_one_line(arguments, gpus, message):
    done = launch(*arguments.split(), "--dry-run", gpus=gpus)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


def test_a_secret_in_a_flag_is_refused():
    flags = ("--nodes=1", "--gres=gpu:8", "--dry-run", '--config.reward.args={"key": "hf_0123456789"}')
    done = launch("slurm", *flags, HF_TOKEN="hf_0123456789")
    assert "HF_TOKEN" in done.stderr and "hf_0123456789" not in done.stdout + done.stderr


class Slurm:
    def __init__(self, folder, init):
        self.folder = folder
        self.inside = ["nsenter", f"--target={init}", "--net", "--uts", "--pid", "--mount"]
        self.inside += ["env", f"SLURM_CONF={folder}/slurm.conf"]

    def __call__(self, *command):
        return subprocess.run([*self.inside, *command], capture_output=True, text=True, check=True).stdout.strip()

    def submit(self, folder, *flags, jaxrl=None, **variables):
        if not jaxrl:
            (jaxrl := folder / "the jaxrl").write_text(JAXRL)
            jaxrl.chmod(0o755)
        inside = [*self.inside, "env", f"--chdir={folder}"]
        done = launch(
            "slurm",
            "--gres=gpu:2",
            f"--jaxrl={jaxrl}",
            "--config.sglang.python=own",
            *flags,
            inside=inside,
            **variables,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[-1]

    def ending(self, job):
        def state():
            return self("squeue", "--states=all", f"--jobs={job}", "--noheader", "--format=%T")

        wait_until(lambda: state() in ("COMPLETED", "FAILED", "CANCELLED"), 0.5)
        return state()


def wait_until(condition, pause=0.1):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} not installed")
    # Its own network keeps the daemons' ports private, and its own first process takes them all with it.
    apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("Slurm's namespaces need root")
    folder = tmp_path_factory.mktemp("slurm")
    with open(folder / "log", "w") as log, contextlib.ExitStack() as cleanup:
        daemons = subprocess.Popen([*apart, Path(__file__).with_name("slurm.sh"), folder], stdout=log, stderr=log)
        cleanup.callback(daemons.wait)
        cleanup.callback(daemons.kill)
        wait_until(lambda: (folder / "ready").exists() or daemons.poll() is not None)
        assert daemons.poll() is None, (folder / "log").read_text()
        yield Slurm(folder, Path(f"/proc/{daemons.pid}/task/{daemons.pid}/children").read_text().strip())


def tasks(folder, pattern):
    """Each task's place, admin key and arguments."""
    records = [file.read_text().split("\0")[:-1] for file in sorted(folder.glob(pattern))]
    return [record[0] for record in records], {record[1] for record in records}, [record[2:] for record in records]


@pytest.mark.slow
def test_slurm_runs_trainer_and_fleet_apart_and_requeues_before_the_time_limit(slurm, tmp_path):
    job = slurm.submit(tmp_path, "--nodes=2", "--fleet-nodes=1", "--config.run_dir=my run", AWKWARD)
    wait_until(lambda: len(list(tmp_path.glob("*.0.?"))) == 3)
    slurm("scancel", "--batch", "--signal=USR1", job)  # as Slurm does five minutes before the limit
    assert slurm.ending(job) == "COMPLETED"
    saved = {file.stem for file in tmp_path.glob("*.saved")}
    assert saved == {"train.0.0", "train.0.1", "fleet.0.0", "fleet.1.0"}

    places, keys, (train, _) = tasks(tmp_path, "train.1.?")
    assert places == ["127.0.0.1 0/2 0,1", "127.0.0.1 1/2 0,1"]
    places, fleet_keys, (fleet,) = tasks(tmp_path, "fleet.1.?")
    assert places == ["127.0.0.2 0/1 0,1"] and keys == fleet_keys and len(key := keys.pop()) == 48
    assert key not in (tmp_path / f"slurm-{job}.out").read_text() + slurm("scontrol", "show", "job", job)
    assert AWKWARD in train and AWKWARD in fleet and settings(fleet).sglang.replicas == 2
    assert f"--list=my run/servers/{job}.1.127.0.0.2.txt" in fleet and "--advertise=127.0.0.2" in fleet
    config = settings(train)
    assert (config.rollout.urls_file, config.hosts.coordinator) == (f"my run/servers/{job}.1.*.txt", "auto")


@pytest.mark.slow
def test_slurm_colocates_and_does_not_requeue_a_cancelled_job(slurm, tmp_path):
    job = slurm.submit(tmp_path, "--nodes=2", "--config.sglang.colocate")
    wait_until(lambda: len(list(tmp_path.glob("*.0.?"))) == 6)
    slurm("scancel", job)
    assert slurm.ending(job) == "CANCELLED" and len(list(tmp_path.glob("*.saved"))) == 6
    assert tasks(tmp_path, "train.*.?")[0] == [f"127.0.0.{node} {gpu}/4 0,1" for node in (1, 2) for gpu in (0, 1)]
    assert settings(tasks(tmp_path, "train.0.0")[2][0]).sglang.wait_for == 4
    assert tasks(tmp_path, "fleet.*.?")[0] == ["127.0.0.1 0/2 0,1", "127.0.0.2 0/2 0,1"]
    assert "Requeueing" not in (tmp_path / f"slurm-{job}.out").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "other"), [("train", "fleet"), ("fleet", "train")])
def test_slurm_does_not_requeue_a_mistake(slurm, tmp_path, failing, other):
    job = slurm.submit(tmp_path, "--nodes=2", "--fleet-nodes=1", FAILING=failing)
    assert slurm.ending(job) == "FAILED" and not list(tmp_path.glob("*.1.?"))
    assert (tmp_path / f"{other}.0.0.saved").exists()
    assert ("The fleet failed" in (tmp_path / f"slurm-{job}.out").read_text()) == (failing == "fleet")

"""`tpu/launch` with a stand-in gcloud, and a shell script in place of the trainer."""

import json
import math
import re
import shlex
import signal
import sys
import tarfile

import pytest
import yaml

from jaxrl.errors import UserError
from tests.launch import gcloud
from tpu.hardware import Slice

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")

AWKWARD = '--config.data.system_prompt=it\'s  "$HOME"; `touch x` $(HOME) $$ * \\n\n# é 🙂\x85: [y]'
POD = ("pod", "--zone=us-east5-a")
JOB = ("--config=dapo", "--config.run_dir=gs://bucket/run")

# Each start takes the next line of `plan` beside it: an exit status, `wait`, or `meet` for four hosts.
TRAINER = """#!/usr/bin/env bash
here=$(dirname "$0") host=$MEGASCALE_SLICE_ID-$TPU_WORKER_ID
printf '%s\\0' "$@" "$WANDB_API_KEY" >"$here/arguments-$host"
trap 'echo saved; exit 143' TERM
echo start >>"$here/starts-$host"
echo "hello from $host"
fate=$(sed -n "$(wc -l <"$here/starts-$host")p" "$here/plan")
while [ "$fate" = wait ]; do sleep 0.1; done
while [ "$fate" = meet ] && [ "$(ls "$here"/starts-* | wc -l)" != 4 ]; do sleep 0.1; done
exit "${fate/meet/0}"
"""


@pytest.fixture
def run(cloud):
    """The arguments of a run whose trainer follows a plan."""

    def arguments(*plan, hardware="v5p-8"):
        (trainer := cloud.folder / "trainer").write_text(TRAINER)
        trainer.chmod(0o755)
        (cloud.folder / "plan").write_text("\n".join(map(str, plan)))
        return "run", *POD, *JOB, f"--hardware={hardware}", f"--python={trainer}", "--poll=0.3"

    return arguments


def outages(cloud):
    with cloud.scene() as scene:
        return scene["outages"]


def starts(cloud):
    file = cloud.folder / "starts-0-0"
    return len(file.read_text().split()) if file.exists() else 0


def test_every_host_of_every_slice_gets_the_flags_as_typed_and_the_dry_run_is_exact(cloud, run):
    arguments = (*run("meet", hardware="v5p-16"), "--slices=2", "--project=mine", "--route=iap", AWKWARD)
    secret = {"WANDB_API_KEY": "a 'secret' $value"}
    printed = cloud.run(*arguments, "--dry-run", **secret)
    assert not cloud.calls() and "secret" not in printed

    assert "hello from 0-0" in cloud.run(*arguments, **secret)
    for host in ("0-0", "0-1", "1-0", "1-1"):
        got = (cloud.folder / f"arguments-{host}").read_text().split("\0")
        assert got == ["-P", "-m", "jaxrl.main", *JOB, AWKWARD, "--config.hosts.coordinator=auto", *secret.values(), ""]
    firsts = {json.dumps(call): call for call in cloud.calls() if "report" not in call[-4] or "report 0;" in call[-4]}
    assert shlex.split(printed.partition("\n")[2]) == [word for call in firsts.values() for word in call]
    assert [file.name for file in cloud.folder.glob(".cache/jaxrl/tpu/*/*")] == ["lock"]


@pytest.mark.parametrize(
    ("hardware", "accelerator", "runtime"),
    [
        ("v4-32", "v4-32", "tpu-ubuntu2204-base"),
        ("v5e-16", "v5litepod-16", "v2-alpha-tpuv5-lite"),
        ("v5p-64", "v5p-64", "v2-alpha-tpuv5"),
        ("v6e-16", "v6e-16", "v2-alpha-tpuv6e"),
    ],
)
def test_each_generation_gets_its_runtime(cloud, hardware, accelerator, runtime):
    wanted = f"create pod --node-id=pod --accelerator-type={accelerator} --runtime-version={runtime} --spot --zone="
    assert wanted in cloud.run("run", *POD, *JOB, f"--hardware={hardware}", "--spot", "--dry-run")


def test_a_run_outlives_its_launcher_and_can_be_followed_stopped_and_resumed(cloud, run):
    arguments = run("wait", 0)
    first = cloud.start(*arguments, HF_TOKEN="private")
    cloud.wait_until(lambda: "hello" in first.log.read_text(), first)
    assert (cloud.folder / "hosts/pod/0-0/jaxrl-pod/environment").stat().st_mode & 0o077 == 0
    assert "Another `tpu/launch run`" in cloud.run(*arguments, code=1)
    first.send_signal(signal.SIGTERM)
    cloud.finish(first, 130)
    assert "other flags" in cloud.run(*arguments, "--config.steps=3", code=1)
    assert "exists, as 1 x v5p-8" in cloud.run(*arguments, "--slices=2", code=1)
    assert "hello from 0-0" in cloud.run("logs", *POD, "--no-follow")

    second = cloud.start(*arguments)
    cloud.wait_until(lambda: "hello" in second.log.read_text(), second)
    with cloud.scene() as scene:
        scene["outages"] = 3
    cloud.wait_until(lambda: second.log.read_text().count("will try again") >= 2, second)
    cloud.wait_until(lambda: not outages(cloud), second)
    cloud.run("stop", *POD)
    output = cloud.finish(second, 143)
    assert output.count("hello") == 1 and "saved" in output and starts(cloud) == 1

    assert "billed until" in cloud.run(*arguments, "--keep")
    assert starts(cloud) == 2 and not cloud.calls("delete")
    cloud.run("delete", *POD)
    assert not (cloud.folder / "hosts/pod").exists()


def test_a_reboot_restarts_a_preempted_slice_is_replaced_and_a_deleted_pod_is_not(cloud, run):
    with cloud.scene() as scene:
        scene["fates"]["pod"] = [["ACTIVE"], ["CREATING", "FAILED"], ["ACTIVE"]]
    launch = cloud.start(*run("wait", "wait", "wait"), "--restarts=1")
    cloud.wait_until(lambda: starts(cloud) == 1, launch)
    gcloud.kill_trainers(cloud.folder)
    cloud.wait_until(lambda: starts(cloud) == 2, launch)
    assert len(cloud.calls("create")) == 1
    with cloud.scene() as scene:
        scene["requests"]["pod"]["slice_state"] = "PREEMPTED"
    cloud.wait_until(lambda: starts(cloud) == 3, launch)
    cloud.run("delete", *POD)
    assert "was deleted" in cloud.finish(launch, 1) and len(cloud.calls("create")) == 3


def test_a_host_that_gave_up_waits_for_a_slice_in_repair_but_counts_if_all_are_up(cloud, run):
    launch = cloud.start(*run("wait", 75), "--restarts=0")
    cloud.wait_until(lambda: starts(cloud) == 1, launch)
    with cloud.scene() as scene:
        scene["requests"]["pod"] |= {"slice_state": "REPAIRING", "first_slice_answers": True}
        gcloud.kill_trainers(cloud.folder)
    cloud.wait_until(lambda: "is REPAIRING. Waiting" in launch.log.read_text(), launch)
    with cloud.scene() as scene:
        del scene["requests"]["pod"]["slice_state"]
    assert "Error: A host has gone or never joined" in cloud.finish(launch, 1) and starts(cloud) == 2


@pytest.mark.parametrize(("slices", "hosts", "gclouds"), [(1, 80, 2), (5, 16, 2)])
def test_logs_follows_more_hosts_than_one_gcloud_does(cloud, slices, hosts, gclouds):
    def lines():
        return re.findall(r"<\d+-\d+>", launch.log.read_text())

    names = [f"{node}-{worker}" for node in range(slices) for worker in range(hosts)]
    for name in names:
        (cloud.folder / "hosts/pod" / name / "jaxrl-pod").mkdir(parents=True)
        (cloud.folder / "hosts/pod" / name / "jaxrl-pod/log").write_text(f"<{name}>\n")
    with cloud.scene() as scene:
        nodes = [f"pod-{node}" for node in range(slices)]
        scene["requests"]["pod"] = {"nodes": nodes, "type": f"v5p-{8 * hosts}", "states": ["ACTIVE"]}
    launch = cloud.start("logs", *POD, "--slice=all", "--host=all")
    cloud.wait_until(lambda: len(lines()) >= len(names), launch)
    assert sorted(lines()) == sorted(f"<{name}>" for name in names) and len(cloud.calls("ssh")) == gclouds


def test_failures_end_the_launcher_with_their_cause(cloud, run):
    arguments = (*run(1, 1), "--restarts=1")
    with cloud.scene() as scene:
        scene["fates"]["pod"] = [["FAILED"], ["FAILED"], ["ACTIVE"]]
    assert "Error: The request for pod failed: No capacity in the zone.\n" in cloud.run(*arguments, code=1)
    assert "exited with 1, and no restarts are left" in cloud.run(*arguments, code=1) and starts(cloud) == 2

    (cloud.project / "setup.sh").write_text("ls missing-thing\ntrue")
    output = cloud.run(*arguments, "--setup=setup.sh", "--restarts=0", code=1)
    assert "missing-thing" in output and "could not be set up" in output and starts(cloud) == 2
    with cloud.scene() as scene:
        scene["firewall"] = True
    assert "Error: Cannot reach pod (ssh: connect" in cloud.run(*arguments, "--patience=0.1", code=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spot --config.run_dir=runs/a", "--spot needs a gs:// run_dir"),
        ("--config.run_dir=runs/a", "Several hosts need"),
        ("--config.run_dir=gs://bucket", "gs://BUCKET/FOLDER"),
        ("--hardware=v6e-12", "no v6e-12"),
        ("--hardware=h100-8", "must be like v6e-16"),
        ("--hardware=tpu7x-16", "only through GKE"),
        ("--slices=0", "a whole number from 1"),
        ("--config.stpes=1", "Did you mean --config.steps"),
        ("--config.data.train=trian.jsonl", "data.train: there is no trian.jsonl"),
        ("--config.model.path=/usr", "only paths below the current folder"),
        ("--ship=..", "only paths below the current folder"),
        ("--env=KEY=hf_private", "a name, with no value"),
        ("--env=UNSET", "UNSET is not set"),
        ("--config.wandb.group=hf_private", "holds the value of HF_TOKEN"),
        ("--config.rollout.engine=sglang", "Name a GPU fleet"),
        ("--config.rollout.engine=sglang --config.rollout.urls=http://a:1 --config.weights.store=w", "both reach"),
        ("--fleet=v6e-8 --config.run_dir=runs/a", "--fleet needs a gs:// run_dir"),
        ("--fleet=2xv6e-8", "asked for with --fleet-slices"),
        ("--fleet=v6e-8 --fleet-mesh=context=2", "--fleet-mesh must be like"),
        ("--fleet=v6e-8 --fleet-mesh=tensor=4,expert=4", "do not divide a slice's 8"),
        ("--fleet=v6e-8 --config.rollout.urls_file=gs://other/*.txt", "Leave rollout.urls_file out"),
        ("--fleet=v6e-8 --config.sft.enabled", "--fleet has no use with sft.enabled"),
        ("--fleet-slices=2", "need --fleet"),
    ],
)
def test_mistakes_are_refused_in_one_line_before_any_call(cloud, flags, message):
    output = cloud.run("run", *POD, *JOB, "--hardware=v6e-16", *flags.split(), code=1, HF_TOKEN="hf_private")
    assert message in output and output.count("\n") == 1 and "hf_private" not in output and not cloud.calls()


def test_gke_gets_the_users_files_and_a_jobset_with_the_flags_as_typed(cloud):
    shipped = ["code/reward.py", "code/helper.py", "data/a.csv", "data/b.csv", "aime.jsonl", "tools/run"]
    for name in [*shipped, "data/other.txt", "tools/.env", "runs/big"]:
        (cloud.project / name).parent.mkdir(exist_ok=True)
        (cloud.project / name).write_text(name)
    flags = [
        *(*JOB, "--config.reward.name=code/reward.py:score", "--config.data.train=data/*.csv", AWKWARD),
        *('--config.eval.sets={"aime": "aime.jsonl"}', "--config.data.eval=/mnt/test.jsonl"),
    ]
    options = "--hardware=tpu7x-32 --slices=2 --spot --secret=keys --ship=tools --on-hosts=/mnt --selector=a/b=true"
    output = cloud.run("gke", "no", "--image=repo/image:1", *options.split(), *flags, HF_TOKEN="hf_private")
    assert "kubectl apply --filename no.jobset.yaml" in output and not cloud.calls()
    assert "Warning: a Spot preemption leaves too little time to save" in output

    with tarfile.open(cloud.project / "no.tar.gz") as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()}
    assert {name.removeprefix("work/") for name in files if name.startswith("work/")} == set(shipped)
    assert "src/tpu/Dockerfile" in files and not any(b"hf_private" in content for content in files.values())

    jobset = yaml.safe_load((cloud.project / "no.jobset.yaml").read_text())
    (slices,) = jobset["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    assert (jobset["metadata"]["name"], slices["replicas"], job["parallelism"], job["completions"]) == ("no", 2, 4, 4)
    assert list(pod["nodeSelector"].values()) == ["tpu7x", "2x2x4", "true", "true"]
    assert container["resources"]["limits"] == {"google.com/tpu": 4}
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert not any("$" in flag.replace("$$", "") for flag in container["args"])
    assert [flag.replace("$$", "$") for flag in container["args"]] == [*flags, "--config.hosts.coordinator=auto"]


def test_default_topologies_are_the_published_ones():
    published = {"v6e-1": "1x1", "v6e-8": "2x4", "v5e-32": "4x8", "v6e-256": "16x16"}
    published |= {"v4-8": "2x2x1", "v5p-16": "2x2x2", "v5p-64": "2x4x4", "v5p-256": "4x4x8", "v5p-512": "4x8x8"}
    assert {hardware: Slice.of(hardware).topology() for hardware in published} == published


@pytest.mark.parametrize(("name", "most_cubes"), [("v4", 64), ("v5p", 140), ("tpu7x", 144)])
def test_the_sizes_in_3d_are_those_of_the_shapes_that_xpk_lists(name, most_cubes):
    def exists(cores):
        try:
            return bool(Slice.of(f"{name}-{cores}"))
        except UserError:
            return False

    shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *((4, 4, 4 * cubes) for cubes in range(1, most_cubes + 1))]
    shapes = [(1, 1, 1)] * (name == "tpu7x") + shapes
    assert list(filter(exists, range(1, 20000))) == [2 * math.prod(shape) for shape in shapes]


def test_one_tpu7x_chip_is_one_host_of_its_own_and_a_preset_suits_spot(cloud):
    options = ("--image=image", "--hardware=tpu7x-2", "--spot", "--dry-run", "--config=dapo:qwen3-8b", JOB[1])
    output = cloud.run("gke", "one", *options)
    job = yaml.safe_load(output)["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    assert (job["parallelism"], pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"]) == (1, "1x1x1")
    assert container["resources"]["limits"] == {"google.com/tpu": 1} and "Warning" not in output
    assert container["args"][-1] == "--config.hosts.coordinator="

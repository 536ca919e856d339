"""`tpu/launch run --fleet` with a stand-in gcloud, and a shell script in place of the trainer and the servers."""

import json
import shlex
import signal
import sys

import pytest

from jaxrl import cli
from jaxrl.config import MeshConfig
from jaxrl.config.tpu_fleet import server_config
from jaxrl.flags import load_config
from tests.launch import gcloud

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")

POD = ("pod", "--zone=us-east5-a")
JOB = ("--config=dapo", "--config.run_dir=gs://bucket/run", "--config.rollout.max_staleness=2")
FIRST, SECOND = "pod-fleet-0", "pod-fleet-1"

# It runs until `NAME.exit` holds a status for it, which it uses up, or `NAME.broken` exists.
PROGRAM = """#!/usr/bin/env bash
own=$(dirname "$0")/$TPU_NAME
printf '%s\\0' "$@" >"$own.arguments-$TPU_WORKER_ID"
trap 'echo saved; exit 143' TERM
[ "$TPU_WORKER_ID" != 0 ] || echo "$JAXRL_SGLANG_ADMIN_KEY $JAXRL_API_KEY" >>"$own.starts"
echo "hello from $TPU_NAME"
until [ -s "$own.exit" ] || [ -f "$own.broken" ]; do sleep 0.1; done
status=$(cat "$own.exit" 2>/dev/null || echo 3)
rm -f "$own.exit"
exit "$status"
"""


@pytest.fixture
def pair(cloud):
    """The arguments of a run with a fleet."""
    (program := cloud.folder / "program").write_text(PROGRAM)
    program.chmod(0o755)
    return "run", *POD, *JOB, "--hardware=v5p-8", "--fleet=v5p-8", f"--python={program}", "--poll=0.3"


def starts(cloud, name):
    """The admin key and the API key of each start."""
    file = cloud.folder / f"{name}.starts"
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


def wait_for_starts(cloud, launch, counts):
    cloud.wait_until(lambda: all(len(starts(cloud, name)) == count for name, count in counts.items()), launch)


def arguments(cloud, name, host=0):
    return (cloud.folder / f"{name}.arguments-{host}").read_text().split("\0")[:-1]


def requests(cloud):
    with cloud.scene() as scene:
        return sorted(scene["requests"])


def preempt(cloud, name):
    with cloud.scene() as scene:
        scene["requests"][name]["states"] = ["SUSPENDING", "SUSPENDING", "SUSPENDED"]
        gcloud.destroy_hosts(cloud.folder, name)


def test_each_slice_is_preempted_on_its_own_and_the_end_of_the_run_deletes_all(cloud, pair):
    command = (*pair, "--fleet=v5p-16", "--fleet-slices=2", "--fleet-spot", "--fleet-mesh=tensor=4", "--restarts=0")
    command += ("--config.mesh.context=2", "--config.rollout.shard_weights=true")
    printed = cloud.run(*command, "--dry-run")
    assert not cloud.calls() and not (cloud.folder / ".cache").exists()

    launch = cloud.start(*command)
    wait_for_starts(cloud, launch, {"pod": 1, FIRST: 1, SECOND: 1})
    cloud.wait_until(lambda: f"{SECOND}| hello from {SECOND}\n" in launch.log.read_text(), launch)
    assert {call[5]: "--spot" in call for call in cloud.calls("create")} == {"pod": False, FIRST: True, SECOND: True}
    assert all(shlex.join(call) in printed for call in cloud.calls() if call[4] in ("create", "scp"))
    status = [line.split() for line in cloud.run("status", *POD).splitlines()]
    kinds = {"pod": "v5p-8", FIRST: "v5p-16", SECOND: "v5p-16"}
    assert status == [[name, "1", "x", kind, "ACTIVE", "running"] for name, kind in kinds.items()]
    assert f"hello from {FIRST}" in cloud.run("logs", FIRST, POD[1], "--no-follow")

    trainer = load_config("dapo", arguments(cloud, "pod")[4:])
    assert (trainer.rollout.engine, trainer.rollout.urls_file) == ("sglang", "gs://bucket/run/servers/*.txt")
    assert (trainer.mesh, trainer.hosts.coordinator) == (MeshConfig(context=2), "")
    assert arguments(cloud, SECOND) == arguments(cloud, SECOND, host=1)
    serve, overrides = cli._parser().parse_known_args(arguments(cloud, SECOND)[3:])
    assert (serve.host, serve.port, serve.list) == ("127.0.0.1", 30000, f"gs://bucket/run/servers/{SECOND}.txt")
    server = load_config(serve.config, overrides)
    assert (server.mesh, server.rollout.shard_weights) == (MeshConfig(tensor=4), False)
    trainer.hosts.coordinator = "auto"
    assert server == server_config(trainer, MeshConfig(tensor=4)), "as `jaxrl plan` has it"

    preempt(cloud, FIRST)
    wait_for_starts(cloud, launch, {"pod": 1, FIRST: 2, SECOND: 1})
    with cloud.scene() as scene:
        assert scene["removed"].count(f"gs://bucket/run/servers/{FIRST}.txt") == 2, "before each request"
        scene["fates"][SECOND] = [["WAITING_FOR_RESOURCES"]]
    preempt(cloud, "pod")
    preempt(cloud, SECOND)
    wait_for_starts(cloud, launch, {"pod": 2, FIRST: 2, SECOND: 1})
    cloud.wait_until(lambda: f"{SECOND} is WAITING" in launch.log.read_text(), launch)
    with cloud.scene() as scene:  # The run ends while a slice cannot be deleted.
        scene["requests"][SECOND]["states"] = ["PROVISIONING"]
    (cloud.folder / "pod.exit").write_text("0")
    cloud.wait_until(lambda: requests(cloud) == [SECOND], launch)
    with cloud.scene() as scene:
        scene["requests"][SECOND]["states"] = ["ACTIVE"]
    output = cloud.finish(launch)
    assert not requests(cloud) and not gcloud.trainers(cloud.folder)

    ((admin_key, api_key),) = {tuple(keys) for name in ("pod", FIRST, SECOND) for keys in starts(cloud, name)}
    public = output + json.dumps([cloud.calls(), arguments(cloud, "pod"), arguments(cloud, FIRST)])
    assert len(admin_key) == len(api_key) == 48 and admin_key not in public and api_key not in public
    kept = {file.name: file.stat().st_mode & 0o077 for file in cloud.folder.glob(".cache/jaxrl/tpu/*/*")}
    assert kept.keys() == {"lock", "key"} and kept["key"] == 0


def test_a_second_launcher_keeps_the_key_and_may_resize_the_fleet_and_a_stop_deletes_all(cloud, pair):
    first = cloud.start(*pair, "--fleet-slices=2")
    wait_for_starts(cloud, first, {"pod": 1, FIRST: 1, SECOND: 1})
    cloud.wait_until(lambda: first.log.read_text().count("hello") == 3, first)
    first.send_signal(signal.SIGTERM)
    cloud.finish(first, 130)

    assert "other flags" in cloud.run(*pair, "--config.steps=3", code=1)
    assert "another key" in cloud.run(*pair, code=1, JAXRL_SGLANG_ADMIN_KEY="not the same")
    assert f"{FIRST} exists, as 1 x v5p-8" in cloud.run(*pair, "--fleet=v5p-16", code=1)
    assert requests(cloud) == ["pod", FIRST, SECOND] and len(gcloud.trainers(cloud.folder)) == 3

    second = cloud.start(*pair, "--fleet-mesh=tensor=2")
    wait_for_starts(cloud, second, {"pod": 1, FIRST: 2})
    assert starts(cloud, FIRST)[1][0] == starts(cloud, "pod")[0][0] and requests(cloud) == ["pod", FIRST]
    cloud.run("stop", *POD)
    assert "saved" in cloud.finish(second, 143) and not requests(cloud)


def test_a_trainer_without_servers_waits_for_one_and_stops_when_all_are_given_up(cloud, pair):
    with cloud.scene() as scene:
        scene["fates"][FIRST] = [["WAITING_FOR_RESOURCES"]]
    (cloud.folder / f"{SECOND}.broken").touch()
    (cloud.folder / "pod.exit").write_text("1")  # as after sglang.patience
    launch = cloud.start(*pair, "--fleet-slices=2", "--restarts=0")
    cloud.wait_until(lambda: "Waiting for one" in launch.log.read_text() and requests(cloud) == ["pod", FIRST], launch)
    with cloud.scene() as scene:
        scene["requests"][FIRST]["states"] = ["ACTIVE"]
    wait_for_starts(cloud, launch, {"pod": 2, FIRST: 1})

    (cloud.folder / f"{FIRST}.exit").write_text("0")  # A server never finishes.
    output = cloud.finish(launch, 1)
    assert f"Going on without {SECOND}. The server exited with 3" in output and "Error: No server is left" in output
    assert cloud.run("status", *POD).split() == ["pod", "1", "x", "v5p-8", "ACTIVE", "stopped"]


def test_a_trainer_that_is_given_up_takes_its_fleet_with_it_unless_that_is_kept(cloud, pair):
    with cloud.scene() as scene:
        scene["fates"]["pod"] = [["WAITING_FOR_RESOURCES"] * 3 + ["FAILED"], ["ACTIVE"]]
    assert "The request for pod failed" in cloud.run(*pair, "--restarts=0", code=1)
    assert requests(cloud) == ["pod"] and len(cloud.calls("create")) == 2

    (cloud.folder / "pod.exit").write_text("0")
    output = cloud.run(*pair, "--keep", "--config.rollout.max_staleness=0")
    assert "will take turns" in output and "billed until" in output and requests(cloud) == ["pod", FIRST]
    with cloud.scene() as scene:
        scene["requests"]["pod-fleet-x"] = scene["requests"][FIRST]
    cloud.run("delete", *POD)
    assert requests(cloud) == ["pod-fleet-x"] and "There is no pod" in cloud.run("delete", *POD, code=1)


def test_a_trainer_that_is_still_in_the_queue_leaves_it_when_no_server_is_left(cloud, pair):
    with cloud.scene() as scene:
        scene["fates"]["pod"] = [["WAITING_FOR_RESOURCES"]]
    (cloud.folder / f"{FIRST}.broken").touch()
    assert "pod has left the queue" in cloud.run(*pair, "--restarts=0", code=1)
    assert not requests(cloud)


def test_gke_refuses_a_fleet(cloud):
    output = cloud.run("gke", "pod", "--image=image", "--hardware=v6e-16", "--fleet=v6e-8", *JOB, code=1)
    assert "--fleet is not offered on GKE" in output and not list(cloud.project.iterdir())

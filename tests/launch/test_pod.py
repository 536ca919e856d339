"""`tpu/launch run` through queueing, preemption and resume: two real trainers, with a run folder in a bucket."""

import json
import os
import shutil
import socket
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests import tiny_runs
from tests.launch import gcloud

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="TPU hosts run Linux")]

AWKWARD = 'it\'s "$HOME"; `touch pwned` $(touch pwned) *'

# It needs all that is shipped: a neighbour, a requirement, the hook's work and a secret.
REWARD = """
import os, pathlib, time
import neighbour, required

def score(response, note):
    assert note == pathlib.Path("made-by-hook").read_text() and os.environ["HF_TOKEN"] == "hf_" + "a secret's value"
    while os.path.exists(os.environ["GATE"]) and response.row["question"] in neighbour.STEP_3:
        time.sleep(0.1)
    return required.share_of_digits(response.text)
"""


def write_project(folder, model):
    shutil.copytree(model, folder / "model")
    rows = [{"question": f"{i}+{i}", "answer": 2 * i} for i in range(16)]
    (folder / "my data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    (folder / "neighbour.py").write_text(f"STEP_3 = {[row['question'] for row in rows[8:12]]}")
    (folder / "note").write_text(AWKWARD)
    (folder / "setup.sh").write_text("python -c 'import required'\ncp note made-by-hook\n")
    (folder / "requirements.txt").write_text("--no-index\n./required-1-py3-none-any.whl\n")
    with zipfile.ZipFile(folder / "required-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("required.py", "def share_of_digits(text): return sum(map(str.isdigit, text)) / 8")
        wheel.writestr("required-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: required\nVersion: 1\n")
        wheel.writestr("required-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("required-1.dist-info/RECORD", "")


def make_python(folder):
    """It has our dependencies, but not jaxrl, and takes the user's requirements itself."""
    venv.create(folder, clear=True, symlinks=True)
    paths = [str(tiny_runs.ROOT / "tests" / "startup"), sysconfig.get_path("purelib")]
    (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text("\n".join(paths))
    return folder / "bin" / "python"


def test_a_spot_pod_queues_is_preempted_and_resumes_with_no_local_state(cloud, bucket, tiny_folder, tmp_path):
    write_project(cloud.project, tiny_folder)
    python, gate = make_python(tmp_path / "python"), tmp_path / "gate"
    gate.touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inherited = ("XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR", "TPU_SKIP_MDS_QUERY", "WANDB_MODE")
    with cloud.scene() as scene:
        queue = ["CREATING", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]
        scene["fates"]["pod"] = [queue, queue]
        scene["environment"] |= bucket.environment(tmp_path / "none") | {k: os.environ.get(k, "") for k in inherited}
        del scene["environment"]["JAX_COMPILATION_CACHE_DIR"]  # so that it is kept in the bucket too
        scene["environment"] |= {
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        # JAX then finds the hosts as it does on a pod, but computes on the CPU.
        scene["environment"] |= {"JAX_FORCE_TPU_INIT": "1", "JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_PORT": str(port)}
    settings = {
        "steps": 4,
        "model.path": "model",
        "data.train": "my data.jsonl",
        "data.eval": "",
        "data.shuffle": False,
        "reward.name": "reward.py:score",
        "reward.args": json.dumps({"note": AWKWARD}),
        "reward.timeout": 400,
        "algorithm.dynamic_sampling": False,
        "checkpoint.every": 1,
        "checkpoint.keep": 2,
    }
    launch = cloud.start(
        *("run", "pod", "--zone=us-east5-a", "--hardware=v5p-16", "--spot", "--poll=0.4", "--restarts=0"),
        *(f"--python={python}", "--requirements=requirements.txt", "--setup=setup.sh", "--env=GATE"),
        *("--ship=note", "--ship=required-1-py3-none-any.whl"),
        *tiny_runs.flags("", tmp_path, "gs://bucket/runs/a", **settings),
        HF_TOKEN="hf_a secret's value",
        GATE=str(gate),
    )

    cloud.wait_until(lambda: "2/commit_success.txt" in bucket.files("runs/a/checkpoints/"), launch)
    cloud.wait_until(lambda: bucket.files("runs/a/")["metrics.jsonl"].count(b"\n") == 3, launch)
    before = bucket.files("runs/a/")
    assert len(gcloud.trainers(tmp_path)) == 2 and ".lock" in before
    (cloud.project / "reward.py").write_text("an edit that the next pod must not get")
    with cloud.scene() as scene:  # with no notice
        scene["requests"]["pod"]["states"] = ["SUSPENDING", "SUSPENDING", "SUSPENDING", "SUSPENDED"]
        gcloud.destroy_hosts(tmp_path, "pod")
        make_python(tmp_path / "python")
        gate.unlink()
        # What a kill in the middle of a later step would have left, some minutes ago.
        bucket.put("runs/a/checkpoints/3/_CHECKPOINT_METADATA", b"{}")
        bucket.put("runs/a/checkpoints/3/params/half-written", b"")
        bucket.put("runs/a/metrics.jsonl", before["metrics.jsonl"] + b'{"step": 3, "lost": true}\n')
        bucket.put("runs/a/trajectories/step_000009.jsonl", b"{}\n")
        bucket.put("runs/a/.lock", json.dumps(json.loads(before[".lock"]) | {"renewed": 0}).encode())
    output = cloud.finish(launch)

    events = ["WAITING_FOR_RESOURCES", "PROVISIONING", "was preempted", "WAITING_FOR", "after step 2 of 4", "Deleting"]
    rest = output
    for event in events:
        assert event in rest, output
        rest = rest.partition(event)[2]
    changes = [call[4] for call in cloud.calls() if call[4] in ("create", "scp", "delete")]
    assert changes == ["create", "scp", "delete"] * 2
    assert "secret" not in output + json.dumps(cloud.calls()) and not list(tmp_path.rglob("pwned"))

    run = bucket.files("runs/a/")
    lines = [json.loads(line) for line in run["metrics.jsonl"].splitlines()]
    assert run["metrics.jsonl"].startswith(before["metrics.jsonl"]) and [x["step"] for x in lines] == [0, 1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["reward/errors"] == 0 for line in lines[1:])
    records = [
        json.loads(x) for name in sorted(run) if name.startswith("trajectories/") for x in run[name].splitlines()
    ]
    assert [record["draw"] for record in records] == [draw for draw in range(16) for _ in range(8)]
    assert {name.split("/")[1] for name in run if name.startswith("checkpoints/")} == {"3", "4"}
    assert any(name.startswith("checkpoints/4/params/ocdbt.process_1/") for name in run)
    assert any(name.startswith("xla/") for name in run)
    assert not {".lock", "checkpoints/3/params/half-written"} & set(run)

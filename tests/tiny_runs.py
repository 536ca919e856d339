"""Whole runs of a tiny model, in this process or in one of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

ROOT = Path(__file__).resolve().parents[1]

REWARD = """
import os, time

def digits(response, scale=1.0):
    # Scoring takes an uneven time, which must not change any result.
    time.sleep(int.from_bytes(os.urandom(1)) / 255 * 0.01)
    if response.row["question"] == "7+7":
        raise ValueError("no sevens")
    share = sum(map(str.isdigit, response.text)) / len(response.tokens)
    return {"reward": scale * share, "correct": share > 0.2, "share": share}

def broken(response):
    return 1 / 0
"""


def write_task(folder):
    rows = [{"question": f"{i}+{i}" + " " * (i % 3 == 0) * i, "answer": 2 * i} for i in range(20)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "test.csv").write_text("question,answer\n" + "".join(f"{i}-1,{i - 1}\n" for i in range(8)))
    (folder / "reward.py").write_text(REWARD)
    return folder


def flags(model, task, run_dir, **changes):
    settings = {
        "run_dir": run_dir,
        "steps": 6,
        "model.path": model,
        "data.train": task / "train.jsonl",
        "data.eval": task / "test.csv",
        "reward.name": f"{task / 'reward.py'}:digits",
        "rollout.max_new_tokens": 8,
        "rollout.slots": 8,  # with more, decoding compiles for several widths
        "optimizer.learning_rate": 5e-3,
        "eval.every": 2,
        "eval.samples_per_prompt": 4,
        "checkpoint.every": 2,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
    return ["--config=dapo", *(f"--config.{key}={value}" for key, value in settings.items())]


def on_devices(count):
    """While this is entered, a run in this process finds only the first `count` devices."""
    devices = jax.devices()[:count]
    return mock.patch.object(jax, "devices", lambda *_: devices)


def python_path():
    """For a process that should import this checkout, wherever it starts."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def start(arguments, devices=1, cwd=ROOT):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": python_path()}
    command = [sys.executable, "-m", "jaxrl.main", *arguments]
    return subprocess.Popen(command, cwd=cwd, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process, code=0):
    try:
        errors = process.communicate(timeout=400)[1]
    finally:
        process.kill()
    assert process.returncode == code, errors
    assert "Traceback" not in errors, errors
    return errors


def wait_until(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def metrics(run_dir):
    """All that must repeat exactly."""
    return [
        {k: v for k, v in line.items() if not k.startswith(("time/", "memory/", "compiles"))}
        for line in lines(run_dir / "metrics.jsonl")
    ]


def arrays(run_dir, step, item="params"):
    with ocp.PyTreeCheckpointer() as reader:
        folder = run_dir / "checkpoints" / str(step) / item
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(folder).item_metadata.tree)
        return reader.restore(folder, restore_args=as_numpy)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

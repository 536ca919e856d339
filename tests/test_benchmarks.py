"""The benchmarks reach into the trainer, so a change there can break them. Their figures are not checked."""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import atari
from benchmarks.cpu import from_cpuinfo
from benchmarks.environments import Failed
from benchmarks.harness import Bench

# Each step writes its name to a shared file, and so does a child process for as long as it is let run.
SIDE = """
import subprocess, sys, time
from benchmarks import turns

def measure(name, file, steps):
    child = subprocess.Popen(["sh", "-c", 'while :; do printf "$0" >> "$1"; sleep 0.005; done', name, file])
    for step in range(steps):
        time.sleep(0.05)
        with open(file, "a") as stream:
            stream.write(name)
        turns.end_step({"number": step, "child": child.pid})
    child.kill()
    return {"name": name}
"""


def sides_of(tmp_path, **steps):
    (tmp_path / "side.py").write_text(SIDE)
    bench = Bench(argparse.Namespace(smoke=True, steps=2, only=None, verbose=False), tmp_path)
    arguments = [{"name": name, "file": str(tmp_path / "order"), "steps": count} for name, count in steps.items()]
    return bench, [bench.function(each["name"], "side", each, root=tmp_path) for each in arguments]


def test_sides_take_turns_and_neither_runs_nor_is_timed_in_the_others(tmp_path):
    bench, sides = sides_of(tmp_path, a=3, b=3)
    began = time.monotonic()
    a, b = bench.take_turns(sides, 3)
    assert a["steps"][-1]["since_launch"] + b["steps"][-1]["since_launch"] < time.monotonic() - began
    order = "".join(name for name, _ in itertools.groupby((tmp_path / "order").read_text()))
    assert order in ("ababab", "abababa", "abababab")  # each has a last turn in which to return
    assert [step["number"] for step in b["steps"]] == [0, 1, 2]
    assert (a["name"], b["name"]) == ("a", "b")


def test_cores_that_are_busier_than_a_side_keeps_them_give_a_warning(tmp_path, monkeypatch, capsys):
    for name, busy_seconds in (("alone", lambda: 0.0), ("crowded", lambda: 2 * time.monotonic())):
        monkeypatch.setattr("benchmarks.sides._busy_seconds", busy_seconds)
        bench, sides = sides_of(tmp_path, **{name: 1})
        bench.take_turns(sides, 1)
        assert ("other processes took" in capsys.readouterr().err) == (name == "crowded")


def test_a_side_that_ends_early_fails_the_row_and_leaves_no_stopped_process(tmp_path):
    bench, sides = sides_of(tmp_path, a=3, b=1)
    with pytest.raises(Failed, match="b ended before step 2"):
        bench.take_turns(sides, 3)
    child = json.loads(sides[0].steps_file.read_text().splitlines()[0])["child"]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(child).status() != psutil.STATUS_STOPPED


def test_the_atari_row_polls_memory_only_in_iterations_that_are_not_timed():
    watched = atari.Iterations(4)
    polled = []
    for _ in range(4):
        watched.peak_gib = 0
        watched.poll()
        polled.append(watched.peak_gib > 0)
        watched.end_one()
    assert polled == [True, False, False, True]


@pytest.mark.parametrize(
    ("line", "instructions"),
    [
        ("flags\t: avx avx2 avx512f avx512_vnni", "AVX-512, no BF16"),
        ("flags\t: avx avx2 avx512f avx512_bf16", "AVX-512, AVX512-BF16"),
        ("Features\t: fp asimd sve bf16", "SVE, BF16"),
    ],
)
def test_the_cpus_instructions_are_named(line, instructions):
    assert from_cpuinfo(f"processor\t: 0\n{line}\n").instructions == instructions


@pytest.mark.hub
@pytest.mark.slow
def test_the_host_padding_episodes_and_tools_rows_run_at_toy_sizes(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "host", "padding", "episodes", "tools", "--smoke", "--only=jaxrl"]
    done = subprocess.run(
        [*command, f"--json={tmp_path / 'found.json'}"], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    verdicts = [line.split("|")[-2].strip() for line in done.stdout.splitlines()[4:]]
    of_host = ["unmeasured", "", "smoke test"]  # Its target, like that of the episodes, is a ratio to a peer.
    assert verdicts == [*of_host, "smoke test", "unmeasured", "smoke test"]
    steps = json.loads((tmp_path / "found.json").read_text())["results"]["jaxrl: tool episodes"]["steps"]
    assert [step["step"] for step in steps] == [1, 2]

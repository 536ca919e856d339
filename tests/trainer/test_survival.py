"""Real processes, really killed."""

import json
import signal

import jax
import numpy as np
import pytest

from tests import forks, tiny_runs

pytestmark = pytest.mark.slow


@pytest.fixture
def fork():
    with forks.forking() as start:
        yield start


def test_a_run_killed_again_and_again_ends_as_if_it_never_was(fork, tiny_folder, task, tmp_path):
    """It is a mixture with a curriculum, which has the most to remember."""
    tasks = {"sums": {"weight": 2}, "differences": {"train": str(task / "test.csv"), "eval": "", "max_new_tokens": 6}}
    options = {"steps": 12, "algorithm__mini_batches": 2, "checkpoint__keep": 1, "tasks": json.dumps(tasks)}
    options |= {"curriculum__enabled": True, "curriculum__margin": 0.3}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    # Not a fork, so that it has other hashes and addresses than the killed runs.
    tiny_runs.finish(tiny_runs.start(tiny_runs.flags(tiny_folder, task, whole, **options)))

    def exists(pattern):
        return lambda: any(killed.glob(pattern))

    moments = [
        (signal.SIGKILL, exists("trajectories/step_000001.jsonl")),  # before any checkpoint
        (signal.SIGKILL, exists("checkpoints/4*")),  # while one is being written, or just after if the poll is late
        (signal.SIGKILL, exists("checkpoints/6")),  # as the one before is deleted
        (signal.SIGTERM, exists("trajectories/step_000009.jsonl")),
        (signal.SIGKILL, exists("trajectories/step_000012.jsonl")),  # before the last checkpoint and evaluation
    ]
    for number, moment in moments:
        process = fork(tiny_runs.flags(tiny_folder, task, killed, **options))
        tiny_runs.wait_until(moment, process)
        process.send_signal(number)
        errors = tiny_runs.finish(process, 143 if number == signal.SIGTERM else -9)
        if number == signal.SIGTERM:
            (saved,) = (path.name for path in (killed / "checkpoints").iterdir())
            assert f"Stopped after step {saved}." in errors and int(saved) >= 9
    tiny_runs.finish(fork(tiny_runs.flags(tiny_folder, task, killed, **options)))

    assert sum(line["curriculum/skipped"] for line in tiny_runs.metrics(whole)[7:]) > 0
    assert tiny_runs.metrics(killed) == tiny_runs.metrics(whole)
    for item in ("params", "adam"):
        jax.tree.map(
            np.testing.assert_array_equal, tiny_runs.arrays(killed, 12, item), tiny_runs.arrays(whole, 12, item)
        )
    for kind in ("trajectories", "evaluations"):
        assert [tiny_runs.lines(f) for f in sorted((killed / kind).glob("step*"))] == [
            tiny_runs.lines(f) for f in sorted((whole / kind).glob("step*"))
        ]

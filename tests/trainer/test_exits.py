"""Episodes that end the process, or keep it from stopping."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny_runs
from tests.stored import make

pytestmark = pytest.mark.slow

EPISODES = """
import ctypes, itertools, os

calls = itertools.count()

async def blocks_in_step_4(sampler, problem):
    if next(calls) == 8:
        os.system("touch blocked; while [ -e blocked ]; do sleep 0.1; done 2>&-")  # No signal interrupts this.
    return await sampler.generate(problem.tokens)

async def exits(sampler, problem):
    os._exit(0)
"""


@pytest.fixture
def sample(tmp_path):
    """The stored run, which has checkpoints of steps 1 and 2."""
    stored = Path(__file__).parents[1] / "stored" / "format_1"
    folder = shutil.copytree(stored, tmp_path / "sample", ignore=shutil.ignore_patterns("atari", "weights"))
    (folder / "episodes.py").write_text(EPISODES)
    return folder


def start(sample, episode):
    changes = {"steps": 9, "data__eval": "", "checkpoint__every": 0, "rollout__episode": f"episodes.py:{episode}"}
    return tiny_runs.start(make.command("grpo", make.LANGUAGE, **changes)[1:], cwd=sample)


def test_sigterm_saves_while_an_episode_blocks_the_loop(sample):
    process = start(sample, "blocks_in_step_4")
    try:
        tiny_runs.wait_until((sample / "blocked").exists, process)
        process.send_signal(signal.SIGTERM)
        process.wait(timeout=100)
    finally:
        (sample / "blocked").unlink(missing_ok=True)
    errors = tiny_runs.finish(process, 143)
    assert 'episodes.py", line 8, in blocks_in_step_4' in errors
    assert "Stopped after step 3." in errors
    assert tiny_runs.arrays(sample / "run", 3, "adam")["count"] == 3


def test_os_exit_in_an_episode_is_no_success(sample):
    assert "os._exit(0) ended the run early" in tiny_runs.finish(start(sample, "exits"), 1)


def test_a_crash_names_its_line_and_a_forked_child_may_still_succeed():
    program = """
import ctypes, os
from jaxrl.trainer.exits import reporting_sudden_exits
with reporting_sudden_exits():
    if not os.fork():
        os._exit(0)
    assert os.wait()[1] == 0
    ctypes.string_at(0)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tiny_runs.ROOT, capture_output=True, text=True)
    assert result.returncode == -signal.SIGSEGV
    assert "Segmentation fault" in result.stderr and "line 8" in result.stderr

"""The benchmarks reach into the trainer, so a change there can break them. Their figures are not checked."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.hub
@pytest.mark.slow
def test_the_host_padding_long_and_tools_rows_run_at_toy_sizes(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "host", "padding", "long", "tools", "--smoke", "--only=jaxrl"]
    done = subprocess.run(
        [*command, f"--json={tmp_path / 'found.json'}"], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    verdicts = [line.split("|")[-2].strip() for line in done.stdout.splitlines()[2:]]
    assert verdicts == ["smoke test"] * 3 + ["unmeasured", "smoke test"]
    steps = json.loads((tmp_path / "found.json").read_text())["results"]["jaxrl: long responses"]["steps"]
    assert [step["step"] for step in steps] == [1, 2]

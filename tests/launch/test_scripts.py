import shutil
import subprocess

import pytest

from tests.tiny_runs import ROOT


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shell_scripts_pass_shellcheck():
    files = [file for folder in ("scripts", "tpu", "gpu", ".ci", "tests/launch") for file in (ROOT / folder).iterdir()]
    scripts = [file for file in files if file.is_file() and file.read_bytes().startswith(b"#!/usr/bin/env bash")]
    assert {ROOT / "tpu/worker.sh", ROOT / "gpu/job.sbatch"} < set(scripts)
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

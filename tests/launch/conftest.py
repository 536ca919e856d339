import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.launch import bucket as buckets
from tests.launch import gcloud
from tests.tiny_runs import ROOT


@pytest.fixture
def bucket():
    with buckets.serving() as server:
        yield server


class Cloud:
    """Runs the launcher in a project's folder, with the stand-in as the only gcloud that it can find."""

    def __init__(self, folder):
        self.folder, self.project, self.started = folder, folder / "my project", []
        self.project.mkdir()
        stand_in = folder / "bin" / "gcloud"
        stand_in.parent.mkdir()
        stand_in.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{gcloud.__file__}" "$@"\n')
        stand_in.chmod(0o755)
        # A fleet's server listens at its host's first address.
        (hostname := stand_in.with_name("hostname")).write_text("#!/bin/sh\necho 127.0.0.1 127.0.0.9\n")
        hostname.chmod(0o755)
        self.environment = {
            "PATH": f"{stand_in.parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "CLOUD": str(folder),
        }
        scene = {"requests": {}, "fates": {}, "calls": [], "environment": {"PATH": self.environment["PATH"]}}
        (folder / "cloud.json").write_text(json.dumps(scene))

    def scene(self):
        return gcloud.scene(self.folder)

    def calls(self, verb=None):
        with self.scene() as scene:
            return [call for call in scene["calls"] if verb in (None, call[4])]

    def start(self, *arguments, **variables):
        with open(log := self.folder / f"launch-{len(self.started)}.log", "w") as file:
            command = [sys.executable, "-m", "tpu.cli", *arguments]
            environment = self.environment | variables
            options = {"stdout": file, "stderr": file, "start_new_session": True}
            process = subprocess.Popen(command, cwd=self.project, env=environment, **options)
        process.log = log
        self.started.append(process)
        return process

    def finish(self, process, code=0):
        process.wait(400)
        output = process.log.read_text()
        assert process.returncode == code and "Traceback" not in output, output
        return output

    def run(self, *arguments, code=0, **variables):
        return self.finish(self.start(*arguments, **variables), code)

    def wait_until(self, condition, process):
        deadline = time.monotonic() + 400
        while not condition():
            assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
            time.sleep(0.05)


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    for process in cloud.started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any gcloud that it left
    gcloud.kill_trainers(tmp_path)

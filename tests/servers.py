"""Starts `jaxrl fleet` or `jaxrl serve` in a process of its own, and calls its routes."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import tiny_runs

KEY = "k3y-that-no-log-may-hold"
COMMAND = [sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())"]


@dataclass
class Served:
    model: Path
    url: str
    log: Path
    process: psutil.Popen

    def get(self, route):
        """Returns the status and the body."""
        try:
            with urllib.request.urlopen(f"{self.url}/{route}", timeout=120) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def post(self, route, body, key=KEY):
        """Returns the status and the answer."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{self.url}/{route}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                return response.status, json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)


def start(arguments, log, **variables):
    with log.open("w") as errors:
        environment = os.environ | variables
        return psutil.Popen(
            [*COMMAND, *arguments],
            cwd=tiny_runs.ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )


@contextmanager
def running(model, arguments, ready="Serving", folder=None, **variables):
    """Yields the server once its log says `ready`. Its log and its list go into `folder`, or beside the model."""
    folder = folder or model.parent
    log = folder / "fleet.log"
    listed = folder / "servers" / "node.txt"
    process = start([*arguments, f"--list={listed}"], log, **variables)
    try:
        url = next((line.strip() for line in process.stdout if line.startswith("http")), "")  # Gloo prints too
        assert url, log.read_text()
        tiny_runs.wait_until(lambda: ready in log.read_text() and listed.exists(), process)
        assert listed.read_text() == f"{url}\n"
        yield Served(model, url, log, process)
    finally:
        was_running = process.poll() is None
        if was_running:
            process.terminate()
        process.wait(60)
    assert not (was_running and listed.exists())

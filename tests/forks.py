"""Processes that start in an instant, as forks of one that has imported all that a run needs and has computed nothing.

For tests that start many. Use `tiny_runs.start` where the test is about start-up, imports or the environment.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[1]


class Fork:
    """Has the methods of `subprocess.Popen` that `tiny_runs` calls."""

    def __init__(self, parent, folder, arguments, devices):
        self._parent = parent
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._polled = 0.0
        self.returncode = None
        self.pid = self._ask("fork", str(self._folder), list(map(str, arguments)), devices)

    def poll(self):
        # Some callers ask every few milliseconds, which would take much of a core.
        if self.returncode is None and time.monotonic() > self._polled + 0.05:
            self._polled = time.monotonic()
            self.returncode = self._ask("poll", self.pid)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=400):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, (self._folder / "stderr").read_text()
            time.sleep(0.05)
        return (self._folder / "stdout").read_text(), (self._folder / "stderr").read_text()

    def _ask(self, *request):
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        return json.loads(self._parent.stdout.readline())


@contextmanager
def forking():
    """Yields `start(arguments, devices=1, script=None)`, which runs `jaxrl.main` or else the script."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as parent,
    ):
        try:
            yield lambda arguments, devices=1, script=None: Fork(
                parent, folder, [script or ROOT / "jaxrl" / "main.py", *arguments], devices
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def _serve():
    """Answers requests. It returns only in a new fork, with what that is to run."""
    for line in sys.stdin:
        verb, *details = json.loads(line)
        if verb == "poll":
            pid, status = os.waitpid(details[0], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif not (answer := os.fork()):
            return details
        print(json.dumps(answer), flush=True)
    sys.exit()


def _main():
    import jax
    from jax._src import compiler
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    import jaxrl.cli
    import jaxrl.trainer.startup  # noqa: F401

    # JAX lets only host 0 write the compile cache. On CPU the others have keys of their own, and would never find one.
    compiler.distributed = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))

    folder, arguments, devices = _serve()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    jax.config.update("jax_num_cpu_devices", devices)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _main()

"""The gcloud commands for a pod, which is a queued resource of one or more slices."""

import dataclasses
import json
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu.hardware import Slice

Command = list[str]

WORKER, BUNDLE, ENVIRONMENT = "jaxrl-worker.sh", "jaxrl-bundle.tar.gz", "jaxrl-environment"
ROUTES = {"external": [], "internal": ["--internal-ip"], "iap": ["--tunnel-through-iap"]}
# A preempted host closes no connection.
_KEEP_ALIVE = ("-oConnectTimeout=20", "-oServerAliveInterval=15", "-oServerAliveCountMax=4")
_BEYOND_ANY_LOG = 2**60
_REPORT = re.compile(rb"^jaxrl-report (\w+) (\w+)\.(\d+) (\d+)\n", re.MULTILINE)


class GcloudError(Exception):
    pass


@dataclass(frozen=True)
class Report:
    state: str  # running, stopped, gone, or the exit status
    job: str
    attempt: int
    log_size: int
    log: bytes

    @staticmethod
    def of(output: bytes) -> "Report":
        # gcloud succeeds with no output when it could reach no slice.
        if not (line := _REPORT.search(output)):
            raise GcloudError("host 0 did not answer")
        return Report(line[1].decode(), line[2].decode(), int(line[3]), int(line[4]), output[line.end() :])


@dataclass(frozen=True)
class Pod:
    name: str
    zone: str
    project: str
    route: str

    @property
    def billed(self) -> str:
        return f"{self.name} is billed until `tpu/launch delete {self.name} --zone={self.zone}`."

    def fleet_slice(self, number: int) -> "Pod":
        """One of the slices that sample for this pod."""
        return dataclasses.replace(self, name=f"{self.name}-fleet-{number}")

    def fleet_among(self, names: Iterable[str]) -> list["Pod"]:
        """Those of the named pods that sample for this one."""
        matches = [re.fullmatch(rf"{self.name}-fleet-(0|[1-9][0-9]*)", name) for name in names]
        return [self.fleet_slice(number) for number in sorted(int(match[1]) for match in matches if match)]

    def create(self, kind: Slice, slices: int, runtime: str, more: Sequence[str]) -> Command:
        nodes = [f"--node-count={slices}", f"--node-prefix={self.name}"] if slices > 1 else [f"--node-id={self.name}"]
        hardware = [f"--accelerator-type={kind.accelerator_type}", f"--runtime-version={runtime}"]
        return self._gcloud("queued-resources", "create", self.name, *nodes, *hardware, *more)

    def delete(self) -> Command:
        return self._gcloud("queued-resources", "delete", self.name, "--force")

    def list_requests(self) -> Command:
        return self._gcloud("queued-resources", "list", "--format=json")

    def list_slices(self) -> Command:
        return self._gcloud("tpu-vm", "list", "--format=json")

    def copy(self, folder: Path) -> Command:
        files = [str(folder / name) for name in (WORKER, BUNDLE, ENVIRONMENT)]
        flags = ["--node=all", "--worker=all", *ROUTES[self.route], *(f"--scp-flag={flag}" for flag in _KEEP_ALIVE)]
        return self._gcloud("queued-resources", "scp", *files, f"{self.name}:", *flags)

    def on_all(self, *arguments: str) -> Command:
        return self._ssh("all", "all", shlex.join(["bash", WORKER, *arguments]))

    def report(self, offset: int) -> Command:
        script = f"if test -f {WORKER}; then bash {WORKER} report {offset}; else echo jaxrl-report gone none.0 0; fi"
        return self._ssh("0", "0", script)

    def report_without_log(self) -> Command:
        return self.report(_BEYOND_ANY_LOG)

    def remove_file(self, url: str) -> Command:
        return ["gcloud", "storage", "rm", url, *self._project, "--quiet"]

    def tail(self, node: str, worker: str, lines: int, *, follow: bool = False) -> Command:
        return self._ssh(node, worker, f"hostname; tail -n {lines} {'-F ' * follow}jaxrl-pod/log")

    def _ssh(self, node: str, worker: str, script: str) -> Command:
        flags = [f"--node={node}", f"--worker={worker}", *ROUTES[self.route]]
        flags += [f"--ssh-flag={flag}" for flag in _KEEP_ALIVE]
        return self._gcloud("queued-resources", "ssh", self.name, *flags, f"--command={script}")

    def _gcloud(self, *arguments: str) -> Command:
        return ["gcloud", "compute", "tpus", *arguments, f"--zone={self.zone}", *self._project, "--quiet"]

    @property
    def _project(self) -> list[str]:
        return [f"--project={self.project}"] if self.project else []


def run(command: Command) -> None:
    """Shows gcloud's own output."""
    if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise GcloudError(f"`{' '.join(command[:5])}` exited with {status}")


def output(command: Command) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        errors = done.stderr.decode(errors="replace")
        raise GcloudError(" ".join(errors[max(0, errors.rfind("ERROR: ")) :].split())[-400:])
    return done.stdout


def listed(command: Command) -> dict[str, Any]:
    return {entry["name"].rpartition("/")[2]: entry for entry in json.loads(output(command))}

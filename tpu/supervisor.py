"""Keeps a run going until it finishes: queues for a pod, starts the trainer, and does both again when it must."""

import hashlib
import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.exit_status import HOST_MISSING
from tpu.deletion import delete_all
from tpu.hardware import Slice
from tpu.pod import Command, GcloudError, Pod, Report, listed, output, run

_ENDED = ("SUSPENDING", "SUSPENDED", "FAILED")
# States of one slice. It can be in any of them while its request still reads ACTIVE.
_LOST = {"PREEMPTED", "TERMINATED"}
_COMING_BACK = {"CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING"}
_HEALTHY = 3600.0  # seconds of training, after which earlier failures no longer count


class GaveUp(UserError):
    """Nothing runs on the pod, and nothing more will be tried."""


class Cancelled(Exception):
    """Another thread has ended this supervisor."""


def say(message: str) -> None:
    sys.stderr.write(f"[{time.strftime('%H:%M:%S')}] {message}\n")  # in one piece, since threads share the stream
    sys.stderr.flush()


@dataclass(kw_only=True)
class Supervisor:
    program: ClassVar[str] = "trainer"

    pod: Pod
    kind: Slice
    slices: int
    create: Command
    staged: Path  # the files for the hosts
    flags: list[str]
    durable: bool  # whether the run folder outlives the pod
    keep: bool
    restarts: int
    poll: float
    patience: float
    key: str = field(default="", repr=False)  # that the trainer and its fleet share
    lacks_servers: Callable[[], bool] = lambda: False
    is_running: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    def commands(self) -> list[Command]:
        """Those of a run with no mishap."""
        end = [self.pod.delete()] if self.durable and not self.keep else []
        return [self.pod.list_requests(), self.create, self.pod.report(0), *self._start_commands(1), *end]

    def run(self) -> None:
        requests = listed(self.pod.list_requests())
        if fleet := self.pod.fleet_among(requests):
            names = ", ".join(pod.name for pod in fleet)
            raise UserError(f"{self.pod.name} has a fleet ({names}). Give --fleet again, or delete them all first.")
        request = requests.get(self.pod.name)
        self.check_hardware(request)
        self.follow(request)
        if self.durable and not self.keep:
            say(f"The run has finished. Deleting {self.pod.name}.")
            delete_all([self.pod], self.poll)
        else:
            say(f"The run has finished. {self.pod.billed}")

    def follow(self, request: dict[str, Any] | None) -> None:
        """Returns when the run has finished. `request` is the one of this name that exists already."""
        if not _is_live(request):
            if request:
                run(self.pod.delete())
            self._forget_hosts()
            say(f"Asking for {self.slices} x {self.kind.accelerator_type} in {self.pod.zone}, as {self.pod.name}.")
            run(self.create)
        self._queue()
        while not self._follow_host():
            self.is_running = False
            if not self.durable:
                raise UserError(f"{self.pod.name} is lost, and the run folder with it. Use a gs:// run_dir.")
            say(f"{self.pod.name} was preempted. Asking for another, on which the {self.program} will carry on.")
            self._replace()
            self._queue()

    def check_hardware(self, request: dict[str, Any] | None) -> None:
        """Refuses a pod of this name that has other slices."""
        if not request or not _is_live(request):
            return
        found = [spec["node"].get("acceleratorType") for spec in request["tpu"]["nodeSpec"]]
        if set(found) != {self.kind.accelerator_type} or len(found) != self.slices:
            raise UserError(f"{self.pod.name} exists, as {len(found)} x {found[0]}. Delete it, or choose another name.")

    def check_job(self, request: dict[str, Any] | None) -> None:
        """Refuses a pod that is at work on another run."""
        if request and request["state"]["state"] == "ACTIVE":
            with suppress(GcloudError):  # `follow` deals with a pod that does not answer.
                report = Report.of(output(self.pod.report_without_log()))
                if report.state == "running" and report.job != self._job:
                    self._meet_other_job(report)

    @property
    def _job(self) -> str:
        identity = [*self.flags, self.key] if self.key else self.flags
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]

    # What a fleet's server does differently

    def _has_finished(self, report: Report) -> bool:
        return report.state == "0"

    def _meet_other_job(self, report: Report) -> int:
        """Deals with a job that was started with other flags. Returns the attempt that replaces it."""
        differences = "other flags or another key" if self.key else "other flags"
        raise UserError(f"{self.pod.name} is training with {differences}. `tpu/launch stop` ends that run.")

    def _show(self, log: bytes) -> None:
        sys.stdout.buffer.write(log)
        sys.stdout.flush()

    def _forget_hosts(self) -> None:
        """Called before new hosts are asked for."""

    # Requests and hosts

    def _wait(self) -> None:
        if self.cancelled.wait(self.poll):
            raise Cancelled

    def _request(self) -> dict[str, Any] | None:
        """Outlasts a lost network or login on this machine, since the pod carries on."""
        while True:
            try:
                return listed(self.pod.list_requests()).get(self.pod.name)
            except GcloudError as error:
                say(f"Cannot ask about {self.pod.name}, and will try again: {error}")
                self._wait()

    def _state(self) -> dict[str, Any]:
        state = request["state"] if (request := self._request()) else {"state": "DELETING"}
        if state["state"] == "DELETING" or (state["state"] in _ENDED[:2] and state.get("stateInitiator") == "USER"):
            raise Stopped(f"{self.pod.name} was deleted. Run the same command to resume on a new pod.")
        return state

    def _queue(self) -> None:
        shown, failures = None, 0
        while (state := self._state())["state"] != "ACTIVE":
            if state["state"] != shown:
                say(f"{self.pod.name} is {(shown := state['state'])}.")
            if shown == "FAILED" and (failures := failures + 1) > self.restarts:
                cause = state.get("failedData", {}).get("error", {}).get("message", "no reason was given")
                raise GaveUp(f"The request for {self.pod.name} failed: {' '.join(cause.split())}")
            if shown in _ENDED:
                self._replace()
            self._wait()

    def _replace(self) -> None:
        """A request that has ended is never filled again, and holds its name and quota until it is deleted."""
        while self._state()["state"] == "SUSPENDING":
            self._wait()
        self._insist(self.pod.delete(), exists=False)
        self._forget_hosts()
        self._insist(self.create, exists=True)

    def _insist(self, command: Command, *, exists: bool) -> None:
        for left in range(self.restarts, -1, -1):
            try:
                return run(command)
            except GcloudError:
                self._wait()
                if bool(self._request()) == exists:  # only the answer was lost
                    return
                if not left:
                    raise

    def _follow_host(self) -> bool:
        """Follows host 0, which ends when any host does. Returns False if the pod is lost first."""
        offset, attempt, failures, troubled, heard = 0, 0, 0, False, time.monotonic()
        failed_at = heard
        is_excused = False  # whether the trainer's end has an outside cause, and so is no failure
        while self._state()["state"] == "ACTIVE":
            try:
                report = Report.of(output(self.pod.report(offset)))
            except GcloudError as error:
                self.is_running = False
                if (states := self._slice_states()) & _LOST:
                    return False
                if states & _COMING_BACK:
                    is_excused = True
                    heard = time.monotonic()
                if time.monotonic() - heard > self.patience:
                    raise UserError(f"Cannot reach {self.pod.name} ({error}). See --route. {self.pod.billed}") from None
                say(f"Cannot reach {self.pod.name}, and will try again: {error}")
                self._wait()
                continue
            self._show(report.log)
            offset, ours = report.log_size, (report.job, report.attempt) == (self._job, attempt)
            self.is_running = (report.state, report.job) == ("running", self._job)
            if self.is_running:
                attempt, troubled, is_excused = report.attempt, False, False
            elif report.state == "running":
                attempt = self._meet_other_job(report)
            elif not attempt:
                attempt = self._start(report.attempt + 1)
            elif ours and self._has_finished(report):
                return True
            elif ours and report.state == "stopped":
                raise Stopped(f"The run was stopped. Run the same command to resume. {self.pod.billed}", 143)
            elif not troubled:
                troubled = True  # look once more: a preemption or a stop may reach the trainer before it shows
            elif (states := self._slice_states()) & _LOST:
                return False
            elif states & _COMING_BACK:
                if not is_excused:
                    say(f"A slice of {self.pod.name} is {min(states & _COMING_BACK)}. Waiting for it.")
                is_excused = True
            elif ours and self.lacks_servers():
                if not is_excused:
                    say("The trainer has ended while no server is up. Waiting for one.")
                is_excused = True
            else:
                if not is_excused:
                    failures, failed_at = 1 + failures * (heard - failed_at < _HEALTHY), heard
                    self._report_failure(report.state if ours else "", failures)
                attempt, troubled, is_excused = self._start(report.attempt + 1), False, False
            heard = time.monotonic()
            self._wait()
        return False

    def _start_commands(self, attempt: int) -> list[Command]:
        start = self.pod.on_all("start", f"{self._job}.{attempt}", *self.flags)
        return [self.pod.copy(self.staged), self.pod.on_all("install"), start]

    def _start(self, attempt: int) -> int:
        """No host starts until all have installed. A failure shows in the next report."""
        say(f"Shipping the files, installing and starting on every host of {self.pod.name}.")
        try:
            for command in self._start_commands(attempt):
                run(command)
        except GcloudError as error:
            say(f"{error}.")
        return attempt

    def _report_failure(self, state: str, failures: int) -> None:
        causes = {
            "": "The hosts could not be set up",
            "gone": f"The {self.program} has gone, as after a reboot",
            str(HOST_MISSING): "A host has gone or never joined, though no slice was preempted",
        }
        cause = causes.get(state, f"The {self.program} exited with {state}")
        if failures <= self.restarts:
            return say(f"{cause}. Restart {failures} of {self.restarts} on {self.pod.name}.")
        if state:
            with suppress(GcloudError):
                run(self.pod.tail("all", "all", 5))
        raise GaveUp(f"{cause}, and no restarts are left. The cause is above. {self.pod.billed}")

    def _slice_states(self) -> set[str]:
        names = [self.pod.name] if self.slices == 1 else [f"{self.pod.name}-{i}" for i in range(self.slices)]
        try:
            found = listed(self.pod.list_slices())
        except GcloudError:
            return set()
        return {found.get(name, {}).get("state", "") for name in names}


def _is_live(request: dict[str, Any] | None) -> bool:
    return bool(request and request["state"]["state"] not in ("SUSPENDED", "FAILED"))

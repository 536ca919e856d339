"""Keeps a run going until it finishes: queues for a pod, starts the trainer, and does both again when it must."""

import hashlib
import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.exit_status import HOST_MISSING
from tpu.hardware import Slice
from tpu.pod import Command, GcloudError, Pod, Report, listed, output, run

_ENDED = ("SUSPENDING", "SUSPENDED", "FAILED")
# States of one slice. It can be in any of them while its request still reads ACTIVE.
_LOST = {"PREEMPTED", "TERMINATED"}
_COMING_BACK = {"CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING"}
_HEALTHY = 3600.0  # seconds of training, after which earlier failures no longer count


def say(message: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {message}", file=sys.stderr, flush=True)


@dataclass
class Supervisor:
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

    def commands(self) -> list[Command]:
        """Those of a run with no mishap."""
        end = [self.pod.delete()] if self.durable and not self.keep else []
        return [self.pod.list_requests(), self.create, self.pod.report(0), *self._start_commands(1), *end]

    def run(self) -> None:
        request = listed(self.pod.list_requests()).get(self.pod.name)
        if request and request["state"]["state"] not in ("SUSPENDED", "FAILED"):
            self._check_hardware(request)
        else:
            if request:
                run(self.pod.delete())
            say(f"Asking for {self.slices} x {self.kind.accelerator_type} in {self.pod.zone}.")
            run(self.create)
        self._queue()
        while not self._train():
            if not self.durable:
                raise UserError(f"{self.pod.name} is lost, and the run folder with it. Use a gs:// run_dir.")
            say(f"{self.pod.name} was preempted. Asking for another; the run resumes from its last checkpoint.")
            self._replace()
            self._queue()
        if self.durable and not self.keep:
            say(f"The run has finished. Deleting {self.pod.name}.")
            try:
                self._insist(self.pod.delete(), exists=False)
            except GcloudError as error:
                raise UserError(f"{error}. {self._billed}") from None
        else:
            say(f"The run has finished. {self._billed}")

    @property
    def _job(self) -> str:
        return hashlib.sha256(json.dumps(self.flags).encode()).hexdigest()[:12]

    @property
    def _billed(self) -> str:
        return f"{self.pod.name} is billed until `tpu/launch delete {self.pod.name} --zone={self.pod.zone}`."

    def _check_hardware(self, request: dict[str, Any]) -> None:
        found = [spec["node"].get("acceleratorType") for spec in request["tpu"]["nodeSpec"]]
        if set(found) != {self.kind.accelerator_type} or len(found) != self.slices:
            raise UserError(f"{self.pod.name} exists, as {len(found)} x {found[0]}. Delete it, or choose another name.")

    def _request(self) -> dict[str, Any] | None:
        """Outlasts a lost network or login on this machine, since the pod carries on."""
        while True:
            try:
                return listed(self.pod.list_requests()).get(self.pod.name)
            except GcloudError as error:
                say(f"Cannot ask about {self.pod.name}, and will try again: {error}")
                time.sleep(self.poll)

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
                raise UserError(f"The request for {self.pod.name} failed: {' '.join(cause.split())}")
            if shown in _ENDED:
                self._replace()
            time.sleep(self.poll)

    def _replace(self) -> None:
        """A request that has ended is never filled again, and holds its name and quota until it is deleted."""
        while self._state()["state"] == "SUSPENDING":
            time.sleep(self.poll)
        self._insist(self.pod.delete(), exists=False)
        self._insist(self.create, exists=True)

    def _insist(self, command: Command, *, exists: bool) -> None:
        for left in range(self.restarts, -1, -1):
            try:
                return run(command)
            except GcloudError:
                time.sleep(self.poll)
                if bool(self._request()) == exists:  # only the answer was lost
                    return
                if not left:
                    raise

    def _train(self) -> bool:
        """Follows host 0, which ends when any host does. Returns False if the pod is lost first."""
        offset, attempt, failures, troubled, heard = 0, 0, 0, False, time.monotonic()
        failed_at = heard
        was_repaired = False  # since the trainer was last seen running; its end is then no failure
        while self._state()["state"] == "ACTIVE":
            try:
                report = Report.of(output(self.pod.report(offset)))
            except GcloudError as error:
                if (states := self._slice_states()) & _LOST:
                    return False
                if states & _COMING_BACK:
                    was_repaired = True
                    heard = time.monotonic()
                if time.monotonic() - heard > self.patience:
                    raise UserError(f"Cannot reach {self.pod.name} ({error}). See --route. {self._billed}") from None
                say(f"Cannot reach {self.pod.name}, and will try again: {error}")
                time.sleep(self.poll)
                continue
            sys.stdout.buffer.write(report.log)
            sys.stdout.flush()
            offset, ours = report.log_size, (report.job, report.attempt) == (self._job, attempt)
            if report.state == "running":
                if report.job != self._job:
                    raise UserError(f"{self.pod.name} is training with other flags. `tpu/launch stop` ends that run.")
                attempt, troubled, was_repaired = report.attempt, False, False
            elif not attempt:
                attempt = self._start(report.attempt + 1)
            elif ours and report.state == "0":
                return True
            elif ours and report.state == "stopped":
                raise Stopped(f"The run was stopped. Run the same command to resume. {self._billed}", 143)
            elif not troubled:
                troubled = True  # look once more: a preemption or a stop may reach the trainer before it shows
            elif (states := self._slice_states()) & _LOST:
                return False
            elif states & _COMING_BACK:
                if not was_repaired:
                    say(f"A slice of {self.pod.name} is {min(states & _COMING_BACK)}. Waiting for it.")
                was_repaired = True
            else:
                if not was_repaired:
                    failures, failed_at = 1 + failures * (heard - failed_at < _HEALTHY), heard
                    self._report_failure(report.state if ours else "", failures)
                attempt, troubled, was_repaired = self._start(report.attempt + 1), False, False
            heard = time.monotonic()
            time.sleep(self.poll)
        return False

    def _start_commands(self, attempt: int) -> list[Command]:
        start = self.pod.on_all("start", f"{self._job}.{attempt}", *self.flags)
        return [self.pod.copy(self.staged), self.pod.on_all("install"), start]

    def _start(self, attempt: int) -> int:
        """No host starts until all have installed. A failure shows in the next report."""
        say("Shipping the files, installing and starting on every host.")
        try:
            for command in self._start_commands(attempt):
                run(command)
        except GcloudError as error:
            say(f"{error}.")
        return attempt

    def _report_failure(self, state: str, failures: int) -> None:
        causes = {
            "": "The hosts could not be set up",
            "gone": "The trainer has gone, as after a reboot",
            str(HOST_MISSING): "A host has gone or never joined, though no slice was preempted",
        }
        cause = causes.get(state, f"The trainer exited with {state}")
        if failures <= self.restarts:
            return say(f"{cause}. Restart {failures} of {self.restarts}.")
        if state:
            with suppress(GcloudError):
                run(self.pod.tail("all", "all", 5))
        raise UserError(f"{cause}, and no restarts are left. The cause is above. {self._billed}")

    def _slice_states(self) -> set[str]:
        names = [self.pod.name] if self.slices == 1 else [f"{self.pod.name}-{i}" for i in range(self.slices)]
        try:
            found = listed(self.pod.list_slices())
        except GcloudError:
            return set()
        return {found.get(name, {}).get("state", "") for name in names}

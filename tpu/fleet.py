"""Keeps a trainer's pod going together with the slices that sample for it. Each is a request of its own."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxrl.errors import Stopped, UserError
from tpu.deletion import delete_all
from tpu.pod import Command, GcloudError, Pod, Report, listed, output, run
from tpu.supervisor import Cancelled, GaveUp, Supervisor, say

PORT = 30000


def list_file(run_dir: str, name: str) -> str:
    """Where the server on the slice of this name keeps its URL."""
    return f"{run_dir.rstrip('/')}/servers/{name}.txt"


@dataclass(kw_only=True)
class Server(Supervisor):
    """Keeps `jaxrl serve` going on one slice. It holds nothing that a restart would lose."""

    program: ClassVar[str] = "server"
    run_dir: str

    def _has_finished(self, report: Report) -> bool:
        return False

    def _meet_other_job(self, report: Report) -> int:
        return self._start(report.attempt + 1)

    def _show(self, log: bytes) -> None:
        super()._show(b"".join(b"%s| %s\n" % (self.pod.name.encode(), line) for line in log.splitlines()))

    def _forget_hosts(self) -> None:
        _unlist(self.pod, self.run_dir)


class Pair:
    """The trainer's supervisor runs in the main thread, and each server's in one of its own."""

    def __init__(self, trainer: Supervisor, servers: Sequence[Server]) -> None:
        self._trainer = trainer
        self._servers = servers
        self._ends: list[Exception] = []  # of the servers that will not come back
        trainer.lacks_servers = lambda: not any(server.is_running for server in servers)

    def commands(self) -> list[Command]:
        """Those of a run with no mishap."""
        return [command for each in (self._trainer, *self._servers) for command in each.commands()]

    def run(self) -> None:
        trainer = self._trainer
        # A mistaken command must leave a pair that is at work alone.
        requests = listed(trainer.pod.list_requests())
        for each in (trainer, *self._servers):
            each.check_hardware(requests.get(each.pod.name))
        trainer.check_job(requests.get(trainer.pod.name))
        fleet = [server.pod for server in self._servers]
        if surplus := [pod for pod in trainer.pod.fleet_among(requests) if pod not in fleet]:
            self._delete(surplus)

        threads = [
            threading.Thread(target=self._serve, args=(server, requests.get(server.pod.name)), daemon=True)
            for server in self._servers
        ]
        for thread in threads:
            thread.start()
        try:
            self._train(requests.get(trainer.pod.name))
        except Stopped as stop:
            self._end(threads, [trainer.pod, *fleet])
            message = f"{trainer.pod.name} was stopped or deleted. Run the same command to resume."
            raise Stopped(message, stop.exit_code) from None
        except (GaveUp, GcloudError):
            self._end(threads, fleet)  # The trainer's pod stays, as it does without a fleet, to be looked into.
            raise
        except UserError as error:  # The run may well be going on.
            raise UserError(f"{error} Its fleet stays too, and is billed.") from None
        say("The run has finished.")
        self._end(threads, [trainer.pod, *fleet])

    def _train(self, request: dict[str, Any] | None) -> None:
        pod = self._trainer.pod
        try:
            self._trainer.follow(request)
        except Cancelled:
            request = listed(pod.list_requests()).get(pod.name)
            if not request:
                raise Stopped(f"{pod.name} was deleted.") from None
            if request["state"]["state"] != "ACTIVE":  # It would come hours later, and be billed with nothing to do.
                self._delete([pod])
                raise GaveUp(f"No server is left, so {pod.name} has left the queue. The cause is above.") from None
            with suppress(GcloudError):
                run(pod.on_all("stop"))
            raise GaveUp(f"No server is left, so the run was stopped. The cause is above. {pod.billed}") from None

    def _serve(self, server: Server, request: dict[str, Any] | None) -> None:
        """The run goes on without a server that is given up, for as long as it has another."""
        try:
            server.follow(request)
        except Cancelled:
            return
        except Exception as error:  # Whatever it is, the trainer must not wait for this server.
            server.is_running = False
            say(f"Going on without {server.pod.name}. {error}")
            try:
                if not server.keep:
                    self._delete([server.pod])
            except UserError as failure:
                print(f"Error: {failure}", file=sys.stderr)
            self._ends.append(error)
            if len(self._ends) == len(self._servers):
                self._trainer.cancelled.set()

    def _end(self, threads: Sequence[threading.Thread], pods: Sequence[Pod]) -> None:
        for server in self._servers:
            server.cancelled.set()
        for thread in threads:
            thread.join()  # It may be about to ask for a new slice.
        if self._trainer.keep:
            say(f"With its fleet, {self._trainer.pod.billed}")
        else:
            self._delete(pods)

    def _delete(self, pods: Sequence[Pod]) -> None:
        say(f"Deleting {', '.join(pod.name for pod in pods)}.")
        delete_all(pods, self._trainer.poll)
        for pod in pods:
            if pod != self._trainer.pod:
                _unlist(pod, self._servers[0].run_dir)


def _unlist(pod: Pod, run_dir: str) -> None:
    """A server that dies leaves its URL behind, and its address may go to another machine."""
    with suppress(GcloudError):  # Usually there is no such file.
        output(pod.remove_file(list_file(run_dir, pod.name)))

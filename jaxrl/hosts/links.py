"""What the hosts say to each other: commands, answers and heartbeats.

A collective waits for ever on a host that is gone, and cannot be interrupted. So the thread that listens also ends the
process, with a message that names the host at fault.
"""

import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Self

import jax
from jax._src.distributed import global_state

from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.channel import Channel
from jaxrl.hosts.exit_status import FAILED, HOST_MISSING
from jaxrl.hosts.liveness import TICK_SECONDS, Liveness
from jaxrl.hosts.remote import Command

_SECONDS_TO_END = 5
_SECONDS_TO_NOTICE = 2.5  # that a connection has closed


@dataclass(frozen=True)
class _Run:
    command: Command
    wants_result: bool


@dataclass(frozen=True)
class _Answer:
    result: object


@dataclass(frozen=True)
class _Heartbeat:
    machine: str
    stop_signal: int


@dataclass(frozen=True)
class _End:
    """Host 0 has left the run."""

    stop_signal: int
    stopped: tuple[str, int] | None  # the message and the exit code, if it ended early


@dataclass(frozen=True)
class _Abort:
    """Every process must exit at once."""

    message: str
    status: int


class Links:
    """Host 0's links to all other hosts, or another host's link to host 0. One host alone has none."""

    def __init__(self, timeout: float) -> None:
        self.stop_signal = 0
        self.has_work_to_save = False  # on host 0; until then, a stop signal to any host ends them all at once
        # Not `jax.process_index()`: a TPU pod numbers its hosts anew, and host 0 must be at the coordinator.
        self.index = global_state.process_id
        self._timeout = timeout
        self._peers = list(range(1, jax.process_count())) if self.index == 0 else [0]
        self._machines = {self.index: os.uname().nodename}
        self._liveness = Liveness(self._peers, timeout)
        self._inbox: queue.SimpleQueue[_Run | _End] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="jaxrl-hosts", daemon=True)
        self._all_joined = threading.Event()
        self._aborting = threading.Lock()
        self._is_ending = False  # from then on, a host may go
        self._is_closed = False

    def __enter__(self) -> Self:
        if self._peers:
            self.channel = Channel(self.index, len(self._peers), self._timeout)
            self._listener.start()
            self._all_joined.wait()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._peers:
            return
        if error and not isinstance(error, Stopped):
            if not isinstance(error, UserError):
                time.sleep(_SECONDS_TO_NOTICE)  # if a collective failed because a host died, that is the message
                traceback.print_exception(error)
            self._abort(f"{self._name(self.index)} failed: {error}")
        if self.index == 0:
            self.end(error if isinstance(error, Stopped) else None)
        self._is_closed = True
        self._listener.join()
        self.channel.close()

    def request_stop(self, signal_number: int) -> None:
        """Sets `stop_signal`, which heartbeats carry to the other hosts."""
        self.stop_signal = self.stop_signal or signal_number

    def run_everywhere(
        self, commands: Sequence[Command], execute: Callable[[Command], object], *, wants_results: bool
    ) -> list[object]:
        """On host 0: runs each host's command, its own with `execute`, and waits for all. Returns their results."""
        self._liveness.start_command(range(len(commands)))
        for host in self._peers:
            self.channel.send(host, _Run(commands[host], wants_results))
        results = {0: execute(commands[0])}
        self._liveness.finished_command(0)
        results.update(self._answers.get() for _ in self._peers)
        return [results[host] for host in range(len(commands))]

    def follow(self, execute: Callable[[Command], object]) -> None:
        """On another host: executes host 0's commands until it ends the run. Raises `Stopped` if that is early."""
        while isinstance(message := self._inbox.get(), _Run):
            result = execute(message.command)
            self.channel.send(0, _Answer(result if message.wants_result else None))
        self.channel.send(0, _Answer(None))
        if message.stopped:
            raise Stopped(*message.stopped)

    def end(self, stop: Stopped | None) -> None:
        """Tells the other hosts that the run is over, and keeps the connections until they have heard."""
        self._is_ending = True
        for host in self._peers:
            self.channel.send(host, _End(self.stop_signal, (str(stop), stop.exit_code) if stop else None))
        with suppress(queue.Empty):
            for _ in self._peers:
                self._answers.get(timeout=_SECONDS_TO_END)

    def _listen(self) -> None:
        next_tick = 0.0
        while not self._is_closed:
            try:
                for host, message in self.channel.receive(max(0.0, next_tick - time.monotonic())):
                    self._take(host, message)
            except Exception as error:
                traceback.print_exc()
                self._abort_soon(f"{self._name(self.index)} could not read a message: {error}.")
            if time.monotonic() >= next_tick:
                self._tick()
                next_tick = time.monotonic() + TICK_SECONDS

    def _tick(self) -> None:
        if self._is_ending:
            return
        if fault := self._liveness.tick(self.channel.unreachable):
            advice = "" if self._all_joined.is_set() else f" Check that all hosts can reach {self.channel.address}."
            status = HOST_MISSING if fault.has_gone else FAILED
            self._abort_soon(f"{self._name(fault.host)} {fault.what}.{advice}", status)
        if self._liveness.heartbeat_is_due:
            for host in self._peers:
                self.channel.send_from_receiver(host, _Heartbeat(self._machines[self.index], self.stop_signal))

    def _take(self, host: int, message: object) -> None:
        self._liveness.heard_from(host)
        if self._liveness.all_joined:
            self._all_joined.set()
        match message:
            case _Heartbeat(machine, stop_signal):
                self._machines[host] = machine
                if stop_signal:
                    self._take_stop(host, stop_signal)
            case _Answer(result):
                self._liveness.finished_command(host)
                self._answers.put((host, result))
            case _Run():
                self._inbox.put(message)
            case _End(stop_signal):
                self._is_ending = True
                if stop_signal:
                    self.request_stop(stop_signal)
                self._inbox.put(message)
            case _Abort(cause, status):
                self._abort_soon(cause, status)

    def _take_stop(self, host: int, signal_number: int) -> None:
        self.request_stop(signal_number)
        if self.index == 0 and not self.has_work_to_save and not self._is_ending:
            self._abort_soon(f"{self._name(host)} was told to stop, with nothing to save.", 128 + signal_number)

    def _name(self, host: int) -> str:
        return f"Host {host} ({self._machines[host]})" if host in self._machines else f"Host {host}"

    def _abort_soon(self, message: str, status: int = FAILED) -> None:
        """Aborts in another thread, because this one has to pass the message on."""
        threading.Thread(target=self._abort, args=(message, status), daemon=True).start()

    def _abort(self, message: str, status: int = FAILED) -> NoReturn:
        """Prints the message, and ends this process and its peers' with the status."""
        self._aborting.acquire()  # never released: the first cause is the one reported
        line = f"Error: {message} Exiting; start all hosts again to resume."
        # In a thread, so that a full pipe cannot keep the process from ending.
        threading.Thread(target=partial(print, line, file=sys.stderr, flush=True), daemon=True).start()
        for host in self._peers:
            self.channel.send(host, _Abort(message, status))
        # The others must hear the cause and exit before JAX's coordinator goes, or JAX ends them with its own status.
        time.sleep(1.0 if self.index == 0 else 0.5)
        os._exit(status)

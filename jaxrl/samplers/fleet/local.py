"""Starts, watches, restarts and stops SGLang servers on this machine."""

import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from jaxrl.errors import Stopped, UserError
from jaxrl.samplers.fleet.launch import Launch

log = logging.getLogger("jaxrl")

_STABLE_SECONDS = 600.0  # after this long in service, a server's earlier deaths no longer count against it


class LocalServers(ExitStack):
    """Runs `sglang.replicas` servers for as long as the context lasts, each watched by a thread.

    A `first_port` of 0 takes free ports. Logs go to the folder `logs`, or with None to this process's standard error.
    """

    def __init__(
        self,
        launch: Launch,
        model: Path,
        longest_sequence: int,
        logs: Path | None,
        host: str = "127.0.0.1",
        first_port: int = 0,
    ) -> None:
        super().__init__()
        self._launch = launch
        self._logs = logs
        self._host = host
        self.ports = _free_ports(host, first_port, launch.config.sglang.replicas)
        self._commands = [launch.command(str(model), host, port, longest_sequence) for port in self.ports]
        self._given_up: dict[int, str] = {}  # the reason, by replica
        self._never_started = ""  # the reason, if a server died before it first listened
        self._closing = threading.Event()

    def __enter__(self) -> "LocalServers":
        for replica in range(len(self.ports)):
            thread = threading.Thread(target=self._supervise, args=(replica,), name="sglang", daemon=True)
            thread.start()
            self.callback(thread.join)
        self.callback(self._closing.set)
        return self

    def urls(self, name: str = "127.0.0.1") -> list[str]:
        """The addresses of the servers that run or will run again. Raises `Stopped` if they cannot."""
        if self._never_started or len(self._given_up) == len(self.ports):
            raise Stopped(f"Error: {self._never_started or self._given_up[0]}")
        return [f"http://{name}:{port}" for replica, port in enumerate(self.ports) if replica not in self._given_up]

    def _supervise(self, replica: int) -> None:
        """Runs one server, and restarts it until `sglang.restarts` is used up."""
        restarts = self._launch.config.sglang.restarts
        file = self._logs / f"server_{replica}.log" if self._logs else None
        deaths = 0
        while True:
            code, served = self._run(replica, file)
            if self._closing.is_set():
                return
            exited = f"SGLang on port {self.ports[replica]} exited with code {code}"
            if deaths == 0 and served is None:
                self._never_started = f"{exited} before it started.{_log_tail(file)}"
                return
            was_stable = served is not None and served > _STABLE_SECONDS
            deaths = 1 if was_stable else deaths + 1
            if deaths > restarts:
                self._given_up[replica] = f"{exited}, and sglang.restarts={restarts} is used up.{_log_tail(file)}"
                log.warning(self._given_up[replica])
                return
            log.warning("%s. Starting it again.", exited)

    def _run(self, replica: int, file: Path | None) -> tuple[int, float | None]:
        """Runs a server until it ends. Returns its exit code, and for how many seconds it listened, if it did."""
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
            output = stack.enter_context(file.open("ab")) if file else 2
            process = subprocess.Popen(
                self._commands[replica],
                env=self._launch.environment(replica, f"{scratch}/rendezvous"),
                cwd=scratch,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            listening_since = None
            with process:
                while process.poll() is None and not self._closing.wait(0.2):
                    if listening_since is None and _listening(self._host, self.ports[replica]):
                        listening_since = time.monotonic()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would keep the GPUs
            return process.returncode, None if listening_since is None else time.monotonic() - listening_since


def _log_tail(file: Path | None) -> str:
    if file is None:
        return ""
    return f" The end of {file}:\n" + "\n".join(file.read_text(errors="replace").splitlines()[-12:])


def _listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def _free_ports(host: str, first: int, count: int) -> list[int]:
    """`count` ports from `first` on, or any if that is 0. Refuses ports that are in use."""
    ports = range(first, first + count) if first else [0] * count
    with ExitStack() as held:
        try:
            sockets = [held.enter_context(socket.create_server((host, port))) for port in ports]
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}, from port {first}: {error}") from None
        return [opened.getsockname()[1] for opened in sockets]

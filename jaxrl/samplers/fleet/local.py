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

_YOUNG = 600.0  # seconds of service, after which a death no longer counts against a server


class LocalServers(ExitStack):
    """`first_port` 0 takes free ports. Logs go to `logs`, or with None to this process's own standard error."""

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
        self._launch, self._logs, self._host = launch, logs, host
        self.ports = _free_ports(host, first_port, launch.config.sglang.replicas)
        self._commands = [launch.command(str(model), host, port, longest_sequence) for port in self.ports]
        self._given_up: dict[int, str] = {}
        self._never_started = ""
        self._closing = threading.Event()

    def __enter__(self) -> "LocalServers":
        for replica in range(len(self.ports)):
            thread = threading.Thread(target=self._supervise, args=(replica,), name="sglang", daemon=True)
            thread.start()
            self.callback(thread.join)
        self.callback(self._closing.set)
        return self

    def urls(self, name: str = "127.0.0.1") -> list[str]:
        """Of the servers that run or will run again."""
        if self._never_started or len(self._given_up) == len(self.ports):
            raise Stopped(f"Error: {self._never_started or self._given_up[0]}")
        return [f"http://{name}:{port}" for replica, port in enumerate(self.ports) if replica not in self._given_up]

    def _supervise(self, replica: int) -> None:
        port, deaths, allowed = self.ports[replica], 0, self._launch.config.sglang.restarts
        file = self._logs / f"server_{replica}.log" if self._logs else None
        first = True
        while True:
            code, served = self._run(replica, file)
            if self._closing.is_set():
                return
            story = f"SGLang on port {port} exited with code {code}"
            tail = (
                f" The end of {file}:\n" + "\n".join(file.read_text(errors="replace").splitlines()[-12:])
                if file
                else ""
            )
            deaths = 1 if (served or 0) > _YOUNG else deaths + 1
            if first and served is None:
                self._never_started = f"{story} before it started.{tail}"
                return
            if deaths > allowed:
                self._given_up[replica] = f"{story}, and sglang.restarts={allowed} is used up.{tail}"
                log.warning(self._given_up[replica])
                return
            first = False
            log.warning("%s. Starting it again.", story)

    def _run(self, replica: int, file: Path | None) -> tuple[int, float | None]:
        """Returns the exit code, and for how long the server listened, if it did."""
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
            since = None
            with process:
                while process.poll() is None and not self._closing.wait(0.2):
                    if since is None and _listening(self._host, self.ports[replica]):
                        since = time.monotonic()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would keep the GPUs
            return process.returncode, since and time.monotonic() - since


def _listening(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def _free_ports(host: str, first: int, count: int) -> list[int]:
    with ExitStack() as held:
        try:
            sockets = [held.enter_context(socket.create_server((host, first and first + i))) for i in range(count)]
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}, from port {first}: {error}") from None
        return [opened.getsockname()[1] for opened in sockets]

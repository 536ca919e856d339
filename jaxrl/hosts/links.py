"""Connections between host 0 and each other host. They carry commands and heartbeats.

A collective waits for ever on a host that is gone, and cannot be interrupted. So a thread watches the heartbeats,
and ends the process with a message that names the host.
"""

import itertools
import os
import pickle
import queue
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Literal, NoReturn

import jax
from jax._src.distributed import global_state  # its key-value store has no public name

from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.cluster import bind_host
from jaxrl.hosts.remote import Command

_HEARTBEAT_SECONDS = 0.25
_run_numbers = itertools.count()  # A key of JAX's store can be set only once, and a process may hold several runs.

# A message is one of these kinds, and its content:
_Kind = Literal[
    "command",  # a Command
    "question",  # a Command whose result host 0 wants
    "answer",  # the host's index, and that result
    "heartbeat",  # the number of commands that the sender has finished, and its stop signal
    "end",  # None, or the message and the exit code with which the run stopped
    "exit",  # the message with which every process must exit at once
]


@dataclass
class _Peer:
    """What this host knows of another, or of itself."""

    name: str
    connection: Connection | None = None
    heard_at: float = field(default_factory=time.monotonic)
    finished_commands: int = 0
    caught_up_at: float = field(default_factory=time.monotonic)  # when it last had finished as many as any host
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, message: bytes, *, wait: bool = True) -> None:
        """Sends a message. Without `wait`, it is skipped if another is being sent."""
        connection = self.connection
        if connection and self.sending.acquire(blocking=wait):
            with suppress(OSError):  # a broken connection is reported by the thread that reads it
                connection.send_bytes(message)
            self.sending.release()


class Links:
    """Host 0's connections to all other hosts, or another host's connection to host 0. One host alone has none."""

    def __init__(self, timeout: float) -> None:
        self.stop_signal = 0
        # Not `jax.process_index()`: a TPU pod numbers its hosts anew, and host 0 must be at the coordinator.
        self.index = global_state.process_id
        self._timeout = timeout
        self._me = _Peer(f"Host {self.index} ({os.uname().nodename})")
        others = range(1, jax.process_count()) if self.index == 0 else [0]
        self._peers = {index: _Peer(f"Host {index}") for index in others}
        self._inbox: queue.SimpleQueue[tuple[_Kind, Any]] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._exiting = threading.Lock()

    def __enter__(self) -> "Links":
        if self._peers:
            _in_background(self._watch_heartbeats)
            _in_background(self._send_heartbeats)
            self._connect()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._peers and error and not isinstance(error, Stopped):
            if not isinstance(error, UserError):
                time.sleep(1)  # if a collective failed because a host died, that is the message to give
                traceback.print_exception(error)
            self._exit_all(f"{self._me.name} failed: {error}")
        self._ended.set()
        if self.index == 0:
            self._send_all("end", (str(error), error.exit_code) if isinstance(error, Stopped) else None)

    def request_stop(self, signal_number: int) -> None:
        """Sets `stop_signal`, which heartbeats carry to the other hosts."""
        self.stop_signal = signal_number

    def broadcast(self, command: Command) -> None:
        self._send_all("command", command)

    def scatter(self, commands: Sequence[Command]) -> None:
        """Sends each other host a command of its own, which it will `answer`."""
        for peer, command in zip(self._peers.values(), commands, strict=True):
            peer.send(_message("question", command))

    def gather(self) -> list[object]:
        """Waits for the other hosts' answers to `scatter`, and returns them in the hosts' order."""
        answers = dict(self._inbox.get()[1] for _ in self._peers)
        return [answers[index] for index in self._peers]

    def answer(self, result: object) -> None:
        self._send_all("answer", (self.index, result))

    def commands(self) -> Iterator[tuple[Command, bool]]:
        """Yields host 0's commands, and whether each wants an answer. Raises `Stopped` if the run ends early."""
        while True:
            kind, content = self._inbox.get()
            if kind != "end":
                yield content, kind == "question"
            elif content:
                raise Stopped(*content)
            else:
                return

    def finished_command(self) -> None:
        self._me.finished_commands += 1

    def _connect(self) -> None:
        """Connects the hosts. Messages are pickles, so each must prove that it knows a secret from JAX's own store."""
        host = str(global_state.coordinator_address).rpartition(":")[0]
        store = global_state.client
        assert store
        key = f"jaxrl/leader/{next(_run_numbers)}"
        if self.index:
            port, secret = store.blocking_key_value_get(key, int(2000 * self._timeout)).split()
            connection = Client((host, int(port)), authkey=secret.encode())
            connection.send((self.index, self._me.name))
            self._attach(self._peers[0], connection)
            return
        secret = secrets.token_hex()
        with Listener((bind_host(host), 0), backlog=len(self._peers), authkey=secret.encode()) as listener:
            store.key_value_set(key, f"{listener.address[1]} {secret}")
            while not all(peer.connection for peer in self._peers.values()):
                with suppress(AuthenticationError, EOFError, ConnectionError):
                    accepted = listener.accept()
                    index, name = accepted.recv()
                    self._peers[index].name = name
                    self._attach(self._peers[index], accepted)

    def _attach(self, peer: _Peer, connection: Connection) -> None:
        peer.connection = connection
        _in_background(partial(self._read, peer, connection))

    def _read(self, peer: _Peer, connection: Connection) -> None:
        while True:
            try:
                kind, content = connection.recv()
            except (EOFError, OSError):
                peer.connection = None
                if not self._ended.is_set():
                    self._exit_all(f"{peer.name} has gone: its connection closed.")
                return
            peer.heard_at = time.monotonic()
            if kind == "heartbeat":
                peer.finished_commands, stop_signal = content
                if stop_signal and not self.stop_signal:
                    self.stop_signal = stop_signal
            elif kind == "exit":
                self._exit_all(content)
            else:
                if kind == "end":
                    self._ended.set()
                self._inbox.put((kind, content))

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            heartbeat = _message("heartbeat", (self._me.finished_commands, self.stop_signal))
            for peer in self._peers.values():
                peer.send(heartbeat, wait=False)  # a peer that has stopped reading must not hold up the rest

    def _watch_heartbeats(self) -> None:
        """Ends every process if a host has been silent, or behind the others, for too long."""
        limit = f"{self._timeout:g} s (hosts.timeout)"
        hosts = (self._me, *self._peers.values())
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            now = time.monotonic()
            self._me.heard_at = now
            furthest = max(host.finished_commands for host in hosts)
            for host in hosts:
                if host.finished_commands == furthest:
                    host.caught_up_at = now
                if now - host.heard_at > self._timeout:
                    self._exit_all(f"{host.name} has been silent for {limit}.")
                if now - host.caught_up_at > self._timeout + 1:
                    self._exit_all(f"{host.name} has been behind the others for {limit}.")

    def _send_all(self, kind: _Kind, content: object) -> None:
        if not self._peers:
            return
        message = _message(kind, content)
        for peer in self._peers.values():
            peer.send(message)

    def _exit_all(self, message: str) -> NoReturn:
        """Prints the message, and ends this process and its peers'."""
        self._exiting.acquire()  # never released: the first cause is the one reported
        print(f"Error: {message} Exiting; start all hosts again to resume.", file=sys.stderr, flush=True)
        for peer in self._peers.values():
            _in_background(partial(peer.send, _message("exit", message)))
        # The others must hear the cause before JAX's coordinator goes. Once it has gone, JAX aborts them.
        if any(peer.connection for peer in self._peers.values()):
            time.sleep(0.5)
        os._exit(1)


def _message(kind: _Kind, content: object) -> bytes:
    return pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL)


def _in_background(function: Callable[[], object]) -> None:
    threading.Thread(target=function, daemon=True).start()

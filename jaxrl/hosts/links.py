"""Connections between the leader and each other host. They carry commands and heartbeats.

A collective waits for ever on a host that is gone, and cannot be interrupted. So a thread watches the heartbeats,
and ends the process with a message that names the host.
"""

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
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NoReturn

import jax
from jax._src.distributed import global_state  # its key-value store has no public name

from jaxrl.errors import Stopped, UserError
from jaxrl.hosts.cluster import bind_host
from jaxrl.hosts.remote import Command

_HEARTBEAT_SECONDS = 0.25


@dataclass
class _Peer:
    name: str
    connection: Connection | None = None
    heard_at: float = field(default_factory=time.monotonic)
    finished: int = 0  # commands
    level_at: float = field(default_factory=time.monotonic)  # when it last had finished as many as any host
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, message: bytes, *, wait: bool = True) -> None:
        if (connection := self.connection) and self.sending.acquire(blocking=wait):
            with suppress(OSError):  # a broken connection is reported by the thread that reads it
                connection.send_bytes(message)
            self.sending.release()


class Links:
    """With one process there are no peers, and this does nothing."""

    def __init__(self, timeout: float) -> None:
        self.stop_signal = 0
        # Not `jax.process_index()`: a TPU pod numbers its hosts anew, and the leader must be at the coordinator.
        self._timeout, self.index = timeout, global_state.process_id
        self._me = _Peer(f"Host {self.index} ({os.uname().nodename})")
        self._peers = {i: _Peer(f"Host {i}") for i in ([0] if self.index else range(1, jax.process_count()))}
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._ended, self._exiting = threading.Event(), threading.Lock()

    def __enter__(self) -> "Links":
        if self._peers:
            _in_background(self._watch)
            _in_background(self._beat)
            self._connect()
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self._peers and error and not isinstance(error, Stopped):
            if not isinstance(error, UserError):
                time.sleep(1)  # if a collective failed because a host died, that is the message to give
                traceback.print_exception(error)
            self._exit_all(f"{self._me.name} failed: {error}")
        self._ended.set()
        if not self.index:
            self._send_all("end", error and (str(error), getattr(error, "exit_code", 1)))

    def broadcast(self, command: Command) -> None:
        self._send_all("command", command)

    def scatter(self, commands: Sequence[Command]) -> None:
        """Sends each other host a command of its own, which it will `answer`."""
        for peer, command in zip(self._peers.values(), commands, strict=True):
            peer.send(pickle.dumps(("question", command), pickle.HIGHEST_PROTOCOL))

    def gather(self) -> list[object]:
        """Waits for the other hosts' answers to `scatter`, and returns them in the hosts' order."""
        answers = dict(self._inbox.get()[1] for _ in self._peers)
        return [answers[index] for index in self._peers]

    def answer(self, result: object) -> None:
        self._send_all("answer", (self.index, result))

    def commands(self) -> Iterator[tuple[Command, bool]]:
        """The leader's commands and whether each wants an answer, until it ends the run."""
        while (message := self._inbox.get())[0] != "end":
            yield message[1], message[0] == "question"
        if message[1]:
            raise Stopped(*message[1])

    def finished_command(self) -> None:
        self._me.finished += 1

    def _connect(self) -> None:
        """Messages are pickles, so a connection must prove that it knows a secret from JAX's own store."""
        host, store = str(global_state.coordinator_address).rpartition(":")[0], global_state.client
        assert store
        if self.index:
            port, secret = store.blocking_key_value_get("jaxrl/leader", int(2000 * self._timeout)).split()
            connection = Client((host, int(port)), authkey=secret.encode())
            connection.send((self.index, self._me.name))
            return self._attach(self._peers[0], connection)
        secret = secrets.token_hex()
        with Listener((bind_host(host), 0), backlog=len(self._peers), authkey=secret.encode()) as listener:
            store.key_value_set("jaxrl/leader", f"{listener.address[1]} {secret}")
            while not all(peer.connection for peer in self._peers.values()):
                with suppress(AuthenticationError, EOFError, ConnectionError):
                    accepted = listener.accept()
                    index, name = accepted.recv()
                    self._peers[index].name = name
                    self._attach(self._peers[index], accepted)

    def _attach(self, peer: _Peer, connection: Any) -> None:
        peer.connection = connection
        _in_background(lambda: self._read(peer, connection))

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
                peer.finished, self.stop_signal = content[0], self.stop_signal or content[1]
            elif kind == "exit":
                self._exit_all(content)
            else:
                if kind == "end":
                    self._ended.set()
                self._inbox.put((kind, content))

    def _beat(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            heartbeat = pickle.dumps(("heartbeat", (self._me.finished, self.stop_signal)))
            for peer in self._peers.values():
                peer.send(heartbeat, wait=False)  # a peer that has stopped reading must not hold up the rest

    def _watch(self) -> None:
        limit = f"{self._timeout:g} s (hosts.timeout)"
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            now, hosts = time.monotonic(), (self._me, *self._peers.values())
            self._me.heard_at, furthest = now, max(host.finished for host in hosts)
            for host in hosts:
                if host.finished == furthest:
                    host.level_at = now
                if now - host.heard_at > self._timeout:
                    self._exit_all(f"{host.name} has been silent for {limit}.")
                if now - host.level_at > self._timeout + 1:
                    self._exit_all(f"{host.name} has been behind the others for {limit}.")

    def _send_all(self, kind: str, content: Any) -> None:
        message = pickle.dumps((kind, content), pickle.HIGHEST_PROTOCOL) if self._peers else b""
        for peer in self._peers.values():
            peer.send(message)

    def _exit_all(self, message: str) -> NoReturn:
        self._exiting.acquire()  # never released: the first cause is the one reported
        print(f"Error: {message} Exiting; start all hosts again to resume.", file=sys.stderr, flush=True)
        for peer in self._peers.values():
            _in_background(lambda peer=peer: peer.send(pickle.dumps(("exit", message))))
        # The others must hear the cause before JAX's coordinator goes. Once it has gone, JAX aborts them.
        time.sleep(0.5 if any(peer.connection for peer in self._peers.values()) else 0)
        os._exit(1)


def _in_background(function: Callable[..., Any]) -> None:
    threading.Thread(target=function, daemon=True).start()

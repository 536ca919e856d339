"""The ZeroMQ socket between host 0 and the other hosts, and how an object travels over it."""

import itertools
import pickle
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import zmq
from jax._src.distributed import global_state  # its key-value store has no public name

from jaxrl.hosts.cluster import bind_host

_MOST_IO_THREADS = 16
_LEAST_UNCOPIED_BYTES = 2**16  # a smaller array costs less to copy than to send as a frame of its own
_SECONDS_TO_NOTICE = 5  # ample for a heartbeat to be sent, and for the next to find the connection dropped
_run_numbers = itertools.count()  # A key of JAX's store can be set only once, and a process may hold several runs.


class Channel:
    """Host 0's connections to all other hosts, or another host's to host 0.

    Any thread may `send`, which never waits. One thread must keep calling `receive`, which also passes on what was
    sent. ZeroMQ's own threads then encrypt and write to several hosts at once.
    """

    def __init__(self, index: int, peers: int, timeout: float) -> None:
        self.sent_bytes = 0
        self.unreachable: set[int] = set()  # hosts that the last message could not be sent to
        self._context = zmq.Context(io_threads=min(peers, _MOST_IO_THREADS))
        self._context.setsockopt(zmq.SNDHWM, 0)  # No limit: each command is answered before the next is sent.
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.routing_id = str(index).encode()
        self._socket.router_mandatory = True
        # A machine that vanishes closes no connection. The kernel drops this one before the host would count as silent,
        # which leaves that word for a stuck process, whose machine still acknowledges what it is sent.
        unacknowledged_seconds = max(timeout - _SECONDS_TO_NOTICE, timeout / 2)
        self._socket.tcp_maxrt = int(min(1000 * unacknowledged_seconds, 2**31 - 1))
        self.address = _connect(self._socket, index, timeout)
        # A socket belongs to one thread, so the others hand their messages to that one.
        self._handed_over = self._context.socket(zmq.PULL)
        self._handed_over.bind("inproc://outbox")
        self._outbox = self._context.socket(zmq.PUSH)
        self._outbox.connect("inproc://outbox")
        self._outbox_lock = threading.Lock()

    def send(self, host: int, message: object) -> None:
        """Large arrays are not copied, so they must not change until the message has arrived."""
        frames = _to_frames(message)
        with self._outbox_lock:
            if not self._outbox.closed:
                self.sent_bytes += sum(frame.nbytes for frame in frames)
                self._outbox.send_multipart([str(host).encode(), *frames], copy=False)

    def send_from_receiver(self, host: int, message: object) -> None:
        """A quicker `send`, for the receiving thread only."""
        self._write([zmq.Frame(str(host).encode()), *map(zmq.Frame, _to_frames(message))])

    def receive(self, seconds: float) -> Iterator[tuple[int, object]]:
        """Yields every message that has arrived, with its sender. It waits for one for at most `seconds`."""
        readable, _, _ = zmq.select([self._handed_over, self._socket], [], [], seconds)
        if self._handed_over in readable:
            self._pass_on()
        for host, *frames in _waiting_on(self._socket):
            yield int(host.bytes), _from_frames([frame.buffer for frame in frames])

    def close(self) -> None:
        """Sends what is left, for up to a second. The receiving thread must have ended."""
        with self._outbox_lock:
            self._pass_on()
            self._context.destroy(linger=1000)

    def _pass_on(self) -> None:
        for frames in _waiting_on(self._handed_over):
            self._write(frames)

    def _write(self, frames: list[zmq.Frame]) -> None:
        host = int(frames[0].bytes)
        try:
            self._socket.send_multipart(frames, copy=False)
            self.unreachable.discard(host)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self.unreachable.add(host)


def _waiting_on(source: zmq.Socket) -> Iterator[list[zmq.Frame]]:
    with suppress(zmq.Again):
        while True:
            yield source.recv_multipart(zmq.NOBLOCK, copy=False)


def _connect(router: zmq.Socket, index: int, timeout: float) -> str:
    """Has host 0 listen, and the others connect to it. Returns that address.

    Messages are pickles, so strangers must stay out. A CURVE handshake needs the server's public key, which never
    crosses this socket. Host 0 makes a new one for each run, and gives it only to JAX's store.
    """
    host = str(global_state.coordinator_address).rpartition(":")[0]
    store = global_state.client
    assert store
    entry = f"jaxrl/leader/{next(_run_numbers)}"
    public_key, secret_key = zmq.curve_keypair()
    router.curve_publickey = public_key
    router.curve_secretkey = secret_key
    if index == 0:
        router.curve_server = True
        router.backlog = socket.SOMAXCONN
        interface = socket.gethostbyname(host) if bind_host(host) else "*"
        port = router.bind_to_random_port(f"tcp://{interface}")
        store.key_value_set(entry, f"{port} {public_key.decode()}")
        return f"{host}:{port}"
    leader_port, leader_key = store.blocking_key_value_get(entry, int(2000 * timeout)).split()
    router.curve_serverkey = leader_key.encode()
    router.reconnect_ivl = -1  # A broken connection may have lost a command, so it ends the run.
    router.connect(f"tcp://{host}:{leader_port}")
    return f"{host}:{leader_port}"


def _to_frames(message: object) -> list[memoryview]:
    arrays: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LEAST_UNCOPIED_BYTES:
            return True
        arrays.append(buffer.raw())
        return False

    return [memoryview(pickle.dumps(message, 5, buffer_callback=stays_in_pickle)), *arrays]


def _from_frames(frames: Sequence[memoryview]) -> object:
    return pickle.loads(frames[0], buffers=frames[1:])

"""Starts JAX on several hosts."""

import math
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress

import jax
from jax._src.clusters import ClusterEnv  # JAX has no public way to ask what it would detect

from jaxrl.config import HostsConfig
from jaxrl.errors import UserError

_ALL_HERE = "all here"


def start(config: HostsConfig) -> None:
    """`auto` takes the cluster from a TPU pod's, Slurm's or Open MPI's environment."""
    if not config.coordinator:
        return
    seconds = math.ceil(config.timeout)
    explicit = None if config.coordinator == "auto" else config.coordinator
    address, count, index = explicit, config.count, config.index
    if not explicit:
        address, count, index, _ = ClusterEnv.auto_detect_unset_distributed_params(
            None, count, index, None, None, seconds
        )
    if not address or count is None or index is None:
        raise UserError("hosts.coordinator=auto found no cluster. Give `host:port`, hosts.count and hosts.index.")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        raise UserError(f"hosts.coordinator must be `auto` or `host:port`; got {address!r}.")
    # JAX aborts without a name when a host is late, so its port is first used for a roll call.
    place = (host, int(port))
    verdict = _answer_roll(place, index, config.timeout) if index else _call_roll(place, count, config.timeout)
    if verdict != _ALL_HERE:
        raise UserError(verdict)

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        explicit,
        count,
        index,
        coordinator_bind_address=explicit,
        initialization_timeout=seconds + 30,
        heartbeat_timeout_seconds=2 * seconds + 10,  # later than our own watch, whose message is the clearer
    )
    counts = Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        found = ", ".join(f"host {host} has {count}" for host, count in sorted(counts.items()))
        raise UserError(f"Every host needs the same number of devices, but {found}.")


def _call_roll(address: tuple[str, int], count: int, timeout: float) -> str:
    deadline, missing, present = time.monotonic() + timeout, set(range(1, count)), []
    with ExitStack() as connections:
        with socket.create_server(address, backlog=count) as server:
            while missing and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with suppress(OSError, ValueError):
                    connection = connections.enter_context(server.accept()[0])
                    connection.settimeout(5)
                    missing.discard(int(connection.recv(16)))
                    present.append(connection)
        late = ", ".join(map(str, sorted(missing)))
        verdict = f"Host {late} did not join within {timeout:g} s (hosts.timeout)." if missing else _ALL_HERE
        for connection in present:
            with suppress(OSError):
                connection.sendall(verdict.encode())
    return verdict


def _answer_roll(address: tuple[str, int], index: int, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout + 5) as connection:
            connection.sendall(str(index).encode())
            if verdict := connection.makefile(errors="replace").read():
                return verdict
        time.sleep(0.2)
    return f"Host 0 did not answer at {address[0]}:{address[1]} within {timeout:g} s (hosts.timeout)."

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


def start(config: HostsConfig) -> None:
    """`auto` takes the cluster from a TPU pod's, Slurm's or Open MPI's environment."""
    if not config.coordinator:
        if jax.process_count() > 1:
            raise UserError(f"This is one of {jax.process_count()} hosts. Set hosts.coordinator=auto on all of them.")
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
    if index:
        nodes = _answer_roll((host, int(port)), index, config.timeout)
    else:
        nodes = _call_roll((bind_host(host), int(port)), count, config.timeout)

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address if bind_host(host) else None,
        # Under Slurm or MPI, JAX gives each process one GPU. One that has a node to itself should use them all.
        cluster_detection_method="deactivate" if nodes == count else None,
        initialization_timeout=seconds + 30,
        heartbeat_timeout_seconds=2 * seconds + 10,  # later than our own watch, whose message is the clearer
    )
    counts = Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        found = ", ".join(f"host {host} has {count}" for host, count in sorted(counts.items()))
        raise UserError(f"Every host needs the same number of devices, but {found}.")


def bind_host(host: str) -> str:
    """Loopback stays loopback. Any other name may mean something else on its own machine, so all interfaces listen."""
    return host if host == "localhost" or host.startswith("127.") else ""


def _call_roll(address: tuple[str, int], count: int, timeout: float) -> int:
    """Waits for every other process. Returns the number of machines that they all run on."""
    deadline, nodes, present = time.monotonic() + timeout, {0: socket.gethostname()}, []
    with ExitStack() as connections:
        with socket.create_server(address, backlog=count) as server:
            while len(nodes) < count and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with suppress(OSError, ValueError):
                    connection = connections.enter_context(server.accept()[0])
                    connection.settimeout(5)
                    index, node = connection.recv(512).decode().split()
                    if 0 < int(index) < count:
                        nodes[int(index)] = node
                        present.append(connection)
        late = ", ".join(str(index) for index in range(count) if index not in nodes)
        verdict = (
            f"Host {late} did not join within {timeout:g} s (hosts.timeout)." if late else str(len(set(nodes.values())))
        )
        for connection in present:
            with suppress(OSError):
                connection.sendall(verdict.encode())
    return _accept(verdict)


def _answer_roll(address: tuple[str, int], index: int, timeout: float) -> int:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout + 5) as connection:
            connection.sendall(f"{index} {socket.gethostname()}".encode())
            if verdict := connection.makefile(errors="replace").read():
                return _accept(verdict)
        time.sleep(0.2)
    raise UserError(f"Host 0 did not answer at {address[0]}:{address[1]} within {timeout:g} s (hosts.timeout).")


def _accept(verdict: str) -> int:
    if not verdict.isdecimal():
        raise UserError(verdict)
    return int(verdict)

"""Starts JAX on several hosts."""

import math
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import NoReturn

import jax
from jax._src.clusters import ClusterEnv  # JAX has no public way to ask what it would detect
from jax.experimental import multihost_utils

from jaxrl.config import HostsConfig
from jaxrl.errors import UserError
from jaxrl.hosts.exit_status import HOST_MISSING


def start(config: HostsConfig) -> None:
    """Waits for all hosts, and makes them one JAX cluster. A later run in the same process uses that cluster again.

    The coordinator `auto` takes the cluster from a TPU pod's, Slurm's or Open MPI's environment.
    If a host does not come in time, this process exits with `HOST_MISSING`.
    """
    if not config.coordinator:
        if jax.process_count() > 1:
            raise UserError(f"This is one of {jax.process_count()} hosts. Set hosts.coordinator=auto on all of them.")
        return
    if jax.distributed.is_initialized():
        return
    seconds = math.ceil(config.timeout)
    address: str | None = config.coordinator
    count = config.count
    index = config.index
    if address == "auto":
        address, count, index = _detect(count, index, seconds)
    if not address or count is None or index is None:
        raise UserError("hosts.coordinator=auto found no cluster. Give `host:port`, hosts.count and hosts.index.")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        raise UserError(f"hosts.coordinator must be `auto` or `host:port`; got {address!r}.")
    # JAX aborts without naming a host that is late, so the hosts first check in on its port.
    if index:
        machines = _check_in((host, int(port)), index, config.timeout)
    else:
        machines = _wait_for_check_ins((bind_host(host), int(port)), count, config.timeout)

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address if bind_host(host) else None,
        # Under Slurm or MPI, JAX gives each process one GPU. One with a machine to itself should use them all.
        cluster_detection_method="deactivate" if machines == count else None,
        initialization_timeout=seconds + 30,
        heartbeat_timeout_seconds=2 * seconds + 10,  # later than our own watch, whose message is the clearer
    )
    counts = Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        found = ", ".join(f"host {host} has {count}" for host, count in sorted(counts.items()))
        raise UserError(f"Every host needs the same number of devices, but {found}.")


def wait_for_all_hosts(name: str) -> None:
    """Ends a command that may take one host far longer than another, such as a download, on all hosts together.

    The slower ones would otherwise count as stalled.
    """
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def bind_host(host: str) -> str:
    """Returns the interface on which to listen for `host`: loopback for loopback, and otherwise all of them.

    Any other name may mean something else on its own machine.
    """
    return host if host == "localhost" or host.startswith("127.") else ""


def _detect(count: int | None, index: int | None, seconds: int) -> tuple[str | None, int | None, int | None]:
    """Returns host 0's address, the number of hosts and this host's index, as far as the environment has them."""
    try:
        return ClusterEnv.auto_detect_unset_distributed_params(None, count, index, None, None, seconds)[:3]
    except RuntimeError as error:
        # On GKE, host 0's name resolves only once its pod has a machine.
        if not str(error).startswith("Failed to recognize coordinator address"):
            raise
        _give_up(f"Host 0 did not appear within {seconds} s (hosts.timeout). {error}.")


def _wait_for_check_ins(address: tuple[str, int], count: int, timeout: float) -> int:
    """Waits for every other process. Returns the number of machines that they all run on."""
    deadline = time.monotonic() + timeout
    machines = {0: socket.gethostname()}  # by host
    present = []
    with ExitStack() as connections:
        with socket.create_server(address, backlog=count) as server:
            while len(machines) < count and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with suppress(OSError, ValueError):
                    connection = connections.enter_context(server.accept()[0])
                    connection.settimeout(5)
                    index, machine = connection.recv(512).decode().split()
                    if 0 < int(index) < count:
                        machines[int(index)] = machine
                        present.append(connection)
        late = ", ".join(str(index) for index in range(count) if index not in machines)
        if late:
            reply = f"Host {late} did not join within {timeout:g} s (hosts.timeout)."
        else:
            reply = str(len(set(machines.values())))
        for connection in present:
            with suppress(OSError):
                connection.sendall(reply.encode())
    return _machine_count(reply)


def _check_in(address: tuple[str, int], index: int, timeout: float) -> int:
    """Reports to host 0, and waits for its reply. Returns the number of machines that all hosts run on."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address, timeout + 5) as connection:
            connection.sendall(f"{index} {socket.gethostname()}".encode())
            if reply := connection.makefile(errors="replace").read():
                return _machine_count(reply)
        time.sleep(0.2)
    _give_up(f"Host 0 did not answer at {address[0]}:{address[1]} within {timeout:g} s (hosts.timeout).")


def _machine_count(reply: str) -> int:
    """Reads host 0's reply, which is that number or else names the hosts that are late."""
    if reply.isdecimal():
        return int(reply)
    if reply.startswith("Host "):
        _give_up(reply)
    raise UserError(f"Something other than host 0 answers at hosts.coordinator: {reply[:80]!r}.")


def _give_up(message: str) -> NoReturn:
    """Exits, as a host does that loses another later on, so that a user's script has the same status too."""
    print(f"Error: {message}", file=sys.stderr, flush=True)
    sys.exit(HOST_MISSING)

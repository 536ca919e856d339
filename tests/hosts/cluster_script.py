"""One of several hosts with no model:  python -m tests.hosts.cluster_script SCENARIO PORT COUNT INDEX TIMEOUT"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import jax
import numpy as np
import zmq
from jax._src.distributed import global_state

from jaxrl.config import HostsConfig, MeshConfig
from jaxrl.errors import UserError
from jaxrl.hosts.commands import join
from jaxrl.learner.host_rows import split_by_host, to_devices
from jaxrl.learner.packing import Batch
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout

MICRO_BATCHES, CAPACITY, TOKENS = 3, 5, 2**16


def whole_batch():
    random = np.random.default_rng(0)
    micro = {"tokens": random.integers(999, size=(MICRO_BATCHES, TOKENS), dtype=np.int32)}
    micro["routes"] = random.integers(99, size=(MICRO_BATCHES, TOKENS, 4, 2), dtype=np.uint8)
    return Batch(micro, np.int32(MICRO_BATCHES), *random.random((3, 64), np.float32))


class Worker:
    def __init__(self):
        self.layout = Layout(build_mesh(MeshConfig(context=2), {}, jax.devices()))

    def act(self, action):
        if action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
            action = 1000  # as a long load of the weights
        if action == "raise":
            raise UserError("It is broken.")
        if action == "unplug":
            assert os.environ["OWN_NETWORK"], "only in a network namespace of the test's own"
            subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
            action = 1000
        if action == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(action)

    def shards(self):
        return self.layout.own_shards("tokens")

    def holds_its_rows(self, part):
        placed = to_devices(part, CAPACITY, self.layout)
        for name, wanted in whole_batch().micro.items():
            padded = np.concatenate([wanted, np.zeros_like(wanted[: CAPACITY - MICRO_BATCHES])])
            for shard in placed.micro[name].addressable_shards:
                np.testing.assert_array_equal(shard.data, padded[shard.index])
        return True


async def busy(hosts, seconds="4"):
    """Short commands of uneven length, without a break."""
    random, end, commands = np.random.default_rng(0), time.monotonic() + float(seconds), 0
    while time.monotonic() < end:
        await hosts.worker.scatter(Worker.act, (random.random(hosts.worker.host_count) * 0.002).tolist())
        await hosts.worker.call(Worker.act, 0)
        commands += 2
    return commands


async def fault(hosts, action):
    await hosts.worker.scatter(Worker.act, [0, 0, 1000 if action == "hang" else action])


async def abandon(hosts):
    """Leaves the run while a command is still under way."""
    with suppress(TimeoutError):
        await asyncio.wait_for(hosts.worker.scatter(Worker.act, [2, 0.5]), 0.2)


async def rows(hosts):
    batch, channel = whole_batch(), hosts._links.channel
    parts = split_by_host(batch, await hosts.worker.gather(Worker.shards), Worker().layout)
    before = channel.sent_bytes
    assert all(await hosts.worker.scatter(Worker.holds_its_rows, parts))
    return (channel.sent_bytes - before) / sum(array.nbytes for array in jax.tree.leaves(batch))


async def stranger(hosts):
    """Connects to this test's own host 0 without its key, and with another. Returns whether a handshake succeeded."""
    port = global_state.client.key_value_try_get("jaxrl/leader/0").split()[0]
    succeeded = []
    for with_key in (False, True):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            if with_key:
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.curve_serverkey = zmq.curve_keypair()[0]
            with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
                socket.connect(f"tcp://127.0.0.1:{port}")
                socket.send(b"not a pickle")
                succeeded.append(bool(monitor.poll(1000)))
                socket.disable_monitor()
    await hosts.worker.call(Worker.act, 0)
    return succeeded


def main(scenario, port, count, index, timeout):
    name, *arguments = scenario.split(":")
    # Hosts start at different times on a busy machine, so only what follows has the short time-out.
    jax.distributed.initialize(
        f"127.0.0.1:{port}", int(count), int(index), coordinator_bind_address=f"127.0.0.1:{port}"
    )
    jax.devices()
    with join(HostsConfig(f"127.0.0.1:{port}", int(count), int(index), float(timeout)), Worker) as hosts:
        if hosts.is_leader:
            print(json.dumps(asyncio.run(globals()[name](hosts, *arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])

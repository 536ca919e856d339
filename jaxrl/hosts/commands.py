"""Runs host 0's device commands on every host, in the same order and on one thread."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

import jax

from jaxrl.config import HostsConfig
from jaxrl.errors import Stopped
from jaxrl.hosts import cluster
from jaxrl.hosts.allocator import keeping_freed_memory_on_cpu
from jaxrl.hosts.links import Links
from jaxrl.hosts.process import catching_stop_signals
from jaxrl.hosts.remote import Command, Remote

Worker = TypeVar("Worker")


class Hosts(Generic[Worker]):
    """This host's place in the cluster. Host 0, the leader, commands every host's worker through `worker`."""

    def __init__(self, make_worker: Callable[[], Worker], config: HostsConfig) -> None:
        self._make_worker = make_worker
        self._own_worker: Worker | None = None
        self._thread = ThreadPoolExecutor(1, "devices")
        self._links = Links(config.timeout)
        self.is_leader = self._links.index == 0
        self.worker: Remote[Worker] = Remote(jax.process_count(), self._broadcast, self._scatter)

    @property
    def stop_signal(self) -> int:
        """The signal that asked any host to stop, or 0."""
        return self._links.stop_signal

    def catching_stop_signals(self) -> AbstractContextManager[None]:
        """While this is entered, a stop signal to this process only sets `stop_signal`, on every host.

        Until host 0 has entered it, a stop signal to any host ends the run at once.
        """
        self._links.has_work_to_save = True
        return catching_stop_signals(self._links.request_stop)

    def end_run(self, stop: Stopped) -> None:
        """Has the other hosts raise `stop`, for a host 0 that is about to exit without leaving the with-block."""
        self._links.end(stop)

    async def _broadcast(self, command: Command) -> object:
        results = await self._run([command] * self.worker.host_count, wants_results=False)
        return results[0]

    async def _scatter(self, commands: Sequence[Command]) -> list[object]:
        return await self._run(commands, wants_results=True)

    async def _run(self, commands: Sequence[Command], *, wants_results: bool) -> list[object]:
        running = self._thread.submit(self._links.run_everywhere, commands, self._execute, wants_results=wants_results)
        return await asyncio.wrap_future(running)

    def _execute(self, command: Command) -> object:
        if self._own_worker is None:
            self._own_worker = self._make_worker()
        return command.run(self._own_worker)

    def _follow(self) -> None:
        """Executes host 0's commands until it ends the run."""
        with self.catching_stop_signals():
            self._links.follow(lambda command: self._thread.submit(self._execute, command).result())


@contextmanager
def join(config: HostsConfig, make_worker: Callable[[], Worker]) -> Iterator[Hosts[Worker]]:
    """Joins the cluster. Host 0 runs the with-block; the other hosts execute its commands until it ends.

    They then enter the block themselves, with nothing left to do.
    """
    with keeping_freed_memory_on_cpu():
        cluster.start(config)
    hosts = Hosts(make_worker, config)
    with hosts._thread, hosts._links:
        if not hosts.is_leader:
            hosts._follow()
        # A command whose caller has been cancelled may still be running. The other hosts must stay until it ends.
        try:
            yield hosts
        except Stopped:
            hosts._thread.shutdown()
            raise
        hosts._thread.shutdown()

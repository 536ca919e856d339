"""Spreads a reward's calls over workers, and replaces those that die or hang.

A worker runs many calls at once, so that a reward that waits on a server needs no process for each. When it dies, any
of them may be at fault. Each is then run again with a worker to itself, and only one that fails there has failed.
"""

import asyncio
import logging
import os
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxrl.errors import UserError
from jaxrl.rewards.function_runner import BlockedLoop
from jaxrl.rewards.types import Scored
from jaxrl.rewards.workers.messages import Loaded
from jaxrl.rewards.workers.process import WorkerDied, WorkerProcess

log = logging.getLogger("jaxrl")

_FROZEN_SECONDS = 5.0  # A worker times its own calls out. If it is this late, some call holds its interpreter.


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess = field(default_factory=WorkerProcess)
    calls: int = 0  # in progress
    is_reserved: bool = False  # for its one call
    is_retired: bool = False  # takes no more calls, and is killed after its last


class _NotAtFault(Exception):
    """A call failed for a reason that may lie with another."""


class WorkerPool:
    """Up to `size` workers, which start as they are needed. Use it from one event loop.

    `loader` returns a pickled function that loads the reward. With `one_call_each`, no worker ever runs two calls.
    """

    def __init__(self, loader: Callable[[], bytes], size: int, *, one_call_each: bool = False) -> None:
        self.size = size
        self._loader = loader
        self._one_call_each = one_call_each
        self._state: list[str] = []
        self._fatal: deque[int] = deque(maxlen=256)  # hashes of responses that ended a worker, and may be retried
        self._workers: list[_Worker] = []
        self._calls: set[asyncio.Task[Scored]] = set()
        self._queue = asyncio.Lock()  # first come, first served, or a call that needs a whole worker could starve
        self._worker_freed = asyncio.Event()

    async def start(self) -> Loaded:
        """Loads the reward in a first worker. Raises UserError or WorkerDied."""
        self._workers.append(_Worker())
        loaded = await self._workers[0].process.load(self._loader())
        self._state = loaded.state
        return loaded

    async def call(self, response: bytes, timeout: float) -> Scored:
        """As `Runner.call`, for a pickled response. Waiting for a worker to be free or to start is not timed."""
        alone = self._one_call_each or hash(response) in self._fatal
        while True:
            loader = self._loader()
            worker = await self._take_worker(alone=alone)
            # The call outlives a caller who is cancelled, since its worker must be watched until it replies.
            cancelled = asyncio.get_running_loop().create_future()
            call = asyncio.create_task(self._call_on(worker, loader, response, timeout, cancelled))
            self._calls.add(call)
            call.add_done_callback(self._forget)
            try:
                return await asyncio.shield(call)
            except asyncio.CancelledError:
                cancelled.set_result(None)
                raise
            except _NotAtFault:
                alone = True

    async def close(self) -> None:
        await asyncio.gather(*(worker.process.close() for worker in self._workers))
        await asyncio.gather(*self._calls, return_exceptions=True)

    async def _take_worker(self, *, alone: bool) -> _Worker:
        async with self._queue:
            while not (worker := self._choose_worker(alone=alone)):
                self._worker_freed.clear()
                await self._worker_freed.wait()
        worker.calls += 1
        worker.is_reserved = alone
        return worker

    def _choose_worker(self, *, alone: bool) -> _Worker | None:
        """An idle worker, or else a new one, or else the least busy."""
        self._workers = [worker for worker in self._workers if not worker.process.has_ended]
        in_service = self._in_service()
        shared = [worker for worker in in_service if not worker.is_reserved]
        least_busy = min(shared, key=lambda worker: worker.calls, default=None)
        if least_busy and not least_busy.calls:
            return least_busy
        if len(in_service) < self.size:
            self._workers.append(_Worker())
            return self._workers[-1]
        return None if alone else least_busy

    def _in_service(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.process.is_alive and not worker.is_retired]

    async def _call_on(
        self, worker: _Worker, loader: bytes, response: bytes, timeout: float, cancelled: asyncio.Future[None]
    ) -> Scored:
        try:
            await self._load(worker, loader)
            # A plain function cannot be cancelled, so one that must run alone keeps its worker until it returns.
            return await self._watch(worker, response, timeout, None if worker.is_reserved else cancelled)
        except WorkerDied as death:
            self._lose(worker, response, str(death))
            raise RuntimeError(f"its process {death}") from None
        finally:
            worker.calls -= 1
            worker.is_reserved = False
            if worker.is_retired and not worker.calls:
                worker.process.kill()
            self._worker_freed.set()

    async def _load(self, worker: _Worker, loader: bytes) -> None:
        try:
            await worker.process.load(loader)
        except UserError as error:
            worker.is_retired = True
            others = len(self._in_service())
            if not others:
                raise
            if others < self.size:  # as when the reward's file takes a port or a lock
                log.warning("The reward stays in %d worker(s), because another failed: %s", others, error)
                self.size = others
            raise _NotAtFault from None

    async def _watch(
        self, worker: _Worker, response: bytes, timeout: float, cancelled: asyncio.Future[None] | None
    ) -> Scored:
        """Makes the call. A hung one ends with its process, unless that still answers and has state to lose."""
        has_nothing_to_lose = worker.is_reserved and not self._state
        try:
            async with asyncio.timeout(timeout if has_nothing_to_lose else timeout + _FROZEN_SECONDS) as deadline:
                return await worker.process.call(response, timeout, cancelled)
        except (TimeoutError, BlockedLoop):
            if deadline.expired():
                self._lose(worker, response, "froze")
            elif not self._state:
                worker.is_retired = True
            raise

    def _lose(self, worker: _Worker, response: bytes, how: str) -> None:
        """Gives up a dead or frozen worker. Raises `_NotAtFault` unless this response's call was its only one."""
        was_alone = worker.calls == 1 and not worker.is_retired
        if self._state and not worker.is_retired:
            log.warning("The reward's worker %s, so `%s` starts anew.", how, self._state[0])
        worker.is_retired = True
        worker.process.kill()
        if not was_alone:
            raise _NotAtFault from None
        self._fatal.append(hash(response))

    def _forget(self, call: asyncio.Task[Scored]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()  # or asyncio would report that of a call that nobody awaits

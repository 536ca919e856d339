"""Spreads a reward's calls over workers, and replaces those that die or hang.

A worker runs many calls at once, so that a reward that waits on a server can have more calls than there are cores. When
it dies, any of them may be at fault. They are then run again in ever smaller company, until one fails alone.
"""

import asyncio
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from jaxrl.errors import UserError
from jaxrl.rewards.encoded import EncodedResponse
from jaxrl.rewards.function_runner import BlockedLoop
from jaxrl.rewards.types import Scored
from jaxrl.rewards.workers.messages import Loaded
from jaxrl.rewards.workers.process import WorkerDied, WorkerProcess

log = logging.getLogger("jaxrl")

Result = TypeVar("Result")

_GRACE_SECONDS = 5.0  # A worker times its own calls out. If it is this late, some call holds its interpreter.
_LEAST_SECONDS_TO_LOAD = 300.0
_WARMED_UP = 2  # workers that may start before any call
_SPLIT_AFTER_A_DEATH = 4  # The calls that a worker had are run again in this many batches.


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess = field(default_factory=WorkerProcess)
    is_loaded: bool = False
    is_retired: bool = False  # takes no more calls, and is killed after its last
    call_limits: list[float] = field(default_factory=list)  # for each call in progress: how many it may be one of
    calls_at_death: int = 0

    def has_room(self, limit: float) -> bool:
        return self.is_loaded and len(self.call_limits) < min([limit, *self.call_limits])


class _RetryCall(Exception):
    """A call's worker died while it had others too."""


class WorkerPool:
    """Up to `size` workers, which start as they are needed. Use it from one event loop.

    `pickled_loader` gives a pickled function that loads the reward. With `one_call_each`, no worker runs two calls.
    """

    def __init__(self, pickled_loader: Callable[[], bytes], size: int, *, one_call_each: bool = False) -> None:
        self.size = size
        self._pickled_loader = pickled_loader
        self._call_limit = 1 if one_call_each else math.inf
        self._state: list[str] = []
        self._seconds_to_load = _LEAST_SECONDS_TO_LOAD
        self._load_error = ""  # of a worker that left none in service
        self._crashing_responses: deque[int] = deque(maxlen=256)  # their hashes, so that a retry runs alone
        self._workers: list[_Worker] = []
        self._tasks: set[asyncio.Task] = set()
        self._waiting_calls = 0
        self._queue = asyncio.Lock()  # first come, first served, or a call that needs a whole worker could starve
        self._changed = asyncio.Event()

    async def start(self) -> Loaded:
        """Loads the reward in a first worker. Raises UserError or WorkerDied."""
        started_at = time.monotonic()
        worker = _Worker()
        self._workers.append(worker)
        loaded = await worker.process.load(self._pickled_loader())
        worker.is_loaded = True
        self._state = loaded.state
        self._seconds_to_load += 10 * (time.monotonic() - started_at)
        return loaded

    def warm_up(self) -> None:
        """Starts the first workers in the background."""
        self._start_workers(self._pickled_loader(), _WARMED_UP)

    async def call(self, response: bytes, timeout: float, encoded: Sequence[EncodedResponse] = ()) -> Scored:
        """As `Runner.call`, for a pickled response. Waiting for a worker to be free or to start is not timed.

        If it was pickled blank, the worker decodes `encoded`, which get their texts.
        """
        limit = 1 if hash(response) in self._crashing_responses else self._call_limit
        while True:
            loader = self._pickled_loader()
            worker = await self._take_worker(loader, limit)
            # The call outlives a caller who is cancelled, since its worker must be watched until it replies.
            cancelled = asyncio.get_running_loop().create_future()
            call = self._in_background(self._call_on(worker, limit, loader, response, encoded, timeout, cancelled))
            try:
                return await asyncio.shield(call)
            except asyncio.CancelledError:
                cancelled.set_result(None)
                raise
            except _RetryCall:
                limit = math.ceil(worker.calls_at_death / _SPLIT_AFTER_A_DEATH)

    async def close(self) -> None:
        for worker in self._workers:
            worker.is_retired = True
            if not worker.is_loaded:  # It has had no call, and would first finish loading.
                worker.process.kill()
        await asyncio.gather(*(worker.process.close() for worker in self._workers))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _take_worker(self, loader: bytes, limit: float) -> _Worker:
        """Returns the least busy worker that has room. If none is idle, more start meanwhile."""
        self._waiting_calls += 1
        try:
            async with self._queue:
                while True:
                    if error := self._load_error:
                        self._load_error = ""
                        raise RuntimeError(error)
                    self._start_workers(loader, self._waiting_calls)
                    with_room = [worker for worker in self._in_service() if worker.has_room(limit)]
                    if with_room:
                        break
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._waiting_calls -= 1
        worker = min(with_room, key=lambda worker: len(worker.call_limits))
        worker.call_limits.append(limit)
        return worker

    def _start_workers(self, loader: bytes, calls: int) -> None:
        """Starts one for each of the waiting `calls` that no idle or starting worker is there for."""
        self._workers = [worker for worker in self._workers if not worker.process.has_ended]
        in_service = self._in_service()
        spare = sum(not worker.call_limits for worker in in_service)
        for _ in range(min(calls - spare, self.size - len(in_service))):
            self._workers.append(_Worker())
            self._in_background(self._load(self._workers[-1], loader))

    def _in_service(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.process.is_alive and not worker.is_retired]

    async def _load(self, worker: _Worker, loader: bytes) -> None:
        try:
            await asyncio.wait_for(worker.process.load(loader), self._seconds_to_load)
            worker.is_loaded = True
        except WorkerDied as death:
            self._give_up_loading(worker, f"its process {death} as it started", stop_growing=False)
        except (UserError, TimeoutError) as error:  # as when the reward's file takes a port or a lock
            self._give_up_loading(worker, str(error) or "it did not load in time", stop_growing=True)
        self._changed.set()

    def _give_up_loading(self, worker: _Worker, cause: str, *, stop_growing: bool) -> None:
        if worker.is_retired:
            return
        worker.is_retired = True
        worker.process.kill()
        others = len(self._in_service())
        if not others and self._waiting_calls:
            self._load_error = cause
        elif stop_growing and 0 < others < self.size:
            log.warning("The reward stays in %d worker(s), because another failed: %s", others, cause)
            self.size = others

    async def _call_on(
        self,
        worker: _Worker,
        limit: float,
        loader: bytes,
        response: bytes,
        encoded: Sequence[EncodedResponse],
        timeout: float,
        cancelled: asyncio.Future[None],
    ) -> Scored:
        """Makes the call. A hung one ends with its process, unless that still answers and holds state."""
        grace = 0 if limit == 1 and not self._state else _GRACE_SECONDS
        try:
            await worker.process.load(loader)  # in case the reward has changed
            async with asyncio.timeout(timeout + grace) as deadline:
                return await worker.process.call(response, encoded, timeout, cancelled)
        except WorkerDied as death:
            self._discard(worker, response, str(death))
            raise RuntimeError(f"its process {death}") from None
        except (TimeoutError, BlockedLoop):
            if deadline.expired():
                self._discard(worker, response, "froze")
            elif not self._state:
                worker.is_retired = True
            raise
        finally:
            worker.call_limits.remove(limit)
            if worker.is_retired and not worker.call_limits:
                worker.process.kill()
            self._changed.set()

    def _discard(self, worker: _Worker, response: bytes, how: str) -> None:
        """Gives up a dead or frozen worker. Raises `_RetryCall` unless this response's call was its only one."""
        if self._state and not worker.is_retired:
            log.warning("The reward's worker %s, so `%s` starts anew.", how, self._state[0])
        # One that was retired has a hung call too, which may be the cause.
        worker.calls_at_death = worker.calls_at_death or len(worker.call_limits) + worker.is_retired
        worker.is_retired = True
        worker.process.kill()
        if worker.calls_at_death > 1:
            raise _RetryCall from None
        self._crashing_responses.append(hash(response))

    def _in_background(self, work: Coroutine[object, None, Result]) -> asyncio.Task[Result]:
        def forget(task: asyncio.Task) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # or asyncio would report that of a call that nobody awaits

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task

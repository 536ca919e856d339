"""Calls a reward function, plain or async, so that one call that hangs costs only that call."""

import asyncio
import contextlib
import faulthandler
import inspect
import weakref
from collections.abc import Awaitable, Iterator
from pathlib import Path

from jaxrl.rewards.encoded import decoded
from jaxrl.rewards.results import to_score, to_scores
from jaxrl.rewards.threads import Interrupted, interrupt, start_call, start_loop
from jaxrl.rewards.types import Reward, Scored, Subject
from jaxrl.user_code import describe_error

_BLOCKED_SECONDS = 1.0  # An event loop that runs no callback for this long after a time-out is blocked.
_FROZEN_SECONDS = 30.0  # If a time-out is this late, some call is holding the interpreter's lock.


class BlockedLoop(Exception):
    """An async call kept the event loop from all the others."""


class FunctionRunner:
    """Runs reward functions away from the caller's event loop, which stays free to time it out.

    Each call starts in a thread of its own. If it returns an awaitable, that is awaited on a second event loop. Use a
    runner from one event loop only.
    """

    def __init__(self) -> None:
        self._loop, self._thread = start_loop()  # Shared by all async calls, so that they can share a client.
        self._unblocking = asyncio.Lock()
        self._blocking_tasks: weakref.WeakSet[asyncio.Task] = weakref.WeakSet()

    async def call(self, reward: Reward, response: Subject, timeout: float) -> Scored:
        """Raises TimeoutError, BlockedLoop, or an error that describes the function's."""
        deadline = asyncio.get_running_loop().time() + timeout
        result = await self._call_in_thread(reward, response, deadline)
        if inspect.isawaitable(result):
            result = await self._await_on_loop(result, reward.file, deadline)
        try:
            return to_scores(result, len(response)) if isinstance(response, list) else to_score(result)
        except Exception as error:  # The user's own kind of error might not reach another process.
            raise ValueError(str(error)) from None

    async def close(self) -> None:
        self._stop_loop(after=0.1)  # Cancelled calls get time to clean up.

    async def _call_in_thread(self, reward: Reward, response: Subject, deadline: float) -> object:
        def run() -> object:
            try:
                return reward.function(response, **reward.arguments)
            except BaseException as error:  # Even sys.exit() or a stray cancellation is only this call's failure.
                raise RuntimeError(describe_error(error, reward.file)) from None

        future, thread = start_call(run)
        try:
            async with asyncio.timeout_at(deadline):
                return await asyncio.wrap_future(future)
        finally:
            if not future.done():  # A cancelled call, too, has until its deadline.
                asyncio.get_running_loop().call_at(deadline, interrupt, thread)

    async def _await_on_loop(self, result: Awaitable[object], file: Path | None, deadline: float) -> object:
        task: asyncio.Task | None = None

        async def run() -> object:
            nonlocal task
            task = asyncio.current_task()
            try:
                return await result
            except Interrupted:
                raise BlockedLoop from None
            except BaseException as error:
                if task and task.cancelling():
                    raise asyncio.CancelledError from None
                raise RuntimeError(describe_error(error, file)) from None

        try:
            async with asyncio.timeout_at(deadline):
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop))
        except TimeoutError:
            await self._unblock()
            if task in self._blocking_tasks:
                raise BlockedLoop from None
            raise

    async def _unblock(self) -> None:
        """Frees the event loop if a task is blocking it, by interrupting that task.

        A new loop is the last resort, since clients that were made on the old one may not work on it.
        """
        async with self._unblocking:
            if await self._loop_responds():
                return
            if blocker := asyncio.current_task(self._loop):
                self._blocking_tasks.add(blocker)
            interrupt(self._thread)
            if not await self._loop_responds():
                self._stop_loop(after=_BLOCKED_SECONDS)
                self._loop, self._thread = start_loop()

    async def _loop_responds(self) -> bool:
        responded = asyncio.Event()
        caller = asyncio.get_running_loop()

        def respond() -> None:
            if not caller.is_closed():
                caller.call_soon_threadsafe(responded.set)

        self._loop.call_soon_threadsafe(respond)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(responded.wait(), _BLOCKED_SECONDS)
        return responded.is_set()

    def _stop_loop(self, after: float) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, after, self._loop.stop)


class LocalRunner:
    """Runs one reward in the trainer's own process."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._runner = FunctionRunner()
        self._calls_in_progress = 0

    async def call(self, response: Subject, timeout: float) -> Scored:
        subject = response if self._reward.reads_only_text else decoded(response)
        with self._reporting_a_freeze(timeout):
            return await self._runner.call(self._reward, subject, timeout)

    async def close(self) -> None:
        await self._runner.close()

    @contextlib.contextmanager
    def _reporting_a_freeze(self, timeout: float) -> Iterator[None]:
        """Prints every thread's stack if the process freezes.

        One endless regex match or power holds the interpreter's lock. Only faulthandler's thread can then say where.
        """
        faulthandler.dump_traceback_later(min(timeout, 1e6) + _FROZEN_SECONDS, file=2)
        self._calls_in_progress += 1
        try:
            yield
        finally:
            self._calls_in_progress -= 1
            if not self._calls_in_progress:
                faulthandler.cancel_dump_traceback_later()

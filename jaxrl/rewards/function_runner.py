"""Calls a reward function, plain or async, so that one call that hangs costs only that call."""

import asyncio
import contextlib
import faulthandler
import inspect
import weakref
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.rewards.threads import Interrupted, interrupt, start_call, start_loop
from jaxrl.rewards.types import Response
from jaxrl.user_code import describe_error

_BLOCKED_SECONDS = 1.0  # An event loop that does not turn for this long after a time-out is blocked.
_FROZEN_SECONDS = 30.0  # A time-out that is this late cannot get hold of the interpreter.


class BlockedLoop(Exception):
    """An async call kept the event loop from all the others."""


class FunctionRunner:
    """Runs the function away from the caller's loop, which stays free to time it out. Use it from that one loop."""

    def __init__(self, function: Callable[[Response], Any], file: str | Path = "") -> None:
        self._function, self._file = function, file
        self._loop, self._thread = start_loop()  # Shared by all async calls, so that they can share a client.
        self._unblocking = asyncio.Lock()
        self._blockers: weakref.WeakSet[asyncio.Task] = weakref.WeakSet()
        self._calls = 0

    async def call(self, response: Response, timeout: float) -> Any:
        deadline = asyncio.get_running_loop().time() + timeout
        with self._reporting_a_freeze(timeout):
            result = await self._in_thread(response, deadline)
            return await self._on_loop(result, deadline) if inspect.isawaitable(result) else result

    async def close(self) -> None:
        self._stop_loop(after=0.1)  # Cancelled calls get time to clean up.

    async def _in_thread(self, response: Response, deadline: float) -> Any:
        def run() -> Any:
            try:
                return self._function(response)
            except BaseException as error:  # Even sys.exit() or a stray cancellation is only this call's failure.
                raise RuntimeError(describe_error(error, self._file)) from None

        future, thread = start_call(run)
        try:
            async with asyncio.timeout_at(deadline):
                return await asyncio.wrap_future(future)
        finally:
            if not future.done():  # A cancelled call, too, has until its deadline.
                asyncio.get_running_loop().call_at(deadline, interrupt, thread)

    async def _on_loop(self, result: Awaitable[Any], deadline: float) -> Any:
        task: Any = None

        async def run() -> Any:
            nonlocal task
            task = asyncio.current_task()
            try:
                return await result
            except Interrupted:
                raise BlockedLoop from None
            except BaseException as error:
                if task.cancelling():
                    raise asyncio.CancelledError from None
                raise RuntimeError(describe_error(error, self._file)) from None

        try:
            async with asyncio.timeout_at(deadline):
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop))
        except TimeoutError:
            await self._unblock()
            if task in self._blockers:
                raise BlockedLoop from None
            raise

    async def _unblock(self) -> None:
        """A new loop is the last resort, since clients that were made on the old one may not work on it."""
        async with self._unblocking:
            if await self._loop_turns():
                return
            if blocker := asyncio.current_task(self._loop):
                self._blockers.add(blocker)
            interrupt(self._thread)
            if not await self._loop_turns():
                self._stop_loop(after=_BLOCKED_SECONDS)
                self._loop, self._thread = start_loop()

    async def _loop_turns(self) -> bool:
        turned = asyncio.Event()
        caller = asyncio.get_running_loop()
        self._loop.call_soon_threadsafe(lambda: caller.is_closed() or caller.call_soon_threadsafe(turned.set))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(turned.wait(), _BLOCKED_SECONDS)
        return turned.is_set()

    def _stop_loop(self, after: float) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, after, self._loop.stop)

    @contextlib.contextmanager
    def _reporting_a_freeze(self, timeout: float) -> Iterator[None]:
        """One endless regex match or power holds the interpreter. Only faulthandler's thread can then say where."""
        faulthandler.dump_traceback_later(min(timeout, 1e6) + _FROZEN_SECONDS, file=2)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                faulthandler.cancel_dump_traceback_later()

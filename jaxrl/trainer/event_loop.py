"""The event loop on which host 0 runs episodes."""

import asyncio
import concurrent.futures
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from typing import Self, TypeVar

from jaxrl.rollout.tool_threads import ToolThreads

Result = TypeVar("Result")

_SECONDS_TO_CANCEL = 2


class EventLoop(ABC):
    """A run's own event loop, for as long as this is entered."""

    def __init__(self, tool_threads: int) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ToolThreads(tool_threads))
        self._thread = threading.Thread(target=self._serve, name="jaxrl-loop", daemon=True)
        self._closing = False
        self._running_in = threading.get_ident()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.run(_cancel_other_tasks()):
            self._close()
        elif not self._thread.is_alive():
            # A task that ignores being cancelled is left behind, like a thread. Destroying it could hang too.
            self._thread.start()

    @abstractmethod
    def run(self, coroutine: Coroutine[object, None, Result]) -> Result:
        """Runs a coroutine on the loop, and waits for its result. A `KeyboardInterrupt` meanwhile cancels it."""

    def is_blocked_for(self, seconds: float) -> bool:
        """Waits that long for the loop to run a callback. Call it from another thread."""
        responded = threading.Event()
        self._loop.call_soon_threadsafe(responded.set)
        return not responded.wait(seconds) and self._loop.is_running()

    def current_call(self) -> str:
        """The last lines of the stack of the loop's thread."""
        return "".join(traceback.format_stack(sys._current_frames()[self._running_in], limit=8)).rstrip()

    def _serve(self) -> None:
        self._running_in = threading.get_ident()
        while not self._closing:
            # These two stop a loop when a task raises them. They also reach whatever awaits that task.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _close(self) -> None:
        self._closing = True
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()


class ForegroundLoop(EventLoop):
    """Runs in the caller's thread. So an episode may use signals, and objects that are bound to that thread."""

    def run(self, coroutine: Coroutine[object, None, Result]) -> Result:
        task = self._loop.create_task(coroutine)
        try:
            while not task.done():
                # `sys.exit` in any task stops the loop. It also reaches whatever awaits that task.
                with suppress(SystemExit):
                    self._loop.run_until_complete(task)
            return task.result()
        finally:
            task.cancel()


class BackgroundLoop(EventLoop):
    """Runs in a thread of its own. So a fleet goes on sampling between calls, and the caller may have a loop too."""

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def run(self, coroutine: Coroutine[object, None, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            # In short waits, because a signal that the system gives to another thread would not wake this one.
            while not future.done():
                concurrent.futures.wait([future], timeout=0.1)
        finally:
            future.cancel()
        return future.result()


def make_event_loop(tool_threads: int, *, between_calls: bool = False) -> EventLoop:
    """A loop in this thread, unless it has to go on `between_calls`, or the thread has one, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        if not between_calls:
            return ForegroundLoop(tool_threads)
    return BackgroundLoop(tool_threads)


async def _cancel_other_tasks() -> bool:
    """Returns whether they have all ended."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_SECONDS_TO_CANCEL)
    if not all(task.done() for task in tasks):
        return False
    await asyncio.get_running_loop().shutdown_asyncgens()
    return True

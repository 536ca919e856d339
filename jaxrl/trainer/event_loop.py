"""The event loop on which host 0 runs episodes."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Self, TypeVar

from jaxrl.rollout.tool_threads import ToolThreads

Result = TypeVar("Result")


class EventLoopThread:
    """An event loop in a thread of its own, for as long as this is entered.

    So a fleet goes on sampling between calls of `run`, and the caller may have a running loop, as a notebook has.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ToolThreads())
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="jaxrl-loop", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop)
        self._thread.join()

    def run(self, coroutine: Coroutine[object, None, Result]) -> Result:
        """Runs a coroutine on the loop, and waits for its result. A `KeyboardInterrupt` meanwhile cancels it."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            # In short waits, because a signal that the system gives to another thread would not wake this one.
            while not future.done():
                concurrent.futures.wait([future], timeout=0.1)
        finally:
            future.cancel()
        return future.result()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # which cancels what is left, and closes the loop
            while not self._closing:
                # These two stop a loop when a task raises them. They also reach the caller, through that task.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()

    def _stop(self) -> None:
        self._closing = True
        self._loop.stop()

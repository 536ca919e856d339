"""Calls one environment's methods, plain or async, without blocking the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from jaxrl.config.values import FunctionSpec
from jaxrl.rollout.episodes.failures import failing_the_episode


class Instance:
    """One episode's environment. An error in any of its calls is raised as `EpisodeFailed`.

    All its plain calls run on one thread of its own, since a database connection or a browser may be bound to the
    thread that made it. `slots` bounds how many such calls run at once, over all environments.
    """

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self.environment: Any = None
        self._slots = slots
        self._thread = _CallThread()

    async def make(self, make: Callable[..., object], row: dict[str, Any], origin: FunctionSpec) -> None:
        def keep() -> object:
            # Kept by the thread, so that it is closed even if the episode is cancelled while it is being made.
            self.environment = make(row)
            return self.environment

        is_async = inspect.iscoroutinefunction(make)
        self.environment = await self._run(partial(make, row) if is_async else keep, origin)

    async def call(self, name: str, *args: object, **kwargs: object) -> object:
        return await self._run(partial(getattr(self.environment, name), *args, **kwargs), self._origin(name))

    async def close(self) -> None:
        """Closes the environment, after any call that a cancelled episode left running."""
        queued = self._thread.submit(self._call_close)
        self._thread.end()
        awaited = False

        async def finish() -> None:
            nonlocal awaited
            result = await asyncio.shield(asyncio.wrap_future(queued))
            if inspect.isawaitable(result):
                again = awaited
                awaited = True
                with failing_the_episode(self._origin("close")):
                    await (self.environment.close() if again else result)

        try:
            await finish()
        except asyncio.CancelledError:  # A run that ends cancels its episodes, and then all that is still going on.
            await finish()
            raise

    async def _run(self, call: Callable[[], object], origin: FunctionSpec) -> object:
        with failing_the_episode(origin):
            if inspect.iscoroutinefunction(call):
                return await call()
            async with self._slots:
                result = await asyncio.wrap_future(self._thread.submit(partial(_guarded, call, origin)))
            return await result if inspect.isawaitable(result) else result

    def _call_close(self) -> object:
        close = getattr(self.environment, "close", None)
        if inspect.iscoroutine(self.environment) or not callable(close):
            return None
        return _guarded(close, self._origin("close"))

    def _origin(self, name: str) -> FunctionSpec:
        """The method whose file an error's line is taken from: the environment's own, inside any of Gym's wrappers."""
        inner = getattr(self.environment, "unwrapped", None)
        return getattr(inner, name, None) or getattr(self.environment, name)


def _guarded(call: Callable[[], object], origin: FunctionSpec) -> object:
    """Converts an error on the thread that raised it, since asyncio's futures cannot carry a `StopIteration`."""
    with failing_the_episode(origin):
        return call()


class _CallThread:
    """Runs calls in order. Unlike an executor's, its thread does not keep the process alive if a call hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future, Callable[[], object]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jaxrl-environment", daemon=True)

    def submit(self, call: Callable[[], object]) -> Future:
        if self._thread.ident is None:
            self._thread.start()
        future: Future = Future()
        self._calls.put((future, call))
        return future

    def end(self) -> None:
        """Lets the thread end after the calls so far."""
        self._calls.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)

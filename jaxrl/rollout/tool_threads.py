"""The threads behind `asyncio.to_thread` in episodes."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ToolThreads(ThreadPoolExecutor):
    """Runs up to `most` calls at once. A call that nobody waits for any more does not count.

    Otherwise a few tools that hang in episodes that have timed out would block all others, and the process's exit.
    It is a `ThreadPoolExecutor` only because an event loop accepts no other class.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self._lock = threading.RLock()
        self._waiting: deque[Callable[[], None]] = deque()
        self._running: set[Future] = set()

    def submit(
        self, function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Result]:
        # The future is never marked as running, so that cancelling it works at any time.
        future: Future[Result] = Future()
        future.add_done_callback(self._start_more)
        with self._lock:
            self._waiting.append(partial(self._start, future, partial(function, *args, **kwargs)))
        self._start_more(None)
        return future

    def _start_more(self, ended: Future | None) -> None:
        with self._lock:
            self._running.discard(ended)
            while self._waiting and len(self._running) < self._most:
                self._waiting.popleft()()

    def _start(self, future: Future[Result], call: Callable[[], Result]) -> None:
        if not future.cancelled():
            self._running.add(future)
            threading.Thread(target=_run, args=(future, call), name="jaxrl-tool", daemon=True).start()


def _run(future: Future[Result], call: Callable[[], Result]) -> None:
    try:
        deliver = partial(future.set_result, call())
    except BaseException as error:
        deliver = partial(future.set_exception, error)
    if future.set_running_or_notify_cancel():
        deliver()

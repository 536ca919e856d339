"""Threads for code that may never return. None of them keeps the process from exiting."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any


class Interrupted(BaseException):
    """Not an Exception, so that `except Exception` in a loop of retries lets it through."""


def start_call(function: Callable[[], Any]) -> tuple[Future, threading.Thread]:
    """Not in a pool: a hung call would use up one of its threads for good, and block the exit."""
    future: Future = Future()

    def run() -> None:
        with contextlib.suppress(Interrupted):
            if future.set_running_or_notify_cancel():
                try:
                    result = function()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

    thread = threading.Thread(target=run, name="jaxrl-reward", daemon=True)
    thread.start()
    return future, thread


def start_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """An event loop that runs until it is told to stop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Unpooled())

    def run() -> None:
        while not loop.is_closed():
            with contextlib.suppress(SystemExit, KeyboardInterrupt, Interrupted):  # A task passes these on to its loop.
                loop.run_forever()
                loop.close()

    return loop, start_call(run)[1]


def interrupt(thread: threading.Thread) -> None:
    """Raises Interrupted in the thread when it next runs Python, so that it stops competing for the interpreter."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))


class _Unpooled(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. A loop accepts no other class of executor."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return start_call(partial(function, *args, **kwargs))[0]

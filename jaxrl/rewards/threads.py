"""Threads for code that may never return. None of them keeps the process from exiting."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Interrupted(BaseException):
    """Ends a call that ran past its time-out. It is no Exception, so that a user's `except Exception` lets it pass."""


def start_call(function: Callable[[], T]) -> tuple[Future[T], threading.Thread]:
    """Calls the function in a new daemon thread. In a pool, a hung call would keep its thread and block the exit."""
    future: Future[T] = Future()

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
    """Starts an event loop in a new daemon thread, where it runs until it is told to stop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadPerCall())

    def run() -> None:
        while not loop.is_closed():
            with contextlib.suppress(SystemExit, KeyboardInterrupt, Interrupted):  # A task passes these on to its loop.
                loop.run_forever()
                loop.close()

    _, thread = start_call(run)
    return loop, thread


def interrupt(thread: threading.Thread) -> None:
    """Raises Interrupted in the thread when it next runs Python, so that it stops competing for the interpreter."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))


class _ThreadPerCall(ThreadPoolExecutor):
    """Gives each `asyncio.to_thread` a daemon thread. It is a ThreadPoolExecutor only because a loop demands one."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future, _ = start_call(partial(function, *args, **kwargs))
        return future

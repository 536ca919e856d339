"""Keeps users' code in the trainer's process from ending a run in silence, or with the status of success."""

import faulthandler
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


@contextmanager
def reporting_sudden_exits() -> Iterator[None]:
    """While this is entered, a crash prints where it happened, and `os._exit(0)` says so and exits with 1.

    A launcher takes status 0 to mean that the last step is saved. No handler sees `os._exit`, so it is replaced.
    """
    if not faulthandler.is_enabled():
        faulthandler.enable(file=2)
    real_exit = os._exit
    own_process = os.getpid()

    def exit_now(status: int) -> NoReturn:
        if status % 256 == 0 and os.getpid() == own_process and os._exit is exit_now:  # A forked child ends this way.
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
            print(f"Error: os._exit({status}) ended the run early ({place}).", file=sys.stderr, flush=True)
            status = 1
        real_exit(status)

    os._exit = exit_now
    try:
        yield
    finally:
        os._exit = real_exit

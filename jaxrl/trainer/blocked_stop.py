"""Stops a run whose event loop is blocked, as by `time.sleep` or `requests.get` in an episode.

The loop is what normally notices a stop signal. A preemption does not wait for it.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.errors import Stopped
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.trainer import Trainer

log = logging.getLogger("jaxrl")

_POLL_SECONDS = 0.2
_SECONDS_BLOCKED_BEFORE_SAVING = 1
_SECONDS_BLOCKED_BEFORE_EXITING = 3  # after the save


@contextmanager
def stopping_when_blocked(trainer: Trainer, loop: EventLoop) -> Iterator[None]:
    """While this is entered, a thread saves and exits on a stop signal if the loop cannot."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if trainer.hosts.stop_signal and loop.is_blocked_for(_SECONDS_BLOCKED_BEFORE_SAVING):
                _save_and_exit(trainer, loop)

    watcher = threading.Thread(target=watch, name="jaxrl-stop", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _save_and_exit(trainer: Trainer, loop: EventLoop) -> None:
    """Returns if the loop comes back, to stop the run itself."""
    try:
        trainer.save_from_another_thread()
        trainer.run.wait_for_logs()  # or closing the run would raise a failed write, and this thread would never exit
        stop = trainer.run.stopped_by(trainer.hosts.stop_signal)
    except Exception as error:
        stop = Stopped(f"Error: {error}")
    # At a prompt, an exit would lose the user's variables, and a second Ctrl-C interrupts the call.
    if not loop.is_blocked_for(_SECONDS_BLOCKED_BEFORE_EXITING) or hasattr(sys, "ps1"):
        return
    log.warning("A call is blocking the event loop. Give such calls to asyncio.to_thread:\n%s", loop.current_call())
    trainer.hosts.end_run(stop)
    trainer.run.close()
    print(stop, file=sys.stderr, flush=True)
    os._exit(stop.exit_code)

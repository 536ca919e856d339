"""A lock in an object store. Nothing there frees it when its holder dies, so it lapses unless it is renewed."""

import json
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import TypedDict, TypeVar

import tensorstore as ts

from jaxrl.errors import UserError

SECONDS = 60.0  # after its last renewal, a lease lapses
_RENEWALS = 6  # in that time

Result = TypeVar("Result")


class _Claim(TypedDict, total=False):
    """The content of the lease's file. It is empty while nobody holds the lease."""

    holder: str
    renewed: float  # by the holder's clock


class Lease:
    """A claim on the file `name` in `folder`. Each write names the generation that it replaces, so one job wins."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder = folder
        self._name = name
        self._files = ts.KvStore.open(f"{folder}/").result()
        self._me = f"{os.uname().nodename} ({secrets.token_hex(4)})"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        """Takes the lease, after waiting for a dead holder's to lapse. Returns False if the holder is alive."""
        generation, held = self._read()
        # The holder's clock may shorten the wait, but not lengthen it.
        deadline = time.monotonic() + min(SECONDS, held.get("renewed", 0) + SECONDS - time.time())
        while held and time.monotonic() < deadline:
            time.sleep(SECONDS / 60)
            before = generation
            generation, held = self._read()
            if held and generation != before:
                return False
        self._write(generation)
        # A write that was sent twice fails the second time, so its own answer does not say who won.
        if self._own_generation() is None:
            return False
        self._renewer.start()
        return True

    def check(self) -> None:
        """Raises if the lease has passed to another job, as when this one was frozen or cut off for too long."""
        if self._own_generation() is None:
            raise UserError(f"Another job has taken over run_dir {self._folder}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):  # it lapses anyway
            if generation := self._own_generation():
                self._wait(self._files.write(self._name, None, if_equal=generation))

    def _renew(self) -> None:
        while not self._released.wait(SECONDS / _RENEWALS):
            with suppress(OSError):
                if generation := self._own_generation():
                    self._write(generation)

    def _own_generation(self) -> bytes | None:
        """Returns the file's generation if this job holds the lease."""
        generation, held = self._read()
        return generation if held.get("holder") == self._me else None

    def _read(self) -> tuple[bytes, _Claim]:
        found = self._wait(self._files.read(self._name))
        return found.stamp.generation, json.loads(found.value or "{}")  # a copy of a local run has an empty file

    def _write(self, generation: bytes) -> None:
        content = json.dumps({"holder": self._me, "renewed": time.time()})
        self._wait(self._files.write(self._name, content, if_equal=generation))

    def _wait(self, request: "ts.Future[Result]") -> Result:
        try:
            return request.result()
        except ValueError as error:  # tensorstore's error for every failure
            cause = " ".join(str(error).partition(" [")[0].split())[:300]
            raise OSError(f"Cannot write to run_dir {self._folder}: {cause}") from error

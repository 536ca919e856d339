"""A lock in an object store. Nothing there frees it when its holder dies, so it lapses unless it is renewed."""

import json
import os
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

import tensorstore as ts

from jaxrl.errors import UserError

SECONDS = 60.0
_RENEWALS = 6  # in that time


class Lease:
    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name
        self._files = ts.KvStore.open(f"{folder}/").result()
        self._me = f"{os.uname().nodename} ({secrets.token_hex(4)})"
        self._released, self._renewer = threading.Event(), threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> bool:
        """Waits out a dead holder. False if the holder is alive."""
        generation, held = self._read()
        # The holder's clock may shorten the wait, but not lengthen it.
        deadline = time.monotonic() + min(SECONDS, held.get("renewed", 0) + SECONDS - time.time())
        while held and time.monotonic() < deadline:
            time.sleep(SECONDS / 60)
            before, (generation, held) = generation, self._read()
            if held and generation != before:
                return False
        self._write(generation)
        # A write that was sent twice fails the second time, so its own answer does not say who won.
        if self._mine() is None:
            return False
        self._renewer.start()
        return True

    def check(self) -> None:
        """A holder that was frozen or cut off for too long must not write again."""
        if self._mine() is None:
            raise UserError(f"Another job has taken over run_dir {self._folder}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):  # it lapses anyway
            if generation := self._mine():
                self._wait(self._files.write(self._name, None, if_equal=generation))

    def _renew(self) -> None:
        while not self._released.wait(SECONDS / _RENEWALS):
            with suppress(OSError):
                if generation := self._mine():
                    self._write(generation)

    def _mine(self) -> bytes | None:
        generation, held = self._read()
        return generation if held.get("holder") == self._me else None

    def _read(self) -> tuple[bytes, dict[str, Any]]:
        found = self._wait(self._files.read(self._name))
        return found.stamp.generation, json.loads(found.value or "{}")  # a copy of a local run has an empty file

    def _write(self, generation: bytes) -> None:
        content = json.dumps({"holder": self._me, "renewed": time.time()})
        self._wait(self._files.write(self._name, content, if_equal=generation))

    def _wait(self, request: Any) -> Any:
        try:
            return request.result()
        except ValueError as error:  # tensorstore's error for every failure
            cause = " ".join(str(error).partition(" [")[0].split())[:300]
            raise OSError(f"Cannot write to run_dir {self._folder}: {cause}") from error

"""Keeps one server in the state that the fleet wants, and notices when it dies or comes back."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jaxrl.config import SGLangConfig
from jaxrl.samplers.fleet.server import Reply, Request, Server, ServerFault, Unsuitable

log = logging.getLogger("jaxrl")

# In seconds.
_PROBE_EVERY = 2.0
_SHORTEST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0


@dataclass
class DesiredState:
    """What every server should be doing. The fleet changes it, and each `Member` follows it."""

    store: str  # the weight store's URL
    check: Callable[[dict[str, Any]], None]  # given a server's description, raises `Unsuitable` if it cannot be used
    partial: bool  # new weights interrupt running requests
    version: str | None = None  # the newest that is completely written
    released: bool = False  # the server's GPU memory is left to the trainer


class Member:
    """One server of the fleet, with a task that joins it, probes it and loads its weights.

    `on_change` is called whenever what the server can do has changed.
    """

    def __init__(
        self, server: Server, desired: DesiredState, config: SGLangConfig, on_change: Callable[[], None]
    ) -> None:
        self.server = server
        self.joined = False  # it has passed the checks, and not failed since
        self.fault: ServerFault | None = None  # the latest, until the server has recovered
        self.description: dict[str, Any] = {}  # its latest answer to /jaxrl/describe
        self.released = False
        self.version: str | None = None  # of the weights that it holds
        self.loading: str | None = None  # the version that it is reading from the store
        self.in_flight = 0
        self.wake = asyncio.Event()  # set when the desired state changes
        self._desired = desired
        self._config = config
        self._on_change = on_change
        self._boot = ""
        self._unsuitable: tuple[str, Unsuitable] | None = None  # a boot token, and what a request showed of that boot
        self._ever_joined = False
        self._ever_loaded = False
        self._requests: set[asyncio.Task[Reply]] = set()
        self._request_faults: asyncio.Queue[ServerFault] = asyncio.Queue()
        self._idle_seconds = 0.0
        self._idle_counted_at = time.monotonic()
        self.task = asyncio.create_task(self._supervise())

    @property
    def current(self) -> bool:
        """Whether the server is in the desired state."""
        if not self.joined or self.released != self._desired.released:
            return False
        return self.released or self.version == self._desired.version

    @property
    def has_room(self) -> bool:
        """Whether the server can take another request now."""
        return self.current and self.version is not None and self.in_flight < self._config.concurrency

    @property
    def finishes_responses(self) -> bool:
        """Whether a response that holds a place here may ask for more, even if new weights are waiting."""
        return self.joined and (self.current or not (self._desired.partial or self._desired.released))

    @property
    def refuses_weights(self) -> bool:
        """Whether the server has never loaded a version, and last answered that the request was bad."""
        return not self._ever_loaded and self.fault is not None and self.fault.status == 400

    def reserve(self) -> None:
        """Takes a place for one request."""
        self._count_idle_time()
        self.in_flight += 1

    def unreserve(self) -> None:
        self._count_idle_time()
        self.in_flight -= 1

    def take_idle_time(self) -> float:
        """Seconds with no request in flight, since the last call."""
        self._count_idle_time()
        seconds = self._idle_seconds
        self._idle_seconds = 0.0
        return seconds

    async def generate(self, request: Request) -> Reply:
        """Sends a request in a reserved place. Raises `ServerFault` if the server fails or is dropped meanwhile."""
        expected = self.version
        task = asyncio.create_task(self.server.generate(request))
        self._requests.add(task)
        try:
            reply = await task
            if reply.version != expected:
                raise ServerFault(f"it answered with the weights {reply.version!r}, not {expected!r}")
            return reply
        except ServerFault as fault:
            self.report(fault)
            raise
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and caller.cancelling():
                raise
            raise ServerFault(str(self.fault or "it left the list")) from None
        finally:
            self._requests.discard(task)

    def report(self, fault: ServerFault) -> None:
        """Drops the server for what a request has shown. If that is `Unsuitable`, it must restart to join again."""
        if isinstance(fault, Unsuitable):
            self._unsuitable = (self._boot, fault)
        if self.joined:
            self.joined = False
            self._request_faults.put_nowait(fault)

    def _count_idle_time(self) -> None:
        now = time.monotonic()
        if not self.in_flight:
            self._idle_seconds += now - self._idle_counted_at
        self._idle_counted_at = now

    async def _supervise(self) -> None:
        """Joins the server and serves until a fault, again and again."""
        backoff = 0.0
        try:
            while True:
                started = time.monotonic()
                boot = None
                try:
                    boot = await self._join()
                    await self._serve(boot)
                except ServerFault as fault:
                    self._drop(fault)
                # One that is only absent is cheap to ask. One that joins and fails must not take every request.
                answered = boot or isinstance(self.fault, Unsuitable)
                if answered and time.monotonic() - started < _LONGEST_BACKOFF:
                    backoff = min(2 * backoff + _SHORTEST_BACKOFF, _LONGEST_BACKOFF)
                else:
                    backoff = _SHORTEST_BACKOFF
                await asyncio.sleep(backoff)
        finally:
            self.joined = False
            for request in self._requests:
                request.cancel()

    async def _join(self) -> str:
        """Checks the server and resets it. Returns its boot token, which changes when it restarts."""
        boot = await self.server.boot(self._config.silence)
        self._boot = boot
        if self._unsuitable and self._unsuitable[0] == boot:
            raise self._unsuitable[1].with_traceback(None)
        self.description = await self.server.describe(self._desired.store)
        self._desired.check(self.description)
        # An earlier trainer may have left it paused, busy or without its memory.
        await self.server.unpause()
        await self.server.empty()
        await self._set_memory(released=self._desired.released)
        self._request_faults = asyncio.Queue()
        self.version = None
        self.joined = True
        if not self._ever_joined:
            self.fault = None
        self._ever_joined = True
        return boot

    async def _serve(self, boot: str) -> None:
        """Runs until a probe, a change of state or a request meets a fault, and raises that."""
        # Not a TaskGroup, which in Python 3.11 loses a cancellation that meets an error.
        jobs = (self._probe(boot), self._follow_desired_state(), self._request_faults.get())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise done.pop().result() or ServerFault("it stopped")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _probe(self, boot: str) -> None:
        while await self.server.boot(self._config.silence) == boot:
            await asyncio.sleep(min(_PROBE_EVERY, self._config.silence))
        raise ServerFault("it restarted")

    async def _follow_desired_state(self) -> None:
        desired = self._desired
        while True:
            self.wake.clear()
            if self.current:
                if self.fault:
                    log.info("The server %s is back.", self.server.url)
                self.fault = None
                self._on_change()
                await self.wake.wait()
                continue
            await self._drain()
            if desired.released != self.released:
                self.version = None  # released weights come back as noise
                await self._set_memory(released=desired.released)
            elif desired.version:
                await self._load(desired.version)

    async def _set_memory(self, *, released: bool) -> None:
        await self.server.set_memory(released=released)
        self.released = released

    async def _load(self, version: str) -> None:
        self.version = None
        self.loading = version
        await self.server.load(self._desired.store, version)
        self.version = version
        self.loading = None
        self._ever_loaded = True

    async def _drain(self) -> None:
        """Waits until the server holds no request, aborting them if the desired state allows."""
        while self.in_flight:
            # More than once, because a request may still have been on its way.
            if self._desired.partial or self._desired.released:
                await self.server.abort_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.25):
                    while self.in_flight:
                        await asyncio.sleep(0.005)
        await self.server.empty()

    def _drop(self, fault: ServerFault) -> None:
        """Takes the server out of use, and cancels its requests so that they go elsewhere."""
        was_working = self._ever_joined and not self.fault
        is_new_answer = fault.status and str(fault) != str(self.fault)
        if was_working or is_new_answer:
            log.warning("Dropped the server %s: %s.", self.server.url, fault)
        self.fault = fault
        self.joined = False
        self.version = None
        self.loading = None
        for request in self._requests:
            request.cancel()
        self._on_change()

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

_PROBE_EVERY = 2.0
_LONGEST_BACKOFF = 30.0


@dataclass
class Orders:
    """What every server should be doing."""

    store: str
    check: Callable[[dict[str, Any]], None]  # raises `Unsuitable` at a server's description
    partial: bool
    version: str | None = None  # the newest whole one
    released: bool = False


class Member:
    """`changed` is called whenever what this member can do has changed."""

    def __init__(self, server: Server, orders: Orders, config: SGLangConfig, changed: Callable[[], None]) -> None:
        self.server, self._orders, self._config, self._changed = server, orders, config, changed
        self.fault: ServerFault | None = None  # the latest, until the server has proved itself again
        self.joined = self.released = self.ever_loaded = False
        self.version: str | None = None
        self.loading: str | None = None
        self.in_flight = 0
        self.wake = asyncio.Event()
        self._requests: set[asyncio.Task[Reply]] = set()
        self._faults: asyncio.Queue[ServerFault] = asyncio.Queue()
        self._idle, self._idle_since, self._ever_joined = 0.0, time.monotonic(), False
        self.task = asyncio.create_task(self._tend())

    @property
    def current(self) -> bool:
        orders = self._orders
        return self.joined and self.released == orders.released and (self.released or self.version == orders.version)

    @property
    def open(self) -> bool:
        return self.current and self.version is not None and self.in_flight < self._config.concurrency

    def reserve(self, change: int = 1) -> None:
        self.take_idle_time(keep=True)
        self.in_flight += change

    def take_idle_time(self, *, keep: bool = False) -> float:
        """Seconds with no request in flight, since it was last taken."""
        now = time.monotonic()
        idle = self._idle + (0 if self.in_flight else now - self._idle_since)
        self._idle, self._idle_since = idle if keep else 0.0, now
        return idle

    async def generate(self, request: Request) -> Reply:
        """Uses a place that has been reserved. Raises `ServerFault` if the server fails or is dropped meanwhile."""
        expected, task = self.version, asyncio.create_task(self.server.generate(request))
        self._requests.add(task)
        try:
            reply = await task
            if reply.version != expected:
                raise ServerFault(f"it answered with the weights {reply.version!r}, not {expected!r}")
            return reply
        except ServerFault as fault:
            if self.joined:
                self.joined = False
                self._faults.put_nowait(fault)
            raise
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise
            raise ServerFault(str(self.fault or "it left the list")) from None
        finally:
            self._requests.discard(task)

    async def _tend(self) -> None:
        backoff = 0.0
        try:
            while True:
                started, boot = time.monotonic(), None
                try:
                    await self._serve(boot := await self._join())
                except ServerFault as fault:
                    self._drop(fault)
                # One that is only absent is cheap to ask. One that joins and fails must not take every request.
                flapping = boot or isinstance(self.fault, Unsuitable)
                young = time.monotonic() - started < _LONGEST_BACKOFF
                backoff = min(2 * backoff + 0.5, _LONGEST_BACKOFF) if flapping and young else 0.5
                await asyncio.sleep(backoff)
        finally:
            self.joined = False
            for request in self._requests:
                request.cancel()

    async def _serve(self, boot: str) -> None:
        """Ends only with a fault. Not a TaskGroup, which in Python 3.11 loses a cancellation that meets an error."""
        tasks = [asyncio.create_task(job) for job in (self._probe(boot), self._follow_orders(), self._faults.get())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            raise done.pop().result() or ServerFault("it stopped")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _join(self) -> str:
        server, orders, silence = self.server, self._orders, self._config.silence
        boot = await server.boot(silence)
        orders.check(await server.describe(orders.store))
        # An earlier trainer may have left it paused, busy or without its memory.
        await server.unpause()
        await server.empty()
        await server.set_memory(released=(released := orders.released))
        self._faults, self.version, self.released, self.joined = asyncio.Queue(), None, released, True
        if not self._ever_joined:
            self.fault = None
        self._ever_joined = True
        return boot

    async def _probe(self, boot: str) -> None:
        while await self.server.boot(self._config.silence) == boot:
            await asyncio.sleep(min(_PROBE_EVERY, self._config.silence))
        raise ServerFault("it restarted")

    async def _follow_orders(self) -> None:
        orders, server = self._orders, self.server
        while True:
            self.wake.clear()
            if self.current:
                if self.fault:
                    log.info("The server %s is back.", server.url)
                self.fault = None
                self._changed()
                await self.wake.wait()
                continue
            await self._drain()
            if orders.released != self.released:
                self.version = None  # released weights come back as noise
                await server.set_memory(released=(released := orders.released))
                self.released = released
            elif orders.version:
                self.version, self.loading = None, orders.version
                await server.load(orders.store, self.loading)
                self.version, self.loading, self.ever_loaded = self.loading, None, True

    async def _drain(self) -> None:
        """Aborts more than once, because a request may still have been on its way."""
        while self.in_flight:
            if self._orders.partial or self._orders.released:
                await self.server.abort_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.25):
                    while self.in_flight:
                        await asyncio.sleep(0.005)
        await self.server.empty()

    def _drop(self, fault: ServerFault) -> None:
        if (self._ever_joined and not self.fault) or (fault.status and str(fault) != str(self.fault)):
            log.warning("Dropped the server %s: %s.", self.server.url, fault)
        self.fault, self.joined, self.version, self.loading = fault, False, None, None
        for request in self._requests:
            request.cancel()
        self._changed()

"""The fleet: which servers there are, and what they should all be doing."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from statistics import fmean

from jaxrl.config import SGLangConfig
from jaxrl.errors import Stopped, UserError
from jaxrl.files import raise_open_file_limit
from jaxrl.samplers.fleet.dispatch import Dispatcher
from jaxrl.samplers.fleet.member import DesiredState, Member
from jaxrl.samplers.fleet.server import Server, Unsuitable, open_session

log = logging.getLogger("jaxrl")

_WATCH_PERIOD = 1.0  # seconds between readings of the list of servers


class Fleet:
    """Tracks the listed servers, and brings each to the `desired` state. Use it as an async context manager.

    `urls` gives the servers' addresses now, and raises `Stopped` if there will never be any. A wait for servers is
    logged once it has lasted `quiet` seconds.
    """

    def __init__(
        self, urls: Callable[[], list[str]], desired: DesiredState, config: SGLangConfig, quiet: float = 10
    ) -> None:
        self.desired = desired
        self.members: dict[str, Member] = {}  # by URL
        self.dispatcher = Dispatcher(config.concurrency)
        self.tickets = itertools.count()  # numbers for requests; an earlier one is served first
        self._urls = urls
        self._config = config
        self._quiet = quiet
        self._lag: dict[Member, float] = {}  # seconds for which it has been out of date while another was not
        self._change = asyncio.Event()
        self._failure: Exception | None = None

    async def __aenter__(self) -> "Fleet":
        raise_open_file_limit()  # Every request in flight holds a socket.
        self._session = open_session()
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._watcher, *(member.task for member in self.members.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._session.close()

    async def wait_for_servers(self, *, everyone: bool) -> None:
        """Waits until `sglang.wait_for` servers have joined, and every other listed one has either joined or failed.

        With `everyone`, all must join. An unsuitable server raises `UserError`.
        """

        def ready() -> bool:
            for url, member in self.members.items():
                if isinstance(member.fault, Unsuitable):
                    raise UserError(f"Cannot use the server {url}: {member.fault}.")
            absent = [member for member in self.members.values() if not member.joined]
            if len(self.members) - len(absent) < self._config.wait_for:
                return False
            return not absent if everyone else all(member.fault for member in absent)

        await self._until_within_patience(ready)
        for url, member in self.members.items():
            if not member.joined:
                log.warning("The server %s joins when it can. For now, %s.", url, member.fault)

    async def release_all(self) -> None:
        """Has the servers free their GPU memory. Waits for every listed one: one that is starting holds memory too."""
        self.set_desired(version=self.desired.version, released=True)
        await self._until_within_patience(lambda: self.members and all(m.current for m in self.members.values()))

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits until `condition` holds, testing it at every change in the fleet. Raises if the fleet has failed."""
        while not self._failure and not condition():
            await self._change.wait()
        if self._failure:
            raise self._failure

    def set_desired(self, *, version: str | None, released: bool) -> None:
        """Tells every server to load `version`, or to release its memory. It does not wait for them."""
        self.desired.version = version
        self.desired.released = released
        self.dispatcher.forget_assignments()
        for member in self.members.values():
            member.wake.set()
        self._on_change()

    def fail(self, error: Exception) -> None:
        """Makes every wait, now and later, raise `error`."""
        self._failure = self._failure or error
        self._on_change()

    @property
    def settled(self) -> bool:
        """Whether every working server has reached the desired state."""
        return all(member.current for member in self.members.values() if member.joined)

    def take_idle_time(self) -> float | None:
        """A working server's mean seconds with no request, since the last call."""
        idle = {member: member.take_idle_time() for member in self.members.values()}
        working = [seconds for member, seconds in idle.items() if member.joined]
        return fmean(working) if working else None

    async def _until_within_patience(self, condition: Callable[[], object]) -> None:
        try:
            async with asyncio.timeout(self._config.patience):
                await self.until(condition)
        except TimeoutError:
            raise Stopped(
                f"Error: the SGLang servers were not ready within {self._config.patience:g} s (sglang.patience). "
                f"{self._faults()}"
            ) from None

    def _on_change(self) -> None:
        self.dispatcher.update([member for member in self.members.values() if self._can_queue(member)], self._failure)
        self._change.set()
        self._change = asyncio.Event()

    def _can_queue(self, member: Member) -> bool:
        """Whether requests may wait for this server: not if it lags far behind, or has failed and not recovered."""
        catching_up = member.joined and not member.fault and self._lag.get(member, 0) < self._config.silence
        return member.current or catching_up

    async def _watch(self) -> None:
        """Follows the list of servers, and fails the fleet if none of them can work."""
        last_working = time.monotonic()
        warned = False
        try:
            while True:
                self._update_members(await asyncio.to_thread(self._urls))
                self._update_lag()
                members = self.members.values()
                waited = time.monotonic() - last_working
                if any(member.joined and not member.fault for member in members):
                    last_working = time.monotonic()
                    warned = False
                elif members and all(member.refuses_weights for member in members):
                    raise Stopped(f"Error: no SGLang server accepts the weights. {self._faults()}")
                elif waited > self._config.patience:
                    raise Stopped(
                        f"Error: no SGLang server has worked for {self._config.patience:g} s (sglang.patience). "
                        f"{self._faults()}"
                    )
                elif waited > self._quiet and not warned:
                    log.info("Waiting up to %g s for an SGLang server. %s", self._config.patience, self._faults())
                    warned = True
                await asyncio.sleep(_WATCH_PERIOD)
        except Exception as error:
            self.fail(error)

    def _update_members(self, urls: list[str]) -> None:
        for url in self.members.keys() - set(urls):
            log.info("The server %s is no longer listed.", url)
            unlisted = self.members.pop(url)
            unlisted.joined = False
            unlisted.task.cancel()
        for url in urls:
            if url not in self.members:
                server = Server(url, self._session, self._config.request_timeout)
                self.members[url] = Member(server, self.desired, self._config, self._on_change)
            elif self.members[url].task.done():
                self.members[url].task.result()  # it ends only with an unexpected error, which this raises
        self._on_change()

    def _update_lag(self) -> None:
        members = self.members.values()
        elapsed = _WATCH_PERIOD if any(member.current for member in members) else 0
        self._lag = {member: self._lag.get(member, 0) + elapsed for member in members if not member.current}

    def _faults(self) -> str:
        faults = [
            f"{url}: {member.fault or 'no answer yet'}."
            for url, member in self.members.items()
            if member.fault or not member.current
        ]
        return " ".join(faults[:4]) or "No file of rollout.urls_file lists one."

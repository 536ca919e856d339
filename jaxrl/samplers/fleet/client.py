"""The fleet: which servers there are, and what they should all be doing."""

import asyncio
import itertools
import logging
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean

from jaxrl.config import SGLangConfig
from jaxrl.errors import Stopped, UserError
from jaxrl.samplers.fleet.dispatch import Dispatcher
from jaxrl.samplers.fleet.member import Member, Orders
from jaxrl.samplers.fleet.server import Server, Unsuitable, open_session

log = logging.getLogger("jaxrl")

_LIST_EVERY = 1.0


class Fleet:
    """`urls` gives the servers' addresses now, and raises `Stopped` if there will never be any.

    A wait for servers is mentioned once it has lasted `quiet` seconds.
    """

    def __init__(self, urls: Callable[[], list[str]], orders: Orders, config: SGLangConfig, quiet: float = 10) -> None:
        self.orders, self.members = orders, dict[str, Member]()
        self.tickets = itertools.count()  # an earlier one is served first
        self._urls, self._config, self._quiet = urls, config, quiet
        self.dispatcher = Dispatcher(config.concurrency)
        self._lag: dict[Member, float] = {}  # seconds behind a server that has carried out the orders
        self._change = asyncio.Event()
        self._failure: Exception | None = None

    async def __aenter__(self) -> "Fleet":
        # Every request in flight holds a socket.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._session = open_session()
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._watcher, *(member.task for member in self.members.values())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self._session.close()

    async def muster(self, *, everyone: bool) -> None:
        """Waits for `sglang.wait_for` servers, or for `everyone` if that is more. An unsuitable one is refused."""

        def answered() -> bool:
            for url, member in self.members.items():
                if isinstance(member.fault, Unsuitable):
                    raise UserError(f"Cannot use the server {url}: {member.fault}.")
            joined = [member.joined for member in self.members.values()]
            return sum(joined) >= self._config.wait_for and all(
                m.joined or (m.fault and not everyone) for m in self.members.values()
            )

        await self._within_patience(answered)
        for url, member in self.members.items():
            if not member.joined:
                log.warning("The server %s joins when it can. For now, %s.", url, member.fault)

    async def release_all(self) -> None:
        """Waits for every listed server, since one that is still starting holds memory too."""
        self.order(version=self.orders.version, released=True)
        await self._within_patience(lambda: self.members and all(m.current for m in self.members.values()))

    async def _within_patience(self, condition: Callable[[], object]) -> None:
        try:
            async with asyncio.timeout(self._config.patience):
                await self.until(condition)
        except TimeoutError:
            raise Stopped(
                f"Error: the SGLang servers were not ready within {self._config.patience:g} s (sglang.patience). "
                f"{self._faults()}"
            ) from None

    async def until(self, condition: Callable[[], object]) -> None:
        while not self._failure and not condition():
            await self._change.wait()
        if self._failure:
            raise self._failure

    def changed(self) -> None:
        # No work is held for a server that lags far behind, or that has failed and not yet proved itself.
        members, silence = self.members.values(), self._config.silence
        useful = [m for m in members if m.current or (m.joined and not m.fault and self._lag.get(m, 0) < silence)]
        self.dispatcher.update(useful, self._failure)
        self._change.set()
        self._change = asyncio.Event()

    def order(self, *, version: str | None, released: bool) -> None:
        self.orders.version, self.orders.released = version, released
        self.dispatcher.forget_homes()
        for member in self.members.values():
            member.wake.set()
        self.changed()

    def fail(self, error: Exception) -> None:
        """Every wait, now and later, raises `error`."""
        self._failure = self._failure or error
        self.changed()

    @property
    def settled(self) -> bool:
        """Whether every working server has carried out the orders."""
        return all(member.current for member in self.members.values() if member.joined)

    def take_idle_time(self) -> float | None:
        idle = [(member.take_idle_time(), member.joined) for member in self.members.values()]
        working = [seconds for seconds, joined in idle if joined]
        return fmean(working) if working else None

    async def _watch(self) -> None:
        last_working, warned = time.monotonic(), False
        try:
            while True:
                self._enrol(await asyncio.to_thread(self._urls))
                members = self.members.values()
                ahead = any(member.current for member in members)
                self._lag = {m: self._lag.get(m, 0) + _LIST_EVERY * ahead for m in members if not m.current}
                if any(member.joined and not member.fault for member in members):
                    last_working, warned = time.monotonic(), False
                elif members and all(not m.ever_loaded and m.fault and m.fault.status == 400 for m in members):
                    raise Stopped(f"Error: no SGLang server accepts the weights. {self._faults()}")
                elif (waited := time.monotonic() - last_working) > self._config.patience:
                    raise Stopped(
                        f"Error: no SGLang server has worked for {self._config.patience:g} s (sglang.patience). "
                        f"{self._faults()}"
                    )
                elif waited > self._quiet and not warned:
                    log.info("Waiting up to %g s for an SGLang server. %s", self._config.patience, self._faults())
                    warned = True
                await asyncio.sleep(_LIST_EVERY)
        except Exception as error:
            self.fail(error)

    def _enrol(self, urls: list[str]) -> None:
        for url in self.members.keys() - set(urls):
            log.info("The server %s is no longer listed.", url)
            left = self.members.pop(url)
            left.joined = False
            left.task.cancel()
        for url in urls:
            if url not in self.members:
                server = Server(url, self._session, self._config.request_timeout)
                self.members[url] = Member(server, self.orders, self._config, self.changed)
            elif (task := self.members[url].task).done():
                task.result()
        self.changed()

    def _faults(self) -> str:
        faults = [
            f"{url}: {member.fault or 'no answer yet'}."
            for url, member in self.members.items()
            if member.fault or not member.current
        ]
        return " ".join(faults[:4]) or "No file of rollout.urls_file lists one."

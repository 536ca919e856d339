"""Which server takes each request.

A group stays on one server, which caches its prompt. A new group goes to the least loaded one, but never beyond an
even share: the first server to finish loading must leave work for the others.
"""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from jaxrl.samplers.fleet.member import Member


@dataclass(order=True)
class _Waiter:
    ticket: int
    group: Hashable = field(compare=False)
    avoid: Collection[Member] = field(compare=False)
    granted: asyncio.Future[Member] = field(compare=False)


class Dispatcher:
    def __init__(self, concurrency: int) -> None:
        self._long_queue = concurrency // 4  # beyond this, a server with room takes a group over
        self._members: list[Member] = []
        self._unplaced: list[_Waiter] = []
        self._queues: dict[Member, list[_Waiter]] = defaultdict(list)
        self._homes: dict[Hashable, Member] = {}
        self._failure: Exception | None = None

    @asynccontextmanager
    async def place(self, group: Hashable, ticket: int, avoid: Collection[Member] = ()) -> AsyncIterator[Member]:
        """Room for one request on a server with the newest weights. An earlier `ticket` is served first."""
        waiter = _Waiter(ticket, group, avoid, asyncio.get_running_loop().create_future())
        heapq.heappush(self._unplaced, waiter)
        self._dispatch()
        try:
            yield await waiter.granted
        finally:
            if waiter.granted.done() and not waiter.granted.cancelled() and not waiter.granted.exception():
                waiter.granted.result().reserve(-1)
                self._dispatch()

    def update(self, members: list[Member], failure: Exception | None) -> None:
        """`members` are those that work, or will in a moment."""
        self._members, self._failure = members, failure
        for member in [member for member in self._queues if failure or member not in members]:
            self._unplaced += self._queues.pop(member)
            heapq.heapify(self._unplaced)
        self._dispatch()

    def forget_homes(self) -> None:
        """New weights empty every cache."""
        self._homes = {}

    def _dispatch(self) -> None:
        while self._failure and self._unplaced:
            if not (granted := self._unplaced.pop().granted).done():
                granted.set_exception(self._failure)
        members, queues = self._members, self._queues
        share = (len(self._unplaced) + sum(map(self._load, members))) / max(1, len(members))
        while not self._failure:
            for member in members:
                while queues[member] and member.open:
                    if not (granted := heapq.heappop(queues[member]).granted).done():
                        member.reserve()
                        granted.set_result(member)
            free = [member for member in members if member.open and member.in_flight < share]
            if not free:
                return
            idlest = min(free, key=self._load)
            if self._unplaced:
                waiter = heapq.heappop(self._unplaced)
                home = self._homes.get(waiter.group)
                home = home if home in members else idlest
            else:
                longest = max(queues.values(), key=len)
                if len(longest) <= self._long_queue or idlest in longest[0].avoid:
                    return
                waiter, home = heapq.heappop(longest), idlest
            assert home
            if home in waiter.avoid:
                home = min((member for member in members if member not in waiter.avoid), key=self._load, default=home)
            self._homes[waiter.group] = home
            heapq.heappush(queues[home], waiter)

    def _load(self, member: Member) -> int:
        return member.in_flight + len(self._queues[member])

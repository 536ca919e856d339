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
    """Queues requests, and grants each a place on a server. `concurrency` is the most that one server takes."""

    def __init__(self, concurrency: int) -> None:
        self._long_queue = concurrency // 4  # beyond this, a server with room takes a group over
        self._members: list[Member] = []
        self._unassigned: list[_Waiter] = []  # a heap, like each server's queue
        self._queues: dict[Member, list[_Waiter]] = defaultdict(list)
        self._assignments: dict[Hashable, Member] = {}  # the server of each group
        self._failure: Exception | None = None

    @asynccontextmanager
    async def place(self, group: Hashable, ticket: int, avoid: Collection[Member] = ()) -> AsyncIterator[Member]:
        """Holds a place for one request on a server with the newest weights.

        An earlier `ticket` is served first. A server in `avoid` is used only if there is no other.
        """
        waiter = _Waiter(ticket, group, avoid, asyncio.get_running_loop().create_future())
        heapq.heappush(self._unassigned, waiter)
        self._dispatch()
        try:
            yield await waiter.granted
        finally:
            if waiter.granted.done() and not waiter.granted.cancelled() and not waiter.granted.exception():
                waiter.granted.result().unreserve()
                self._dispatch()

    def update(self, members: list[Member], failure: Exception | None) -> None:
        """Sets the servers that work, or will in a moment. With a `failure`, every waiting request raises it."""
        self._members = members
        self._failure = failure
        for member in [member for member in self._queues if failure or member not in members]:
            self._unassigned += self._queues.pop(member)
            heapq.heapify(self._unassigned)
        self._dispatch()

    def forget_assignments(self) -> None:
        """Lets every group go to any server again, since new weights empty every cache."""
        self._assignments = {}

    def _dispatch(self) -> None:
        if self._failure:
            while self._unassigned:
                waiter = self._unassigned.pop()
                if not waiter.granted.done():
                    waiter.granted.set_exception(self._failure)
            return
        requests = len(self._unassigned) + sum(map(self._load, self._members))
        even_share = requests / max(1, len(self._members))
        while True:
            self._grant_places()
            free = [member for member in self._members if member.has_room and member.in_flight < even_share]
            if not free:
                return
            idlest = min(free, key=self._load)
            if self._unassigned:
                waiter = heapq.heappop(self._unassigned)
                previous = self._assignments.get(waiter.group)
                self._assign(waiter, previous if previous and previous in self._members else idlest)
            else:
                longest = max(self._queues.values(), key=len)
                if len(longest) <= self._long_queue or idlest in longest[0].avoid:
                    return
                self._assign(heapq.heappop(longest), idlest)

    def _grant_places(self) -> None:
        for member in self._members:
            queue = self._queues[member]
            while queue and member.has_room:
                waiter = heapq.heappop(queue)
                if not waiter.granted.done():  # it is done if its request was cancelled
                    member.reserve()
                    waiter.granted.set_result(member)

    def _assign(self, waiter: _Waiter, member: Member) -> None:
        if member in waiter.avoid:
            others = (other for other in self._members if other not in waiter.avoid)
            member = min(others, key=self._load, default=member)
        self._assignments[waiter.group] = member
        heapq.heappush(self._queues[member], waiter)

    def _load(self, member: Member) -> int:
        return member.in_flight + len(self._queues[member])

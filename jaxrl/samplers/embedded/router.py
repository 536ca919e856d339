"""Hands requests out to the data shards."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl.samplers.embedded.request import Request
from jaxrl.samplers.embedded.scheduler import ShardStatus

_MOST_EPISODES = 2**17  # whose shards are remembered; a server never starts afresh


class Move(NamedTuple):
    """A waiting request that goes to another shard."""

    number: int
    source: int
    target: int


class Router:
    """Keeps each shard supplied, and holds the rest back for whichever shard first has room.

    A group stays together, to share its prompt, unless that would leave other shards idle. An episode's later turns
    go where its pages are.
    """

    def __init__(self, shards: int, most_per_shard: int) -> None:
        self._most_per_shard = most_per_shard
        self._loads = [0] * shards
        self._queue: deque[Request] = deque()
        self._returning: list[tuple[int, Request]] = []  # each with its shard
        self._placed: dict[int, tuple[int, Request]] = {}  # each request that a shard has, with that shard, by number
        self._shard_of_episode: OrderedDict[tuple[int, ...], int] = OrderedDict()  # by last use

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.follows is not None and request.follows in self._shard_of_episode:
                self._returning.append((self._shard_of_episode[request.follows], request))
            else:
                self._queue.append(request)

    def shard_of(self, number: int) -> int | None:
        """None for a request that no shard has yet."""
        return self._placed[number][0] if number in self._placed else None

    def finish(self, number: int) -> int:
        """Forgets a request that a shard has had, and returns that shard."""
        shard, _ = self._placed.pop(number)
        self._loads[shard] -= 1
        return shard

    def cancel(self, numbers: Collection[int]) -> list[tuple[int, int]]:
        """Forgets requests. Returns the shard and the number of each that a shard has."""
        self._queue = deque(request for request in self._queue if request.number not in numbers)
        self._returning = [(shard, request) for shard, request in self._returning if request.number not in numbers]
        return [(self.finish(number), number) for number in numbers if number in self._placed]

    def assign(self, short_of_pages: Collection[int]) -> list[tuple[int, Request]]:
        """The requests to send now, each with its shard. Shards that are short of pages get no new episode."""
        assigned = [self._place(request, shard) for shard, request in self._returning]
        self._returning = []
        even_share = -(-(sum(self._loads) + len(self._queue)) // len(self._loads))
        by_load = [(load, shard) for shard, load in enumerate(self._loads) if shard not in short_of_pages]
        heapq.heapify(by_load)
        while self._queue and by_load and by_load[0][0] < min(even_share, self._most_per_shard):
            _, shard = heapq.heappop(by_load)
            prompt = self._queue[0].prompt
            while self._queue and self._loads[shard] < even_share and np.array_equal(self._queue[0].prompt, prompt):
                assigned.append(self._place(self._queue.popleft(), shard))
            heapq.heappush(by_load, (self._loads[shard], shard))
        return assigned

    def rebalance(self, statuses: Mapping[int, ShardStatus]) -> list[Move]:
        """Moves requests that wait for pages to the shards with the most to spare.

        A group's responses tend to be long together, so some shards run out while others fall idle. A waiting
        request holds no pages, so no cache moves.
        """
        spare = {shard: status.spare_pages for shard, status in statuses.items() if status.spare_pages}
        moves = []
        for source, status in statuses.items():
            for number, pages in status.blocked if spare else ():
                target = max(spare, key=spare.__getitem__)
                if pages > spare[target]:
                    break
                spare[target] -= pages
                request = self._placed[number][1]
                self.finish(number)
                self._place(request, target)
                moves.append(Move(number, source, target))
        return moves

    def _place(self, request: Request, shard: int) -> tuple[int, Request]:
        self._loads[shard] += 1
        self._placed[request.number] = (shard, request)
        self._shard_of_episode[request.key[:-1]] = shard
        self._shard_of_episode.move_to_end(request.key[:-1])
        if len(self._shard_of_episode) > _MOST_EPISODES:
            self._shard_of_episode.popitem(last=False)
        return shard, request

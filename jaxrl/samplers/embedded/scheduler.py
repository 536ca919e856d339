"""Decides which of one data shard's requests are prefilled and decoded next. It touches no device."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxrl.samplers.embedded.page_table import Allocation, PageTable, common_length
from jaxrl.samplers.embedded.request import Generation
from jaxrl.samplers.embedded.spec import BURST, SamplerSpec
from jaxrl.samplers.embedded.window_pool import WindowPool

_MOST_BLOCKED = 16  # requests that one status lists


@dataclass(eq=False)
class Running:
    """A generation that holds pages."""

    generation: Generation
    allocation: Allocation

    @property
    def to_prefill(self) -> int:
        return len(self.generation.context) - self.allocation.length


class ShardStatus(NamedTuple):
    """What host 0 needs to know of a shard, to choose the next pass and to hand out requests."""

    ready: int = 0  # sequences that the next burst would decode
    held_up: int = 0  # slots that would be in use but for a prefill
    blocked: tuple[tuple[int, int], ...] = ()  # the first requests that wait for pages: each one's number and need
    spare_pages: int = 0  # that one more request could have at once
    page_use: float = 0.0  # the largest so far


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence gives up its own and waits again."""

    def __init__(self, spec: SamplerSpec) -> None:
        self.spec = spec
        windows = WindowPool(spec.window_pages, spec.page_size, spec.window, spec.most_window_columns)
        self.table = PageTable(spec.pages, spec.page_size, spec.states, windows if spec.window else None)
        self._counts: Counter[str] = Counter()
        self._waiting: deque[Generation] = deque()
        self._running: list[Running] = []  # oldest first
        self._short_of_pages = False
        self._page_use = 0.0
        self._routes: np.ndarray | None = None  # [pages, page_size, layers, top_k], to go with shared prefixes

    def add(self, generations: Iterable[Generation]) -> None:
        self._waiting.extend(generations)

    def give_up(self, numbers: Collection[int]) -> list[Generation]:
        """Takes waiting requests out, with what they have sampled so far."""
        given_up = [waiting for waiting in self._waiting if waiting.request.number in numbers]
        self._waiting = deque(waiting for waiting in self._waiting if waiting.request.number not in numbers)
        return given_up

    def cancel(self, numbers: Collection[int]) -> None:
        self.give_up(numbers)
        for running in list(self._running):
            if running.generation.request.number in numbers:
                self.retire(running)

    def status(self) -> ShardStatus:
        ready = min(len(self._ready()), self.spec.slots)
        unready = len(self._running) - ready + len(self._waiting)
        held_up = min(unready, self.spec.slots - ready) if self._prefilling() else 0
        if self._short_of_pages:
            first = islice(self._waiting, _MOST_BLOCKED)
            blocked = tuple((waiting.request.number, self._pages_to_admit(waiting)) for waiting in first)
            return ShardStatus(ready, held_up, blocked, 0, self._page_use)
        has_free_slot = not self._waiting and len(self._running) < self.spec.slots
        return ShardStatus(ready, held_up, (), self._spare_pages() if has_free_slot else 0, self._page_use)

    def take_counts(self) -> Counter[str]:
        counts = self._counts
        self._counts = Counter()
        return counts

    def admit(self) -> None:
        """Gives pages to waiting requests, until the next chunk of prefill is full."""
        prefilling = self._prefilling()
        spare = self._reserved()
        spare_in_window = self._reserved_in_window()
        deferred = []
        self._short_of_pages = False
        while self._waiting and len(self._running) < self.spec.most_running:
            generation = self._waiting[0]
            missing = len(generation.context) - self.table.cached_length(generation.context)
            chunk_is_full = sum(running.to_prefill for running in prefilling) >= self.spec.prefill_chunk
            if missing and chunk_is_full:
                break
            if missing and self._better_later(generation, missing, prefilling):
                deferred.append(self._waiting.popleft())
                continue
            growth = self._expected_growth(generation, None)
            # The pool may be too small for both a prefill and that growth, but a sequence on its own needs no reserve.
            growth_in_window = min(growth, self.spec.window_columns(BURST)) if self._running else 0
            allocation = self._acquire(generation, spare + growth, spare_in_window + growth_in_window)
            if allocation is None:
                self._short_of_pages = True
                break
            spare += growth
            spare_in_window += growth_in_window
            self._running.append(Running(self._waiting.popleft(), allocation))
            if not generation.preempted:
                self._counts["context_tokens"] += len(generation.context)
                self._counts["cached_tokens"] += allocation.length
            if missing:
                prefilling.append(self._running[-1])
        self._waiting.extendleft(reversed(deferred))

    def next_chunk(self) -> list[tuple[Running, int]]:
        """The sequences of the next prefill, each with its number of tokens."""
        chunk = []
        room = self.spec.prefill_chunk
        for running in self._prefilling()[: self.spec.slots]:
            if room:
                chunk.append((running, min(running.to_prefill, room)))
                room -= chunk[-1][1]
        return chunk

    def prefilled(self, running: Running, tokens: int, routes: np.ndarray | None) -> None:
        """Notes a chunk, and puts it into the prefix cache at once, for the requests that wait for it."""
        self.advance(running, tokens, routes)
        self._counts["prefilled_tokens"] += tokens
        self.table.release(running.allocation, running.generation.tokens)
        if allocation := self._acquire(running.generation):
            running.allocation = allocation
        else:  # Its window has moved on from pages that others still hold, and the window pool has no new ones.
            self._running.remove(running)
            self._wait_again(running.generation)

    def next_burst(self) -> list[Running]:
        """The sequences to decode next, with pages for a whole burst. Those that share a prefix are adjacent."""
        chosen = []
        for running in self._ready()[: self.spec.slots]:
            length = running.allocation.length + min(running.generation.remaining, BURST)
            while running in self._running and not self.table.grow(running.allocation, length):
                self._preempt(self._running[-1])
            if running in self._running:
                chosen.append(running)
        self._page_use = max(self._page_use, 1 - self.table.available / self.spec.pages)
        if self.table.windows:
            self._page_use = max(self._page_use, 1 - self.table.windows.available / self.spec.window_pages)
        return sorted(chosen, key=lambda running: running.allocation.pages)

    def pause_at(self, decoding: int, width: int) -> int:
        """How few of a burst's sequences may be left before it pays to refill the slots, or to narrow the pass."""
        narrower = [other for other in self.spec.widths if other < width]
        can_refill = len(self._running) > decoding or (self._waiting and not self._short_of_pages)
        pause = decoding - max(1, width // 8) if can_refill else max(narrower, default=0)
        return max(0, min(pause, decoding - 1))

    def advance(self, running: Running, tokens: int, routes: np.ndarray | None) -> None:
        """Notes that the devices have computed `tokens` more of a sequence."""
        allocation = running.allocation
        if routes is not None:
            if self._routes is None:
                self._routes = np.zeros((self.spec.pages, self.spec.page_size, *routes.shape[1:]), routes.dtype)
            columns, offsets = np.divmod(allocation.length + np.arange(tokens), self.spec.page_size)
            self._routes[np.array(allocation.pages)[columns], offsets] = routes
        allocation.length += tokens

    def retire(self, running: Running) -> None:
        """Takes a sequence's pages away. They stay cached, for its next turn."""
        allocation = running.allocation
        if self._routes is not None:
            by_token = self._routes[allocation.pages].reshape(-1, *self._routes.shape[2:])
            running.generation.keep_routes(by_token[: allocation.length])
        # A state from past the response's end is of no use to the next turn.
        self.table.release(allocation, running.generation.tokens, keep_state=not running.generation.ran_past_its_end)
        self._running.remove(running)

    def _ready(self) -> list[Running]:
        return [running for running in self._running if not running.to_prefill]

    def _prefilling(self) -> list[Running]:
        return [running for running in self._running if running.to_prefill]

    def _better_later(self, generation: Generation, missing: int, prefilling: list[Running]) -> bool:
        """Whether a prefill under way will supply all that a request misses, or a good part of a chunk."""
        context = generation.context
        coming = max((common_length(context, other.generation.context) for other in prefilling), default=0)
        gain = coming - (len(context) - missing)
        return gain >= min(missing, self.spec.prefill_chunk // 4)

    def _reserved(self) -> int:
        """Pages that are kept free for the running sequences."""
        return sum(self._expected_growth(running.generation, running.allocation) for running in self._running)

    def _reserved_in_window(self) -> int:
        """The same in the window pool. A sequence stops growing there once it has a whole window to itself."""
        if not self.table.windows:
            return 0
        reserved = 0
        for running in self._running:
            allocation = running.allocation
            own = min(len(allocation.in_window), len(allocation.own))
            growth = self._expected_growth(running.generation, allocation)
            reserved += min(growth, max(0, self.spec.window_columns(BURST) - own))
        return reserved

    def _spare_pages(self) -> int:
        """How many pages one more request could have. It needs as many in the window pool, up to a limit."""
        spare = self.table.available - self._reserved()
        if self.table.windows:
            in_window = self.table.windows.available - self._reserved_in_window()
            if in_window < self.spec.most_window_columns + self.spec.window_columns(BURST):
                spare = min(spare, in_window)
        return max(0, spare)

    def _pages_to_admit(self, generation: Generation) -> int:
        """What a shard that has none of its tokens would need."""
        return self.table.pages_for(len(generation.context)) + self._expected_growth(generation, None)

    def _expected_growth(self, generation: Generation, allocation: Allocation | None) -> int:
        """Pages to keep free for a response to double. A preempted one then returns only when it can get far."""
        length = len(generation.context)
        held = len(allocation.cached) + len(allocation.own) if allocation else self.table.pages_for(length)
        expected = length + min(generation.remaining, max(generation.sampled, BURST))
        return max(0, self.table.pages_for(expected) - held)

    def _acquire(self, generation: Generation, spare: int = 0, spare_in_window: int = 0) -> Allocation | None:
        known_copies = len(self.table.page_copies)
        allocation = self.table.acquire(generation.context, spare, spare_in_window)
        if self._routes is not None:
            for copy in self.table.page_copies[known_copies:]:
                self._routes[copy.target] = self._routes[copy.source]
        return allocation

    def _preempt(self, running: Running) -> None:
        self.retire(running)
        self._wait_again(running.generation)

    def _wait_again(self, generation: Generation) -> None:
        generation.preempted = True
        self._waiting.appendleft(generation)
        self._counts["preemptions"] += 1

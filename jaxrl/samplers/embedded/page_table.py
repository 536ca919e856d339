"""Which sequence holds which pages of one data shard's cache, and which finished prefixes are still there.

A sequence writes only to pages of its own. When it lets go of them they join a tree of cached prefixes, where they
are read-only, have counted references, and stay until their room is needed. A sequence that continues from the middle
of a cached page gets a copy of that page.

A model may also keep a state of fixed size for each sequence, such as a recurrent layer's memory. A state cannot be
wound back, so such a model can continue only where a sequence let go and left a snapshot.

Windowed layers have a `WindowPool`. Such a model can continue wherever the window before that place is still there.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxrl.samplers.embedded.window_pool import WindowPool

Tokens = Int32[np.ndarray, " _tokens"]


@dataclass(eq=False)
class CachedPage:
    """A node of the tree. Only a full page has children."""

    number: int
    tokens: np.ndarray
    parent: "CachedPage | None"
    children: dict[bytes, "CachedPage"] = field(default_factory=dict)  # by their tokens
    sorted_keys: list[bytes] = field(default_factory=list)  # of the children
    references: int = 0
    snapshot: int | None = None  # the state after its last token
    continued: int = 0  # sequences that have started from this page


@dataclass(eq=False)
class Allocation:
    """What one running sequence holds."""

    cached: list[CachedPage]
    own: list[int]
    state: int | None
    length: int  # of the tokens that have been computed
    started_from: CachedPage
    in_window: range = range(0)  # the columns of those of its pages that it holds in the window pool
    window_pages: list[int] = field(default_factory=list)  # their numbers there

    @property
    def pages(self) -> list[int]:
        return [page.number for page in self.cached] + self.own

    @property
    def shared_pages(self) -> int:
        """How many of its first pages another running sequence holds too."""
        return sum(page.references > 1 for page in self.cached)


class Copy(NamedTuple):
    """A page is copied in both pools. A state has no second pair."""

    source: int
    target: int
    window_source: int = 0
    window_target: int = 0


class _Match(NamedTuple):
    """The longest prefix that can be reused: some whole pages, and perhaps the beginning of one more."""

    whole: list[CachedPage]
    partial: CachedPage | None
    length: int


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens the two begin with in common."""
    shortest = min(len(first), len(second))
    differences = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differences[0]) if len(differences) else shortest


class PageTable:
    """`states` is 0 for a model without any, and otherwise more than the sequences that run at once."""

    def __init__(self, pages: int, page_size: int, states: int = 0, windows: WindowPool | None = None) -> None:
        self.page_size = page_size
        self.windows = windows
        self.page_copies: list[Copy] = []
        self.state_copies: list[Copy] = []
        self._has_states = states > 0
        self._root = CachedPage(-1, np.zeros(0, np.int32), None)
        self._free_pages = list(reversed(range(pages)))
        self._free_states = list(reversed(range(states)))
        # Both in the order of last use. A page comes after all its children, so the first is always a leaf.
        self._unreferenced: OrderedDict[CachedPage, None] = OrderedDict()
        self._with_snapshots: OrderedDict[CachedPage, None] = OrderedDict()

    @property
    def available(self) -> int:
        """Pages that no running sequence holds."""
        return len(self._free_pages) + len(self._unreferenced)

    def take_copies(self) -> tuple[list[Copy], list[Copy]]:
        """The pages and the states that the devices must copy, in this order, before they next use the cache."""
        copies = (self.page_copies, self.state_copies)
        self.page_copies = []
        self.state_copies = []
        return copies

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def cached_length(self, tokens: Tokens) -> int:
        """How many of `tokens` an allocation would start with."""
        return self._match(tokens).length

    def acquire(self, tokens: Tokens, spare: int = 0, spare_in_window: int = 0) -> Allocation | None:
        """Makes room for `tokens`, reusing what is cached. None if that would leave fewer pages than are to spare."""
        match = self._match(tokens)
        new_pages = self.pages_for(len(tokens)) - len(match.whole)
        revived = sum(page.references == 0 for page in match.whole)
        if new_pages + revived + spare > self.available:
            return None
        windows = self.windows
        in_window = windows.columns(match.length, self.pages_for(len(tokens))) if windows else range(0)
        window_source = 0
        if windows:
            already_held = sum(windows.is_held(page.number) for page in match.whole[in_window.start :])
            if len(in_window) - already_held + spare_in_window > windows.available:
                return None
            _demote_passed_windows(windows, match.whole, in_window.start, self.page_size)
            if match.partial:
                window_source = windows.page_of[match.partial.number]
                windows.reorder(match.partial.number, first_to_go=False)
        for page in match.whole:
            self._reference(page)
        last = match.partial or (match.whole[-1] if match.whole else self._root)
        snapshot = last.snapshot
        last.continued += 1
        self._mark_used(last)
        # Taking these may evict the page or the snapshot to be copied. Its contents stay until the copy is made.
        own = [self._take_page() for _ in range(new_pages)]
        state = self._take_state() if self._has_states else None
        allocation = Allocation(match.whole, own, state, match.length, last, in_window[:0])
        self._extend_window(allocation, in_window.stop)
        if match.partial:
            window_target = windows.page_of[own[0]] if windows else 0
            self.page_copies.append(Copy(match.partial.number, own[0], window_source, window_target))
        if snapshot is not None and state is not None:
            self.state_copies.append(Copy(snapshot, state))
        return allocation

    def grow(self, allocation: Allocation, tokens: int) -> bool:
        """Makes room for `tokens` in all, if there is enough. What has left the sequence's window is freed first."""
        missing = self.pages_for(tokens) - len(allocation.cached) - len(allocation.own)
        window_end = 0
        if self.windows:
            self._slide_window(allocation, self.windows)
            window_end = self.windows.columns(allocation.length, self.pages_for(tokens)).stop
            if window_end - allocation.in_window.stop > self.windows.available:
                return False
        if missing > self.available:
            return False
        allocation.own += [self._take_page() for _ in range(missing)]
        self._extend_window(allocation, window_end)
        return True

    def release(self, allocation: Allocation, tokens: Tokens, *, keep_state: bool = True) -> None:
        """Ends an allocation. What it has computed of `tokens` stays cached, and its state as a snapshot."""
        if self.windows:
            self.windows.let_go(allocation.pages[allocation.in_window.start : allocation.in_window.stop])
        path = list(allocation.cached)
        computed = tokens[: allocation.length]
        for number in allocation.own:
            content = computed[len(path) * self.page_size :][: self.page_size]
            if len(content):
                path.append(self._insert(path[-1] if path else self._root, content, number))
            else:
                self._free_page(number)
        if not keep_state:  # Its next turn will start from the same place, and count as the same sequence.
            allocation.started_from.continued -= 1
        if allocation.state is not None:
            if keep_state and path and path[-1].snapshot is None:
                self._leave_snapshot(path[-1], allocation.state, allocation.started_from)
            else:
                self._free_states.append(allocation.state)
        for page in reversed(path):
            page.references -= 1
            if page.references == 0:
                self._unreferenced[page] = None

    def _extend_window(self, allocation: Allocation, end: int) -> None:
        """Holds a sequence's pages in the window pool, up to the column `end`."""
        held = allocation.in_window
        if self.windows and end > held.stop:
            added = allocation.pages[held.stop : end]
            self.windows.hold(added)
            allocation.in_window = range(held.start, end)
            allocation.window_pages += [self.windows.page_of[page] for page in added]

    def _slide_window(self, allocation: Allocation, windows: WindowPool) -> None:
        """Lets go of the pages before a sequence's window. Cached ones may serve others, and its own cannot."""
        held = allocation.in_window
        first = windows.first_column(allocation.length)
        passed = allocation.pages[held.start : first]
        windows.let_go(passed)
        for page in passed[max(0, len(allocation.cached) - held.start) :]:
            windows.forget(page)
        allocation.in_window = range(first, held.stop)
        del allocation.window_pages[: len(passed)]

    def _leave_snapshot(self, page: CachedPage, state: int, started_from: CachedPage) -> None:
        """The sequence's earlier snapshot becomes the first to go, unless others have started from it too.

        By age alone, used-up snapshots would push out those of the episodes that are away at their tools.
        """
        page.snapshot = state
        self._with_snapshots[page] = None
        if started_from.continued == 1 and started_from in self._with_snapshots:
            self._with_snapshots.move_to_end(started_from, last=False)

    def _insert(self, parent: CachedPage, content: Tokens, number: int) -> CachedPage:
        """Adds a page to the tree and references it. If the tree has those tokens already, the page is freed."""
        key = content.tobytes()
        if key in parent.children:
            if self.windows:
                self.windows.merge(number, parent.children[key].number)
            self._free_page(number)
        else:
            parent.children[key] = CachedPage(number, content.copy(), parent)
            insort(parent.sorted_keys, key)
        page = parent.children[key]
        self._reference(page)
        return page

    def _match(self, tokens: Tokens) -> _Match:
        path = [self._root]
        for start in range(0, len(tokens) - self.page_size + 1, self.page_size):
            child = path[-1].children.get(tokens[start : start + self.page_size].tobytes())
            if child is None:
                break
            path.append(child)
        has_window = self._window_check(path[1:])
        for depth in reversed(range(len(path))):
            start = depth * self.page_size
            find_child = _child_with_snapshot if self._has_states else _most_similar_child
            partial, reused = find_child(path[depth], tokens[start : start + self.page_size])
            if partial and reused and has_window(start + reused, partial):
                return _Match(path[1 : depth + 1], partial, start + reused)
            if (not self._has_states or path[depth].snapshot is not None) and has_window(start, None):
                return _Match(path[1 : depth + 1], None, start)
        return _Match([], None, 0)

    def _window_check(self, path: list[CachedPage]) -> Callable[[int, CachedPage | None], bool]:
        """Tells whether the window is there after so many tokens: those of `path`, and perhaps of one more page."""
        windows = self.windows
        if not windows:
            return lambda length, partial: True
        missing_before = [0, *accumulate(page.number not in windows.page_of for page in path)]

        def has_window(length: int, partial: CachedPage | None) -> bool:
            if partial and partial.number not in windows.page_of:
                return False
            whole = (length - 1 if partial else length) // self.page_size
            return missing_before[whole] == missing_before[min(whole, windows.first_column(length))]

        return has_window

    def _reference(self, page: CachedPage) -> None:
        page.references += 1
        self._unreferenced.pop(page, None)

    def _mark_used(self, page: CachedPage) -> None:
        for by_last_use in (self._unreferenced, self._with_snapshots):
            if page in by_last_use:
                by_last_use.move_to_end(page)

    def _take_page(self) -> int:
        if self._free_pages:
            return self._free_pages.pop()
        page, _ = self._unreferenced.popitem(last=False)
        assert page.parent
        key = page.tokens.tobytes()
        del page.parent.children[key]
        del page.parent.sorted_keys[bisect_left(page.parent.sorted_keys, key)]
        self._drop_snapshot(page)
        if self.windows:
            self.windows.forget(page.number)
        return page.number

    def _free_page(self, number: int) -> None:
        self._free_pages.append(number)
        if self.windows:
            self.windows.forget(number)

    def _take_state(self) -> int:
        if not self._free_states:
            self._drop_snapshot(next(iter(self._with_snapshots)))
        return self._free_states.pop()

    def _drop_snapshot(self, page: CachedPage) -> None:
        if page.snapshot is not None:
            self._free_states.append(page.snapshot)
            page.snapshot = None
            del self._with_snapshots[page]


def _demote_passed_windows(windows: WindowPool, path: list[CachedPage], first_column: int, page_size: int) -> None:
    """The window pages that a sequence starts beyond become the first to go, except where other sequences branch off.

    By age alone, a long prompt's earlier chunks and an episode's earlier turns would push out the windows of the
    episodes that are away at their tools. A branch is where a common system prompt ends.
    """
    kept_from = first_column
    for column, page in reversed(list(enumerate(path))):
        whole_children = (child for child in page.children.values() if len(child.tokens) == page_size)
        if len(list(islice(whole_children, 2))) == 2:
            kept_from = min(kept_from, windows.first_column((column + 1) * page_size))
        if column < kept_from:
            windows.reorder(page.number, first_to_go=True)


def _most_similar_child(parent: CachedPage, tokens: Tokens) -> tuple[CachedPage | None, int]:
    """The child that begins with the most of `tokens`, and with how many. In sorted order, it is next to them."""
    place = bisect_left(parent.sorted_keys, tokens.tobytes())
    neighbours = [parent.children[key] for key in parent.sorted_keys[max(0, place - 1) : place + 1]]
    found = [(child, common_length(child.tokens, tokens)) for child in neighbours]
    return max(found, key=lambda each: each[1], default=(None, 0))


def _child_with_snapshot(parent: CachedPage, tokens: Tokens) -> tuple[CachedPage | None, int]:
    """The longest child that is a beginning of `tokens` and has a snapshot, and its length."""
    for length in range(len(tokens), 0, -1):
        child = parent.children.get(tokens[:length].tobytes())
        if child and child.snapshot is not None:
            return child, length
    return None, 0

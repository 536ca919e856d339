"""The second pool of pages, which holds the keys and values of a model's windowed layers.

A window page always belongs to a page of the first pool, and has the same tokens. But a running sequence holds only
those in its window, and the others go back to this pool while their first pages are still in use.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class WindowPool:
    """Its methods take the numbers of pages in the first pool."""

    def __init__(self, pages: int, page_size: int, window: int, most_held: int) -> None:
        self.most_held = most_held  # by one sequence
        self.page_of: dict[int, int] = {}
        self._page_size = page_size
        self._window = window
        self._free = list(reversed(range(pages)))
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # that no sequence holds, the first to go first

    @property
    def available(self) -> int:
        """Window pages that no running sequence holds."""
        return len(self._free) + len(self._idle)

    def first_column(self, length: int) -> int:
        """The first of a sequence's pages that its token after `length` others can see."""
        return max(0, length - self._window + 1) // self._page_size

    def columns(self, length: int, pages: int) -> range:
        """Which of its `pages` a sequence holds here, once it has computed `length` tokens."""
        first = self.first_column(length)
        return range(first, min(pages, first + self.most_held))

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def hold(self, pages: Iterable[int]) -> None:
        """Gives a window page to each that has none. Those that have one must come first."""
        for page in pages:
            if page not in self.page_of:
                if not self._free:
                    self.forget(next(iter(self._idle)))
                self.page_of[page] = self._free.pop()
            self._holders[page] += 1
            self._idle.pop(page, None)

    def let_go(self, pages: Iterable[int]) -> None:
        """Each stays as it is until its room is needed."""
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._idle[page] = None

    def forget(self, page: int) -> None:
        """Frees the window page of a page that nobody holds, if it has one."""
        if page in self.page_of:
            self._free.append(self.page_of.pop(page))
            del self._idle[page]

    def merge(self, duplicate: int, kept: int) -> None:
        """Two pages have the same tokens. If only the duplicate still has a window page, the other gets it."""
        if duplicate in self.page_of and kept not in self.page_of:
            self.page_of[kept] = self.page_of.pop(duplicate)
            self._idle[kept] = self._idle.pop(duplicate)

    def reorder(self, page: int, *, first_to_go: bool) -> None:
        if page in self._idle:
            self._idle.move_to_end(page, last=not first_to_go)

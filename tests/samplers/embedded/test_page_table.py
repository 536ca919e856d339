import numpy as np
import pytest

from jaxrl.samplers.embedded.page_table import PageTable
from jaxrl.samplers.embedded.window_pool import WindowPool

PAGES, PAGE, MOST_RUNNING = 16, 4, 6
WINDOW_PAGES, WINDOW, MOST_HELD = 10, 6, 4


class Memory:
    """Stands for the devices. A cell holds the whole prefix that it was computed from, so any mix-up shows."""

    def __init__(self, table):
        self.table, self.pages, self.window_pages, self.states = table, {}, {}, {}

    def copy(self):
        pages, states = self.table.take_copies()
        for store, copies in ((self.pages, pages), (self.states, states)):
            for copy in copies:
                store[copy.target] = list(store[copy.source])
        for copy in pages if self.table.windows else ():
            self.window_pages[copy.window_target] = list(self.window_pages[copy.window_source])

    def cells(self, allocation, position):
        """The window page that has a position, which the sequence must hold."""
        page = allocation.window_pages[allocation.in_window.index(position // PAGE)]
        return self.window_pages.setdefault(page, [None] * PAGE)

    def compute(self, allocation, tokens, length):
        for position in range(allocation.length, length):
            page = allocation.pages[position // PAGE]
            assert page in allocation.own, "a shared page was written"
            self.pages.setdefault(page, [None] * PAGE)[position % PAGE] = tokens[: position + 1].tolist()
            if self.table.windows:
                self.cells(allocation, position)[position % PAGE] = tokens[: position + 1].tolist()
        allocation.length = length
        self.states[allocation.state] = tokens[:length].tolist()

    def check(self, allocation, tokens):
        for position in range(allocation.length):
            assert self.pages[allocation.pages[position // PAGE]][position % PAGE] == tokens[: position + 1].tolist()
        for position in range(allocation.length)[-(WINDOW - 1) :] if self.table.windows else ():
            assert self.cells(allocation, position)[position % PAGE] == tokens[: position + 1].tolist()
        if allocation.state is not None and allocation.length:
            assert self.states[allocation.state] == tokens[: allocation.length].tolist()


def tree_of(page):
    for child in page.children.values():
        yield child
        yield from tree_of(child)


def check_books(table, allocations, states):
    """Every page and every state is in exactly one place, and each count of references is true."""
    tree = list(tree_of(table._root))
    own = [page for allocation in allocations for page in allocation.own]
    assert sorted(table._free_pages + own + [page.number for page in tree]) == list(range(PAGES))
    for page in tree:
        assert page.references == sum(page in allocation.cached for allocation in allocations)
    assert table.available == PAGES - len({page for allocation in allocations for page in allocation.pages})
    held = [page.snapshot for page in tree] + [allocation.state for allocation in allocations]
    assert sorted(table._free_states + [state for state in held if state is not None]) == list(range(states))
    if windows := table.windows:
        assert sorted([*windows._free, *windows.page_of.values()]) == list(range(WINDOW_PAGES))
        assert not set(windows.page_of) & set(table._free_pages)
        assert windows.available == WINDOW_PAGES - len({page for each in allocations for page in each.window_pages})
        assert all(len(allocation.window_pages) <= MOST_HELD for allocation in allocations)


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("states", [0, MOST_RUNNING + 3])
@pytest.mark.parametrize("seed", range(10))
def test_random_admits_forks_finishes_and_evictions_leak_nothing_and_free_nothing_in_use(seed, states, windowed):
    windows = WindowPool(WINDOW_PAGES, PAGE, WINDOW, MOST_HELD) if windowed else None
    random, table = np.random.default_rng(seed), PageTable(PAGES, PAGE, states, windows)
    memory, running, seen = Memory(table), [], [np.zeros(0, np.int32)]
    reused = refused = 0

    def longer(tokens):
        return np.append(tokens, random.integers(2, size=random.integers(7))).astype(np.int32)

    def admit(tokens):
        nonlocal reused, refused
        promised = table.cached_length(tokens)
        if allocation := table.acquire(tokens, spare=int(random.integers(3))):
            assert allocation.length == promised
            reused += promised
            running.append([allocation, tokens])
        refused += allocation is None

    for _ in range(400):
        action = random.choice(["admit", "fork", "advance", "advance", "finish"] if running else ["admit"])
        entry = running[random.integers(len(running))] if running else None
        if action == "admit" and len(running) < MOST_RUNNING:
            earlier = seen[-1 - random.integers(min(len(seen), 8))]
            admit(longer(earlier[: random.choice([len(earlier), random.integers(len(earlier) + 1)])][:30]))
        elif action == "advance":
            allocation, tokens = entry[0], longer(entry[1])
            if table.grow(allocation, len(tokens)):
                entry[1] = tokens
            most = min(len(entry[1]), allocation.in_window.stop * PAGE) if windowed else len(entry[1])
            memory.compute(allocation, entry[1], int(random.integers(allocation.length, most + 1)))
        elif action in ("fork", "finish"):
            running[:] = [other for other in running if other is not entry]
            table.release(*entry)
            seen.append(entry[1][: entry[0].length])
            for _ in range(min(3, MOST_RUNNING - len(running)) if action == "fork" else 0):
                admit(seen[-1])
        memory.copy()
        check_books(table, [allocation for allocation, _ in running], states)
        for allocation, tokens in running:
            memory.check(allocation, tokens)

    for entry in running:
        table.release(*entry)
    check_books(table, [], states)
    assert table.available == PAGES and reused > 100 and refused > 0


def computed(table, tokens):
    tokens = np.array(tokens, np.int32)
    allocation = table.acquire(tokens)
    allocation.length = len(tokens)
    table.release(allocation, tokens)
    return tokens


def test_a_prefix_is_reused_to_the_token_but_a_state_only_where_it_was_left():
    plain, with_states = PageTable(8, PAGE), PageTable(8, PAGE, states=3)
    for table in (plain, with_states):
        computed(table, range(3))
        tokens = computed(table, range(10))
    prefixes = [tokens[:2], tokens[:7], np.append(tokens, tokens)]
    assert [plain.cached_length(prefix) for prefix in prefixes] == [2, 7, 10]
    assert [with_states.cached_length(prefix) for prefix in prefixes] == [0, 3, 10]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    table = PageTable(4, PAGE)
    first, second = computed(table, [1] * 8), computed(table, [2] * 8)
    computed(table, first)
    computed(table, [3] * 4)
    assert (table.cached_length(first), table.cached_length(second)) == (8, 4)

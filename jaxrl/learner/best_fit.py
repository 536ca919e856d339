"""Best-fit bin packing: decides which sequences go in which row.

Sequences of a row that have the same prompt store it once.
"""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

from jaxrl.parallel.sharding import round_up
from jaxrl.samplers.types import Sequence

_MOST_FILLED_EXACTLY = 256  # sequences; with more, best fit leaves small gaps, and this is slow


class Item(NamedTuple):
    """A sequence to pack, and where it belongs in the batch."""

    sequence: Sequence
    trajectory: int
    number: int  # among the batch's sequences
    offset: int  # loss tokens in its trajectory's earlier sequences

    @property
    def prefix_length(self) -> int:
        """How many prompt tokens its group shares: all but the last, which predicts the response's first."""
        return len(self.sequence.prompt) - 1

    @property
    def response_length(self) -> int:
        return len(self.sequence.response)


PromptGroup = list[Item]  # sequences with the same prompt
Row = list[PromptGroup]


def packed_length(group: PromptGroup) -> int:
    """The tokens that `group` takes in one row."""
    return group[0].prefix_length + sum(item.response_length for item in group)


class RowShapes(NamedTuple):
    """The rows that a mini-batch can have."""

    length: int
    per_micro_batch: int
    short_length: int = 0  # in a short last micro-batch; 0 if there can be none


class Packing(NamedTuple):
    full: list[Row]
    short: list[Row]  # all of the last micro-batch's, or none

    def slots(self, shapes: RowShapes) -> int:
        """The tokens that are computed, padding included."""
        return round_up(len(self.full), shapes.per_micro_batch) * shapes.length + len(self.short) * shapes.short_length


def best_packing(groups: list[PromptGroup], shapes: RowShapes) -> Packing:
    """The packing with the fewest slots that it can find.

    Going by group repeats few prompts. Going by sequence leaves smaller gaps, which counts where responses are long.
    Filling one row at a time leaves the smallest, and is tried only where that could save a micro-batch or shorten one.
    """
    tokens = sum(map(packed_length, groups))
    packers = [_pack_by_group, _pack_by_sequence] if any(len(group) > 1 for group in groups) else [_pack_by_group]
    best = min((pack(groups, shapes, 0) for pack in packers), key=lambda packing: len(packing.full))
    # A short micro-batch takes the place of a full one. One more would gather all the weights once more.
    full_rows = round_up(len(best.full), shapes.per_micro_batch) - shapes.per_micro_batch
    exact = [_pack_row_by_row] if sum(map(len, groups)) <= _MOST_FILLED_EXACTLY else []
    retries = [(pack, 0) for pack in exact]  # each packer with its number of short rows
    if shapes.short_length:
        retries += [(pack, shapes.per_micro_batch) for pack in packers + exact]
    for pack, short_rows in retries:
        if 0 < tokens <= full_rows * shapes.length + short_rows * shapes.short_length:
            smaller = pack(groups, shapes, short_rows)
            if len(smaller.full) <= full_rows:
                return smaller
    return best


def _pack_by_group(groups: list[PromptGroup], shapes: RowShapes, short_rows: int) -> Packing:
    """Best fit, largest group first. A group that fits nowhere whole is split, and repeats its prompt."""
    row_length, micro_batch_rows, short_length = shapes
    in_full_rows = sum(map(packed_length, groups)) - short_rows * short_length
    fewest_rows = round_up(max(0, math.ceil(in_full_rows / row_length)), micro_batch_rows)
    lengths = [short_length] * short_rows + [row_length] * fewest_rows
    rows: list[Row] = [[] for _ in lengths]
    free = [(length, row) for row, length in enumerate(lengths)]  # (room, row), sorted
    for group in sorted(groups, key=packed_length, reverse=True):
        unplaced = sorted(group, key=lambda item: -item.response_length)
        while unplaced:
            if free[-1][0] < packed_length(unplaced[:1]):
                free += [(row_length, len(rows) + i) for i in range(micro_batch_rows)]
                rows += [[] for _ in range(micro_batch_rows)]
            most_room, _ = free[-1]
            room, row = free.pop(bisect_left(free, (min(packed_length(unplaced), most_room), 0)))
            room -= unplaced[0].prefix_length
            placed = []
            left_over = []
            for item in unplaced:
                if item.response_length <= room:
                    placed.append(item)
                    room -= item.response_length
                else:
                    left_over.append(item)
            rows[row].append(placed)
            insort(free, (room, row))
            unplaced = left_over
    return Packing([row for row in rows[short_rows:] if row], rows[:short_rows])


def _pack_by_sequence(groups: list[PromptGroup], shapes: RowShapes, short_rows: int) -> Packing:
    """Best fit, longest sequence first, whatever its group. A sequence prefers a row that already holds its prompt."""
    row_length = shapes.length
    rows: list[Row] = [[] for _ in range(short_rows)]
    room = [shapes.short_length] * short_rows  # by row
    free = [(length, row) for row, length in enumerate(room)]  # (room, row), sorted
    parts_by_group: list[dict[int, PromptGroup]] = [{} for _ in groups]  # what each row holds of the group
    items = [(item, parts) for group, parts in zip(groups, parts_by_group, strict=True) for item in group]
    for item, parts in sorted(items, key=lambda pair: -packed_length([pair[0]])):
        length = item.response_length
        rows_with_prompt = [(room[row], row) for row in parts if room[row] >= length]
        if not rows_with_prompt:
            length += item.prefix_length
        best = bisect_left(free, min(rows_with_prompt, default=(length, 0)))
        if best == len(free):
            free.append((row_length, len(rows)))
            room.append(row_length)
            rows.append([])
        _, row = free.pop(best)
        if not rows_with_prompt:
            parts[row] = []
            rows[row].append(parts[row])
        parts[row].append(item)
        room[row] -= length
        insort(free, (room[row], row))
    return Packing(rows[short_rows:], rows[:short_rows])


def _pack_row_by_row(groups: list[PromptGroup], shapes: RowShapes, short_rows: int) -> Packing:
    """Fills each row as exactly as the remaining sequences allow, counting a prompt for each of them."""
    unplaced = [(packed_length([item]), number, item) for number, group in enumerate(groups) for item in group]
    unplaced.sort(key=lambda each: -each[0])
    rows: list[Row] = []
    while unplaced or len(rows) < short_rows:
        lengths = [length for length, _, _ in unplaced]
        if len(rows) < short_rows:
            chosen = _fullest_subset(lengths, shapes.short_length)
        else:  # The longest goes in first, since it is the hardest to place later.
            chosen = {0, *(i + 1 for i in _fullest_subset(lengths[1:], shapes.length - lengths[0]))}
        parts: dict[int, PromptGroup] = {}
        for _, number, item in (unplaced[i] for i in sorted(chosen)):
            parts.setdefault(number, []).append(item)
        rows.append(list(parts.values()))
        unplaced = [each for i, each in enumerate(unplaced) if i not in chosen]
    return Packing(rows[short_rows:], rows[:short_rows])


def _fullest_subset(lengths: list[int], room: int) -> set[int]:
    """The indices of the lengths with the largest sum within `room`. Of equal sums, it takes the earliest lengths."""
    within_room = (2 << room) - 1
    reachable = [1]  # bit s of entry i says whether some of the first i lengths add up to s
    for length in lengths:
        if reachable[-1] >> room:
            break
        reachable.append((reachable[-1] | reachable[-1] << length) & within_room)
    total = reachable[-1].bit_length() - 1
    chosen = set()
    for i in reversed(range(len(reachable) - 1)):
        if not reachable[i] >> total & 1:
            chosen.add(i)
            total -= lengths[i]
    return chosen

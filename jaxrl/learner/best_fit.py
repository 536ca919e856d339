"""Best-fit bin packing: decides which sequences go in which row.

Sequences of a row that have the same prompt store it once.
"""

import math
from bisect import bisect_left, insort
from typing import NamedTuple

from jaxrl.parallel.sharding import round_up
from jaxrl.samplers.types import Sequence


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


def candidate_packings(groups: list[PromptGroup], row_length: int, micro_batch_rows: int) -> list[list[Row]]:
    """Ways to pack `groups`, for the caller to choose from.

    The first repeats few prompts. The second leaves smaller gaps, which counts where responses are long.
    """
    candidates = [_pack_by_group(groups, row_length, micro_batch_rows)]
    if any(len(group) > 1 for group in groups):
        candidates.append(_pack_by_sequence(groups, row_length))
    return candidates


def _pack_by_group(groups: list[PromptGroup], row_length: int, micro_batch_rows: int) -> list[Row]:
    """Best fit, largest group first. A group that fits nowhere whole is split, and repeats its prompt."""
    fewest_rows = round_up(math.ceil(sum(map(packed_length, groups)) / row_length), micro_batch_rows)
    rows: list[Row] = [[] for _ in range(fewest_rows)]
    free = [(row_length, row) for row in range(fewest_rows)]  # (room, row), sorted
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
    return [row for row in rows if row]


def _pack_by_sequence(groups: list[PromptGroup], row_length: int) -> list[Row]:
    """Best fit, longest sequence first, whatever its group. A sequence prefers a row that already holds its prompt."""
    rows: list[Row] = []
    room: list[int] = []  # by row
    free: list[tuple[int, int]] = []  # (room, row), sorted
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
    return rows

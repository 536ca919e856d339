"""`algorithm.regroup`: swaps groups between mini-batches, so that their last micro-batches hold little padding."""

import functools
import itertools

import numpy as np
from jaxtyping import Int

from jaxrl.learner.best_fit import Packing, PromptGroup, RowShapes, best_packing, packed_length
from jaxrl.learner.packing import PackingSpec

_SPARE_ROWS = (0, 1, 2, 4, 8)  # rows' worth of tokens to leave free, tried in turn, since packing leaves gaps
_MOST_TRIALS = 5  # each packs two mini-batches, while the devices wait


def regroup(mini_batches: list[np.ndarray], to_place: list[list[PromptGroup]], spec: PackingSpec) -> list[np.ndarray]:
    """Has each mini-batch swap a few groups with later ones, to end just short of a whole number of micro-batches.

    A mini-batch is an array of group numbers, and `to_place` has each group's sequences.
    The mini-batches are returned as they were if the swaps save nothing.
    """
    swaps = _Swaps(to_place, spec.shapes)
    order = np.concatenate(mini_batches)
    ends = np.cumsum([len(members) for members in mini_batches])[:-1].tolist()
    *earlier, second_last = zip([0, *ends], ends, strict=False)
    for start, end in earlier:
        order[start:] = swaps.fill_first(order[start:], end - start)
    start, end = second_last
    order[start:] = swaps.fit_both(order[start:], end - start)
    return min(mini_batches, np.split(order, ends), key=lambda split: sum(map(swaps.slots, split)))


class _Swaps:
    """Its methods take groups in order, of which the first `count` are one mini-batch, and return a better order."""

    def __init__(self, to_place: list[list[PromptGroup]], shapes: RowShapes) -> None:
        self._to_place = to_place
        self._shapes = shapes
        self._full = shapes.per_micro_batch * shapes.length  # slots of a micro-batch
        self._short = shapes.per_micro_batch * shapes.short_length
        self._tokens = np.array([sum(map(packed_length, prompts)) for prompts in to_place])
        self._pack = functools.cache(self._pack_groups)

    def slots(self, members: np.ndarray) -> int:
        return self._pack(self._shapes, *members).slots(self._shapes)

    def fill_first(self, order: np.ndarray, count: int) -> np.ndarray:
        """Fills the nearest number of full micro-batches, so that long responses drift neither early nor late."""
        full_rows_only = self._shapes._replace(short_length=0)
        micro_batch_rows = self._shapes.per_micro_batch
        rows = len(self._pack(full_rows_only, *order[:count]).full)
        if rows % micro_batch_rows == 0:
            return order
        row_tokens = self._tokens[order[:count]].sum() / rows
        wanted_rows = max(1, round(rows / micro_batch_rows)) * micro_batch_rows
        for spare in _SPARE_ROWS:
            trial = self._with_tokens(order, count, (wanted_rows - spare - 0.5) * row_tokens, row_tokens / 2)
            if len(self._pack(full_rows_only, *trial[:count]).full) <= wanted_rows:
                return trial
        return order

    def fit_both(self, order: np.ndarray, count: int) -> np.ndarray:
        """For the last two mini-batches: finds the smallest pair of sizes that holds them, and fills both alike."""
        first, second = (int(self._tokens[members].sum()) for members in np.split(order, [count]))
        now = self.slots(order[:count]) + self.slots(order[count:])
        pairs = itertools.product(self._sizes_near(first), self._sizes_near(second))
        better = [pair for pair in pairs if 0 < first + second <= sum(pair) < now]
        better.sort(key=lambda pair: (sum(pair), abs(pair[0] - first)))
        for pair in better[:_MOST_TRIALS]:
            free = sum(pair) - first - second
            trial = self._with_tokens(order, count, pair[0] - free / 2, free / 8)
            if self.slots(trial[:count]) <= pair[0] and self.slots(trial[count:]) <= pair[1]:
                return trial
        return order

    def _sizes_near(self, tokens: int) -> list[int]:
        """The slots that a mini-batch can have, within a micro-batch of `tokens`."""
        below = tokens // self._full * self._full
        sizes = {
            whole + short for whole in (below - self._full, below, below + self._full) for short in (0, self._short)
        }
        return sorted(size for size in sizes if size > 0 and abs(size - tokens) <= self._full)

    def _with_tokens(self, order: np.ndarray, count: int, target: float, tolerance: float) -> np.ndarray:
        trial = order.copy()
        _swap_towards(target, trial[:count], trial[count:], self._tokens, tolerance=tolerance)
        return trial

    def _pack_groups(self, shapes: RowShapes, *members: np.integer) -> Packing:
        return best_packing([prompt for member in members for prompt in self._to_place[member]], shapes)


def _swap_towards(
    target: float,
    members: Int[np.ndarray, " members"],
    others: Int[np.ndarray, " others"],
    group_tokens: Int[np.ndarray, " groups"],
    *,
    tolerance: float,
) -> None:
    """Swaps groups in place, until `members` have `target` tokens to within `tolerance`, or can get no nearer."""
    while True:
        gap = target - group_tokens[members].sum()
        if abs(gap) <= tolerance:
            return
        gaps_after_swap = np.abs(gap + group_tokens[members][:, None] - group_tokens[others])
        if gaps_after_swap.min() > abs(gap) - 1:
            return
        i, j = np.unravel_index(gaps_after_swap.argmin(), gaps_after_swap.shape)
        members[i], others[j] = others[j], members[i]

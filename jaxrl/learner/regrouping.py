"""`algorithm.regroup`: swaps groups between mini-batches, so that their last micro-batches hold little padding."""

import functools

import numpy as np
from jaxtyping import Int

from jaxrl.learner.best_fit import PromptGroup, packed_length
from jaxrl.learner.packing import PackingSpec, fewest_rows
from jaxrl.parallel.sharding import round_up

_SPARE_ROWS = (0, 1, 2, 4, 8)  # rows' worth of tokens to leave free, tried in turn, since packing leaves gaps


def regroup(mini_batches: list[np.ndarray], to_place: list[list[PromptGroup]], spec: PackingSpec) -> list[np.ndarray]:
    """Has each mini-batch swap a few groups with later ones, to end just short of a whole number of micro-batches.

    That number is the nearest, up or down, so that long responses drift neither to the early updates nor to the late.
    A mini-batch is an array of group numbers, and `to_place` has each group's sequences.
    The mini-batches are returned as they were if the swaps save nothing.
    """

    @functools.cache
    def rows_of(*members: np.integer) -> int:
        return fewest_rows([prompt for member in members for prompt in to_place[member]], spec)

    micro_batch_rows = spec.rows
    order = np.concatenate(mini_batches)
    group_tokens = np.array([sum(map(packed_length, prompts)) for prompts in to_place])
    ends = np.cumsum([len(members) for members in mini_batches])[:-1]
    for start, end in zip([0, *ends], ends, strict=False):
        tokens = group_tokens[order[start:end]].sum()
        rows = rows_of(*order[start:end])
        if rows % micro_batch_rows == 0:
            continue
        wanted_rows = max(1, round(rows / micro_batch_rows)) * micro_batch_rows
        for spare in _SPARE_ROWS:
            trial = order.copy()
            target = (wanted_rows - spare - 0.5) * tokens / rows
            _swap_towards(target, trial[start:end], trial[end:], group_tokens, tolerance=tokens / rows / 2)
            if rows_of(*trial[start:end]) <= wanted_rows:
                order = trial
                break

    def padded_rows(split: list[np.ndarray]) -> int:
        return sum(round_up(rows_of(*members), micro_batch_rows) for members in split)

    return min(mini_batches, np.split(order, ends), key=padded_rows)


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

"""Finds the repeats in a model's layers, so that training compiles each kind once and not each layer."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Stage(NamedTuple):
    """Consecutive layers that one scan runs: a `period` of them in each of its steps."""

    first: int
    period: int
    repeats: int

    @property
    def end(self) -> int:
        return self.first + self.period * self.repeats

    @property
    def stacks(self) -> list[range]:
        """The layers at each place of the period. Their weights are stacked."""
        return [range(self.first + place, self.end, self.period) for place in range(self.period)]


def find_stages(layers: Sequence[Hashable]) -> list[Stage]:
    """Cuts the layers into stages with the fewest stacks in all. Of equally good cuts, longer stages come first.

    The names of weights in checkpoints follow from the result, so it must never change for a released family.
    """
    numbering: dict[Hashable, int] = {}
    kinds = [numbering.setdefault(layer, len(numbering)) for layer in layers]
    best_from: dict[int, list[Stage]] = {len(kinds): []}
    for first in reversed(range(len(kinds))):
        cuts = [[stage, *best_from[stage.end]] for stage in _stages_from(first, kinds)]
        best_from[first] = min(cuts, key=lambda cut: (sum(stage.period for stage in cut), -cut[0].end))
    return best_from[0]


def _stages_from(first: int, kinds: list[int]) -> list[Stage]:
    """Every stage that can start at `first`: that layer alone, and each run of repeats."""
    stages = [Stage(first, 1, 1)]
    for period in range(1, (len(kinds) - first) // 2 + 1):
        unit = kinds[first : first + period]
        stage = Stage(first, period, 2)
        while kinds[stage.end - period : stage.end] == unit:
            stages.append(stage)
            stage = stage._replace(repeats=stage.repeats + 1)
    return stages

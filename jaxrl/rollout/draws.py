"""Draws, which number a run's groups, and the order in which a task's problems take their turns."""

import functools
from dataclasses import dataclass

import numpy as np

from jaxrl.config import DataConfig


@dataclass(frozen=True)
class Draws:
    """Every draw below `cursor` has been trained on or logged as dropped, except those in `unused`."""

    cursor: int = 0
    unused: tuple[int, ...] = ()

    def take(self, count: int) -> tuple[list[int], "Draws"]:
        """Returns the next `count` draws, unused ones first, and the state after them."""
        again = self.unused[:count]
        cursor = self.cursor + count - len(again)
        return [*again, *range(self.cursor, cursor)], Draws(cursor, self.unused[count:])

    def give_back(self, draws: list[int]) -> "Draws":
        """Returns the state in which `draws` will be taken again."""
        return Draws(self.cursor, tuple(sorted((*self.unused, *draws))))


def problem_of(turn: int, problems: int, seed: int, config: DataConfig) -> int:
    """Returns the position, among so many `problems`, of the one whose `turn` it is."""
    if config.replacement:
        return int(np.random.default_rng([seed, turn]).integers(problems))
    epoch, place = divmod(turn, problems)
    return int(_epoch_order(seed, epoch, problems)[place]) if config.shuffle else place


@functools.lru_cache(maxsize=64)  # for many tasks
def _epoch_order(seed: int, epoch: int, problems: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(problems).astype(np.int32)

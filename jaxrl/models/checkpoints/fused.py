"""Tensors that hold several of our weights: how a family declares one, and where each weight lies in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxrl.models.checkpoints.tensors import Readable


@dataclass(frozen=True)
class Fused:
    """A published tensor that joins the rows of `parts`. Each is given by the end of its name in checkpoints.

    If the parts are experts', the tensor holds every expert, along a new first axis.
    """

    name: str
    parts: tuple[str, ...]
    interleaved: bool = False  # a row of each part in turn, and not one part after another
    transposed: bool = False  # each matrix is [inputs, outputs]

    def part_in(self, stored: str) -> str | None:
        """The part that a name ends with, if any."""
        return next((part for part in self.parts if stored.endswith(f".{part}")), None)

    def slot(self, part: str, heights: Sequence[int]) -> "Slot":
        """Where `part` lies, given the rows of every part."""
        place = self.parts.index(part)
        total = sum(heights)
        if self.interleaved:
            return Slot(self, part, range(place, total, len(self.parts)), total)
        return Slot(self, part, range(sum(heights[:place]), sum(heights[: place + 1])), total)


@dataclass(frozen=True)
class Slot:
    """A weight's place in a fused tensor."""

    fused: Fused
    part: str
    rows: range  # of the fused matrix, before any transposing
    total_rows: int

    def tensor_name(self, stored: str, expert: int | None = None) -> str:
        """The fused tensor's name, from the name that this weight would have on its own."""
        return stored.replace(f".experts.{expert}.", ".experts.").removesuffix(self.part) + self.fused.name

    @property
    def as_slice(self) -> slice:
        return slice(self.rows.start, self.rows.stop, self.rows.step)


# As transformers holds experts in memory. Any family's checkpoint may have them so.
STACKED_EXPERTS = (
    Fused("experts.gate_up_proj", ("experts.gate_proj.weight", "experts.up_proj.weight")),
    Fused("experts.down_proj", ("experts.down_proj.weight",)),
)


class SomeRows(NamedTuple):
    """Evenly spaced rows of a tensor, read as a tensor of their own."""

    whole: Readable
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.whole.shape[1:]

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        rows = self.rows[part[0]]
        return self.whole.read((slice(rows[0], rows[-1] + 1), *part[1:]))[:: rows.step]


class Transposed(NamedTuple):
    """A matrix, read with its axes swapped."""

    matrix: Readable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        return self.matrix.read(part[::-1]).T

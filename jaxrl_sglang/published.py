"""A version's tensors as a model's own files hold them, which is how SGLang's loaders take them.

The store keeps each weight apart. A family's files may join several in one tensor.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl_sglang.store import Array, Box


class Piece(NamedTuple):
    """A block of one of the store's tensors, and where it goes in a block of a published tensor."""

    key: str  # of the array
    position: tuple[int, ...]  # of the tensor in that array's stack
    box: Box
    place: tuple[int | slice, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Plain:
    """A tensor that the store holds as it is published."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    key: str
    position: tuple[int, ...]

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(self.key, self.position, box, ())


@dataclass(frozen=True)
class Joined:
    """A tensor made of the rows of several arrays: of one layer of each, and of all that layer's experts."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    parts: Mapping[str, Array]
    layer: tuple[int, ...]  # its place in the parts' stacks; empty outside the layers

    def pieces(self, box: Box) -> Iterator[Piece]:
        for key, array in self.parts.items():
            assert array.fused
            has_experts = len(array.stack) == 2
            matrix = box[1:] if has_experts else box
            (top, bottom), *other_axes = matrix[::-1] if array.fused.transposed else matrix
            rows = range(*array.fused.rows)
            # The part's own rows that lie in the box.
            first, last = (min(max(0, math.ceil((edge - rows.start) / rows.step)), len(rows)) for edge in (top, bottom))
            if first == last:
                continue
            among_rows = slice(rows[first] - top, rows[last - 1] - top + 1, rows.step)
            place = (slice(None), among_rows) if array.fused.transposed else (among_rows,)
            piece = Piece(key, self.layer, ((first, last), *other_axes), place, array.fused.transposed)
            if not has_experts:
                yield piece
                continue
            for number, expert in enumerate(range(*box[0])):
                yield piece._replace(position=(*self.layer, expert), place=(number, *place))


Published = Plain | Joined


def published_tensors(arrays: Mapping[str, Array]) -> Iterator[Published]:
    parts: dict[tuple[str, ...], dict[str, Array]] = defaultdict(dict)
    for key, array in arrays.items():
        if array.fused:
            parts[array.fused.names][key] = array
        else:
            yield from (Plain(name, array.shape, array.dtype, key, position) for position, name in array.tensors())
    for names, own in parts.items():
        array = next(iter(own.values()))
        assert array.fused
        matrix = (array.fused.total_rows, *array.shape[1:])
        shape = (*array.stack[1:], *(matrix[::-1] if array.fused.transposed else matrix))
        for layer, name in enumerate(names):
            yield Joined(name, shape, array.dtype, own, (layer,) if array.stack else ())

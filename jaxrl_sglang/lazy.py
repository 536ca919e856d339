"""Stand-ins for a checkpoint's tensors. SGLang's own loader slices them, and so decides what a rank needs."""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from jaxrl_sglang.models import served_name, text_prefix
from jaxrl_sglang.published import Published, published_tensors
from jaxrl_sglang.store import Array, Box, shape_of

aten = torch.ops.aten
_counting = threading.Lock()  # some loaders use a pool of threads


class _StandIn(torch.Tensor):
    """A tensor with no storage, whose operations go to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, *_: object) -> "_StandIn":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")


class Lazy(_StandIn):
    """A block of a tensor. Slicing, indexing, splitting and transposing stay lazy; anything else fetches it.

    `axes` are those of the tensor that this view has, in its order. It has indexed the others away.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, box: Box, axes: list[int], fetch: Callable[[Box], torch.Tensor]
    ) -> None:
        self.box = box
        self.axes = axes
        self.fetch = fetch

    @classmethod
    def __torch_dispatch__(
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (aten.detach.default, aten.alias.default):
            return args[0].part(0, None, None)
        if func is aten.slice.Tensor and args[4:] in ((), (1,)):
            return args[0].part(*args[1:4])
        if func in _LAZY_METHODS:
            return _LAZY_METHODS[func](*args)
        if func is aten.copy_.default and not isinstance(args[0], Lazy):  # the usual case, spared the search below
            return func(args[0], args[1].fetched(), *args[2:], **(kwargs or {}))
        if func._schema.is_mutable and isinstance(args[0], Lazy):  # The change would be lost, or spoil a delta's base.
            raise ValueError(f"its loader changes a tensor in place ({func})")
        fetched_args, fetched_kwargs = tree_map_only(Lazy, Lazy.fetched, (args, kwargs or {}))
        return func(*fetched_args, **fetched_kwargs)

    def fetched(self) -> torch.Tensor:
        block = self.fetch(self.box)
        if self.axes == list(range(len(self.box))):
            return block
        indexed = [axis for axis in range(len(self.box)) if axis not in self.axes]
        return block.permute(*indexed, *self.axes)[(0,) * len(indexed)]

    def part(self, dim: int = 0, start: int | None = None, stop: int | None = None) -> "Lazy":
        """The slice from `start` to `stop` along `dim`, still unfetched."""
        box = list(self.box)
        kept = range(*box[self.axes[dim]])[start:stop]
        box[self.axes[dim]] = (kept.start, kept.start + len(kept))
        return self._view(tuple(box), self.axes)

    def _entry(self, dim: int, index: int) -> "Lazy":
        start = range(self.shape[dim])[index]
        return self._view(self.part(dim, start, start + 1).box, [axis for axis in self.axes if axis != self.axes[dim]])

    def _parts(self, sizes: int | Sequence[int], dim: int = 0) -> list["Lazy"]:
        length = self.shape[dim]
        edges = [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *itertools.accumulate(sizes)]
        if edges[-1] != length:
            raise ValueError(f"a tensor of shape {tuple(self.shape)} is split into {sizes}")
        return [self.part(dim, start, stop) for start, stop in itertools.pairwise(edges)]

    def _swapped(self, first: int = 0, second: int = -1) -> "Lazy":
        axes = list(self.axes)
        axes[first], axes[second] = axes[second], axes[first]
        return self._view(self.box, axes)

    def _zeroed(self) -> "Lazy":
        """gpt-oss's loader zeroes a bias on all ranks but one, since their outputs are summed."""
        fetch = self.fetch
        self.fetch = lambda box: torch.zeros_like(fetch(box))
        return self

    def _view(self, box: Box, axes: list[int]) -> "Lazy":
        return Lazy([box[axis][1] - box[axis][0] for axis in axes], self.dtype, box, axes, self.fetch)


_LAZY_METHODS: dict[torch._ops.OpOverload, Callable[..., object]] = {
    aten.select.int: Lazy._entry,
    aten.split.Tensor: Lazy._parts,
    aten.split_with_sizes.default: Lazy._parts,
    aten.transpose.int: Lazy._swapped,
    aten.t.default: Lazy._swapped,
    aten.zero_.default: Lazy._zeroed,
}


class ShapeOnly(_StandIn):
    """A tensor with a shape but no values. Copying it into a real one only counts the elements."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, copied: Counter[int]) -> None:
        self.copied = copied

    @classmethod
    def __torch_dispatch__(
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        shape_only: list[ShapeOnly] = []
        tree_map_only(ShapeOnly, shape_only.append, (args, kwargs))
        if func is aten.copy_.default and not isinstance(args[0], ShapeOnly):
            if args[0].numel() != args[1].numel():
                raise ValueError(f"a tensor of shape {tuple(args[1].shape)} goes where {tuple(args[0].shape)} fits")
            with _counting:
                shape_only[0].copied[args[0].untyped_storage().data_ptr()] += args[0].numel()
            return args[0]
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "device"}
        meta_args, meta_kwargs = tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
        )
        return tree_map_only(
            torch.Tensor, lambda x: ShapeOnly(x.shape, x.dtype, shape_only[0].copied), func(*meta_args, **meta_kwargs)
        )


Fetch = Callable[[Published, Box], torch.Tensor]
Wanted = dict[str, dict[Box, list[tuple[int, ...]]]]


def lazy_tensors(
    model: torch.nn.Module, arrays: Mapping[str, Array], fetch: Fetch, held: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor under the name that `model` knows it by: from `held`, or as a `Lazy` that `fetch` fills."""
    prefix = text_prefix(model)
    for tensor in published_tensors(arrays):
        if tensor.name in held:
            yield served_name(tensor.name, prefix), held[tensor.name]
            continue
        whole = tuple((0, size) for size in tensor.shape)
        axes = list(range(len(whole)))
        lazy = Lazy(tensor.shape, getattr(torch, tensor.dtype), whole, axes, partial(fetch, tensor))
        yield served_name(tensor.name, prefix), lazy


def dry_run(model: torch.nn.Module, arrays: Mapping[str, Array]) -> tuple[Wanted, Counter[int]]:
    """Runs the model's loader on tensors without values, to see what it takes.

    Returns the tensors that each block was wanted from, by array, and the elements copied to each storage.
    """
    wanted: Wanted = {key: defaultdict(list) for key in arrays}
    copied: Counter[int] = Counter()

    def fetch(tensor: Published, box: Box) -> torch.Tensor:
        with _counting:
            for piece in tensor.pieces(box):
                wanted[piece.key][piece.box].append(piece.position)
        return ShapeOnly(shape_of(box), getattr(torch, tensor.dtype), copied)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in lazy_tensors(model, arrays, fetch, {}):
            if tensor.numel() > 1:
                yield name, tensor
            else:
                tensor.clone()  # SGLang reads a scalar's value, so this one is only marked as wanted

    model.load_weights(tensors())
    return wanted, copied

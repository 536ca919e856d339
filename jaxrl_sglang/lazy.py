"""Stand-ins for a checkpoint's tensors. SGLang's own loader slices them, and so decides what a rank needs."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from jaxrl_sglang.store import Array, Box

aten = torch.ops.aten
_counting = threading.Lock()  # some loaders use a pool of threads


class _StandIn(torch.Tensor):
    """A tensor with no storage, whose operations go to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, *_: object) -> "_StandIn":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")


class Lazy(_StandIn):
    """A block of a tensor. Slicing narrows it; anything else fetches it."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, box: Box, fetch: Callable[[Box], torch.Tensor]
    ) -> None:
        self.box = box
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
        fetched_args, fetched_kwargs = tree_map_only(Lazy, lambda lazy: lazy.fetch(lazy.box), (args, kwargs or {}))
        return func(*fetched_args, **fetched_kwargs)

    def part(self, dim: int = 0, start: int | None = None, stop: int | None = None) -> "Lazy":
        """The slice from `start` to `stop` along `dim`, still unfetched."""
        box = list(self.box)
        kept = range(*box[dim])[start:stop]
        box[dim] = (kept.start, kept.start + len(kept))
        return Lazy([b - a for a, b in box], self.dtype, tuple(box), self.fetch)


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


Fetch = Callable[[str, tuple[int, ...], Box], torch.Tensor]


def lazy_tensors(arrays: Mapping[str, Array], fetch: Fetch) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor's name and a `Lazy` for it.

    `fetch` gets an array's name, a tensor's index in its stack, and a block of that tensor.
    """
    for key, array in arrays.items():
        whole = tuple((0, size) for size in array.shape)
        dtype = getattr(torch, array.dtype)
        for index, name in array.tensors():
            yield name, Lazy(array.shape, dtype, whole, partial(fetch, key, index))


def dry_run(
    model: torch.nn.Module, arrays: Mapping[str, Array]
) -> tuple[dict[str, dict[Box, list[tuple[int, ...]]]], Counter[int]]:
    """Runs the model's loader on tensors without values, to see what it takes.

    Returns the tensors that each block was wanted from, by array, and the elements copied to each storage.
    """
    wanted: dict[str, dict[Box, list[tuple[int, ...]]]] = {key: defaultdict(list) for key in arrays}
    copied: Counter[int] = Counter()

    def fetch(key: str, index: tuple[int, ...], box: Box) -> torch.Tensor:
        with _counting:
            wanted[key][box].append(index)
        return ShapeOnly([stop - start for start, stop in box], getattr(torch, arrays[key].dtype), copied)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in lazy_tensors(arrays, fetch):
            if tensor.numel() > 1:
                yield name, tensor
            else:
                tensor.clone()  # SGLang reads a scalar's value, so this one is only marked as wanted

    model.load_weights(tensors())
    return wanted, copied

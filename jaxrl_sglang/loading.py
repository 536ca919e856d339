"""Brings one rank's slices of a version into host memory, and checks them, before any weight is touched."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from jaxrl_sglang.lazy import Wanted, dry_run, lazy_tensors
from jaxrl_sglang.models import needed_parameters
from jaxrl_sglang.published import Piece, Plain, Published
from jaxrl_sglang.store import Array, Box, Reader, StoreError, as_bits, shape_of


class Slices(Reader):
    """The blocks that `model` takes from `arrays`. Raises `StoreError` unless they fit it and fill it."""

    def __init__(self, model: torch.nn.Module, arrays: Mapping[str, Array], ranks: int) -> None:
        try:
            wanted, copied = dry_run(model, arrays)
        except Exception as error:  # a loader can raise anything
            raise StoreError(f"The weights do not fit this server's model: {type(error).__name__}: {error}") from error
        for key, array in arrays.items():
            _check_used(array, wanted[key], ranks)
        _check_filled(model, copied)
        taken = sum(len(indices) * math.prod(shape_of(box)) for key in arrays for box, indices in wanted[key].items())
        if copied.total() > taken:  # SGLang pads a tensor that is too small with zeros, and says nothing
            raise StoreError("The weights do not fit this server's model: some are too small.")
        self._model = model
        # One read covers the same block of every layer and local expert.
        self._stacks = {(key, box): _bounding_box(indices) for key in arrays for box, indices in wanted[key].items()}
        super().__init__(arrays, {key: {self._stacks[key, box] + box for box in wanted[key]} for key in arrays})
        self._whole = self._whole_tensors(wanted)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The version that was last read, as SGLang's loader takes a checkpoint."""
        return lazy_tensors(self._model, self.arrays, self._fetch, self._whole)

    def _whole_tensors(self, wanted: Wanted) -> dict[str, torch.Tensor]:
        """Views of those that this rank takes all of, by name. They need no stand-in, which is slow to copy from."""
        tensors = {}
        for key, array in self.arrays.items():
            whole = tuple((0, size) for size in array.shape)
            positions = set() if array.fused else set(wanted[key].get(whole, ()))
            for position, name in array.tensors():
                if position in positions:
                    tensors[name] = self._held(Piece(key, position, whole, ()))
        return tensors

    def _fetch(self, tensor: Published, box: Box) -> torch.Tensor:
        if isinstance(tensor, Plain):
            return self._held(*tensor.pieces(box))
        joined = torch.empty(shape_of(box), dtype=getattr(torch, tensor.dtype), device="cpu")
        for piece in tensor.pieces(box):
            joined[piece.place] = self._held(piece).T if piece.transposed else self._held(piece)
        return joined

    def _held(self, piece: Piece) -> torch.Tensor:
        stack = self._stacks[piece.key, piece.box]
        position = tuple(i - start for i, (start, _) in zip(piece.position, stack, strict=True))
        block = self.blocks[piece.key, stack + piece.box][position]
        return torch.from_numpy(as_bits(block)).view(getattr(torch, self.arrays[piece.key].dtype))


def _bounding_box(indices: list[tuple[int, ...]]) -> Box:
    return tuple((int(axis.min()), int(axis.max()) + 1) for axis in np.array(indices).T)


def _check_used(array: Array, boxes: Iterable[Box], ranks: int) -> None:
    """Refuses an array that the model has no place for, or takes too little of."""
    if not boxes and len(array.stack) < 2:  # a rank's part of the experts may be all padding
        raise StoreError(f"This server's model has no place for the tensor {array.names[0]}.")
    for box in boxes:
        # The last rank's share may be short; any other that is means that the tensor is too large.
        if any(
            stop < size and (stop - start) * ranks < size for (start, stop), size in zip(box, array.shape, strict=True)
        ):
            raise StoreError(f"The tensor {array.names[0]} has shape {array.shape}, too large for this server's model.")


def _check_filled(model: torch.nn.Module, copied: Counter[int]) -> None:
    """Refuses weights that would leave a part of any parameter as it was."""
    for name, weight, entries in needed_parameters(model):
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        filled = copied[_address(weight)]
        if hasattr(module, "org_vocab_size"):  # padded, and its loader checks its size
            whole = _address(weight) in copied
        elif leaf in ("w13_weight", "w2_weight"):  # experts, which some kernels pad: gate, up and down must be alike
            whole = copied[_address(module.w13_weight)] == 2 * copied[_address(module.w2_weight)]
            whole &= filled > 0 or module.moe_tp_rank > 0
        else:
            whole = filled >= entries or entries == 1
        if not whole:
            raise StoreError(f"The weights fill {filled} of the {entries} entries of the server's {name}.")


def _address(weight: torch.Tensor) -> int:
    return weight.untyped_storage().data_ptr()

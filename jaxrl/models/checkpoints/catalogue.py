"""Finds each of our weights among a checkpoint's tensors, however they are prefixed, fused or quantised."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.fused import STACKED_EXPERTS, Slot, SomeRows, Transposed
from jaxrl.models.checkpoints.names import expert_at, stored_tensors, tensor_shape
from jaxrl.models.checkpoints.quantisation import FP8, MXFP4, SCALES, QuantisedTensor
from jaxrl.models.checkpoints.tensors import FLOATS, INTEGERS, Readable, Tensor, read_whole
from jaxrl.models.parts.weight import Weight

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# Where multimodal checkpoints keep the text model, and where a text model's own checkpoint has the same.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}


def text_name(name: str) -> str:
    """A tensor's name as a checkpoint of the text model alone has it."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if name.startswith(prefix):
            return plain + name.removeprefix(prefix)
    return name


class Catalogue:
    """The tensors of the checkpoint at `where`. `fp8_block` is the rows and columns that share a scale."""

    def __init__(self, tensors: Mapping[str, Tensor], fp8_block: tuple[int, int], where: str) -> None:
        self.tensors = {text_name(name): tensor for name, tensor in tensors.items()}
        self._spellings = {text_name(name): name for name in tensors}
        self._prefixes = [prefix for prefix in _TEXT_PREFIXES if any(name.startswith(prefix) for name in tensors)]
        self._fp8_block = fp8_block
        self._where = where

    def spell(self, name: str) -> str:
        """The reverse of `text_name`: a tensor of the text model, as these files would name it."""
        for prefix in self._prefixes:
            if name.startswith(plain := _TEXT_PREFIXES[prefix]):
                return prefix + name.removeprefix(plain)
        return name

    def find(self, stored: str, weight: Weight, expert: int | None) -> Readable:
        """One of a weight's stored tensors, once its type, its shape and any scales have been checked."""
        name, slot = self._holder(stored, weight, expert)
        shape = tensor_shape(weight)
        if slot is None:
            return self._open(name, shape, None, integer=weight.integer)
        shape = (slot.total_rows, *shape[1:])
        if slot.fused.transposed and not name.endswith("_blocks"):  # MXFP4's blocks always run along the inputs
            return SomeRows(Transposed(self._open(name, shape[::-1], expert)), slot.rows)
        return SomeRows(self._open(name, shape, expert), slot.rows)

    def holders(self, weights: Mapping[str, Weight]) -> set[str]:
        """The tensors that `weights` are read from."""
        return {
            self._holder(stored, weight, expert_at(weight, index))[0]
            for name, weight in weights.items()
            for index, stored in stored_tensors(name, weight)
        }

    def others(self, weights: Mapping[str, Weight]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the tensors that hold none of `weights`, such as a vision tower's. Quantised ones come as bfloat16."""
        ours = self.holders(weights) | {HEAD}  # a tied model may store a copy of its table, which training outdates
        quantised = {name for name, tensor in self.tensors.items() if tensor.type in (*FP8, *MXFP4)}
        scales = set(map(self._scale_of, quantised))
        for name, tensor in self.tensors.items():
            if name in ours or name in scales:
                continue
            if name in quantised:
                yield self._spellings[name], read_whole(self._dequantised(name, tensor, None))
            elif tensor.type in FLOATS or tensor.type in INTEGERS:
                yield self._spellings[name], tensor.read().reshape(tensor.shape)
            else:
                raise self.error(name, f"has the unsupported type {tensor.type}")

    def error(self, name: str, problem: str) -> UserError:
        return UserError(f"In {self._where}, the tensor {self._spellings.get(name) or self.spell(name)} {problem}.")

    def _holder(self, stored: str, weight: Weight, expert: int | None) -> tuple[str, Slot | None]:
        """The name of the tensor that holds `stored`, and the place in it. The name may be of one that is missing."""
        if stored in self.tensors:
            return stored, None
        slot = weight.slot or _slot_in_stacked_experts(stored, weight, expert)
        if slot is None:
            return stored, None
        name = slot.tensor_name(stored, expert)
        if f"{name}_blocks" in self.tensors:
            return f"{name}_blocks", slot
        return (name, slot) if weight.slot or name in self.tensors else (stored, None)

    def _open(self, name: str, shape: tuple[int, ...], expert: int | None, *, integer: bool = False) -> Readable:
        """The tensor `name`, or one expert's entry in it, which must have `shape`."""
        if name not in self.tensors:
            raise self.error(name, "is missing")
        tensor = self._entry(name, expert)
        found: Readable = tensor
        if tensor.type not in (INTEGERS if integer else FLOATS):
            found = self._dequantised(name, tensor, expert)
        elif scale := self._scale_of(name):
            raise self.error(name, f"is not quantised ({tensor.type}), yet has the scale {scale}")
        if found.shape != shape:
            of_one = "" if expert is None else " for each expert"
            raise self.error(name, f"has shape {found.shape}{of_one}, but config.json implies {shape}")
        if isinstance(found, QuantisedTensor) and found.scales.shape != found.scale_shape:
            scale = self._scale_of(name)
            raise self.error(scale, f"has shape {found.scales.shape}, but its weight needs {found.scale_shape}")
        return found

    def _entry(self, name: str, expert: int | None) -> Tensor:
        tensor = self.tensors[name]
        if expert is None:
            return tensor
        if len(tensor.shape) < 2 or expert >= tensor.shape[0]:
            raise self.error(name, f"has shape {tensor.shape}, but config.json implies an expert {expert}")
        return tensor.entry(expert)

    def _dequantised(self, name: str, codes: Tensor, expert: int | None) -> QuantisedTensor:
        if name.endswith("_blocks") and len(codes.shape) == 3:
            rows, blocks, block_bytes = codes.shape
            codes = codes._replace(shape=(rows, blocks * block_bytes))
        if codes.type not in (*FP8, *MXFP4) or len(codes.shape) != 2:
            raise self.error(name, f"has the unsupported type {codes.type}")
        scale = self._scale_of(name)
        if not scale:
            spellings = " or ".join(reversed(_scale_names(name)))
            raise self.error(name, f"is quantised ({codes.type}), but its scale {spellings} is missing")
        if self.tensors[scale].type not in SCALES:
            raise self.error(scale, f"has the unsupported type {self.tensors[scale].type}")
        return QuantisedTensor(codes, self._entry(scale, expert), self._fp8_block)

    def _scale_of(self, name: str) -> str:
        """The name of a tensor's scales, or "" if it has none."""
        return next((scale for scale in _scale_names(name) if scale in self.tensors), "")


def _scale_names(name: str) -> list[str]:
    if name.endswith("_blocks"):
        return [name.removesuffix("blocks") + "scales"]
    if name.endswith(".weight"):
        return [name.removesuffix("weight") + "scale", f"{name}_scale_inv"]
    return [f"{name}_scale_inv"]


def _slot_in_stacked_experts(stored: str, weight: Weight, expert: int | None) -> Slot | None:
    for fused in STACKED_EXPERTS:
        if part := fused.part_in(stored.replace(f".experts.{expert}.", ".experts.")):
            return fused.slot(part, [tensor_shape(weight)[0]] * len(fused.parts))
    return None

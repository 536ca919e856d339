"""Reads a Hugging Face checkpoint: its architecture, its tokenizer, and any part of any weight."""

import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import DTypeLike

from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.files import INDEX_FILE, SMALL_FILES, locate, read_json
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.checkpoints.quantisation import FP8, MXFP4, SCALES, QuantisedTensor
from jaxrl.models.checkpoints.tensors import FLOATS, INTEGERS, Tensor, list_tensors
from jaxrl.models.families import family_named, read_architecture
from jaxrl.models.parts.weight import Weight

if TYPE_CHECKING:
    import transformers

_VALUES_AT_ONCE = 2**20  # that are read and converted


def architecture_of(path: str) -> Architecture:
    """Reads a model's architecture, by hub name or folder. Needs only its `config.json`."""
    return read_architecture(read_json(locate(path, ("config.json",)) / "config.json"))


class HFCheckpoint:
    """A pretrained model's files, by hub name or folder."""

    def __init__(self, path: str) -> None:
        # The architecture comes first, so that an unsupported model is refused before its download.
        self.arch = architecture_of(path)
        self.folder = locate(path, (*SMALL_FILES, "*.safetensors", INDEX_FILE))
        index = self.folder / INDEX_FILE
        files = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else ["model.safetensors"]
        tensors = {name: tensor for file in files for name, tensor in list_tensors(self.folder / file).items()}
        self._family = family_named(self.arch.family)
        self._tensors = self._family.rename_tensors(tensors)
        self._fp8_block = self._family.fp8_block(read_json(self.folder / "config.json"))

    def check(self, weights: Mapping[str, Weight]) -> None:
        """Refuses a checkpoint that cannot supply `weights`, and names the tensor at fault."""
        for name, weight in weights.items():
            if weight.adapter:
                continue
            for index, stored in stored_tensors(name, weight):
                tensor = self._find(stored, weight, len(index))
                if weight.integer and not np.isin(tensor.read(()), np.arange(self.arch.experts)).all():
                    raise self._error(stored, f"names an expert that is not one of the {self.arch.experts}")

    def read(self, name: str, weight: Weight, part: tuple[slice, ...], dtype: DTypeLike) -> np.ndarray:
        """One device's part of a weight. Only that part is read, and dequantised, a band of rows at a time."""
        ranges = [range(*piece.indices(size)) for piece, size in zip(part, weight.shape, strict=True)]
        out = np.empty([len(wanted) for wanted in ranges], dtype)
        for index, stored in stored_tensors(name, weight):
            along_stacks = list(zip(index, ranges, strict=False))
            if not all(place in wanted for place, wanted in along_stacks):
                continue
            tensor = self._find(stored, weight, len(index))
            target = out[tuple(place - wanted.start for place, wanted in along_stacks)]
            rows, *other_axes = ranges[len(index) :]
            height = max(1, _VALUES_AT_ONCE // math.prod(tensor.shape[1:]))
            for top in range(0, len(rows), height):
                band = (rows[top : top + height], *other_axes)
                target[top : top + height] = tensor.read(tuple(slice(wanted.start, wanted.stop) for wanted in band))
        return out

    def fingerprint(self) -> str:
        """A digest of the shapes and of a sample of the weights, which tells models apart wherever their files are."""
        names = sorted(self._tensors)
        digest = hashlib.sha256(repr([(name, self._tensors[name].shape) for name in names]).encode())
        for name in names[:: max(1, len(names) // 16)]:
            digest.update(np.atleast_1d(self._tensors[name].read())[:1].tobytes())
        return digest.hexdigest()[:16]

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """Loads the tokenizer. One with no chat template gets its family's, if there is one."""
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{self.folder} has no tokenizer files.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder)
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {self.folder}: {error}") from error
        if self._family.chat_template and not tokenizer.chat_template:
            tokenizer.chat_template = self._family.chat_template.read_text("utf-8")
        return tokenizer

    def end_tokens(self) -> set[int]:
        """The ids that the model's own files say end a response."""
        files = [self.folder / name for name in ("config.json", "generation_config.json")]
        found = [read_json(file).get("eos_token_id") for file in files if file.exists()]
        return {int(token) for ids in found if ids is not None for token in np.ravel(ids)}

    def _find(self, stored: str, weight: Weight, stacked_axes: int) -> Tensor | QuantisedTensor:
        """The tensor named `stored`, once its type, its shape and any scales have been checked against `weight`."""
        if stored not in self._tensors:
            raise self._error(stored, "is missing")
        tensor = self._tensors[stored]
        scale = stored.removesuffix("weight") + "scale"
        found: Tensor | QuantisedTensor = tensor
        if tensor.type not in (INTEGERS if weight.integer else FLOATS):
            is_quantised = tensor.type in (*FP8, *MXFP4) and len(tensor.shape) == 2 and stored.endswith(".weight")
            if not (self._fp8_block and is_quantised):
                raise self._error(stored, f"has the unsupported type {tensor.type}")
            if scale not in self._tensors:
                raise self._error(stored, f"is quantised ({tensor.type}), but its scale {scale} is missing")
            found = QuantisedTensor(tensor, self._tensors[scale], self._fp8_block)
        elif stored.endswith(".weight") and scale in self._tensors:
            raise self._error(stored, f"is not quantised ({tensor.type}), yet has the scale {scale}")
        wanted = weight.shape[stacked_axes:]
        if found.shape != wanted:
            raise self._error(stored, f"has shape {found.shape}, but config.json implies {wanted}")
        if isinstance(found, QuantisedTensor):
            if found.scales.type not in SCALES:
                raise self._error(scale, f"has the unsupported type {found.scales.type}")
            if found.scales.shape != found.scale_shape:
                raise self._error(scale, f"has shape {found.scales.shape}, but its weight needs {found.scale_shape}")
        return found

    def _error(self, stored: str, problem: str) -> UserError:
        return UserError(f"In {self.folder}, the tensor {stored} {problem}.")

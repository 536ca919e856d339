"""Reads a Hugging Face checkpoint: its architecture, its tokenizer, and any part of any weight."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from jax.typing import DTypeLike

from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.bucket import BucketFile, BucketFolder, MissingFile
from jaxrl.models.checkpoints.bucket_cache import copy_files
from jaxrl.models.checkpoints.catalogue import Catalogue
from jaxrl.models.checkpoints.files import INDEX_FILE, SMALL_FILES, WEIGHT_FILES, is_url, locate, read_json
from jaxrl.models.checkpoints.names import expert_at, stacked_axes, stored_tensors
from jaxrl.models.checkpoints.quantisation import read_fp8_block
from jaxrl.models.checkpoints.tensors import Readable, read_header, read_whole
from jaxrl.models.families import family_named, read_architecture
from jaxrl.models.parts.weight import Weight

if TYPE_CHECKING:
    import transformers

Item = TypeVar("Item")
Result = TypeVar("Result")

_VALUES_AT_ONCE = 2**20  # that are read and converted
_VALUES_IN_A_REQUEST = 2**23  # from a bucket; one of DeepSeek-V4-Flash's expert matrices
_REQUESTS_AT_ONCE = 16


class _Band(NamedTuple):
    """Rows of a tensor that are read together, and the array that they go to."""

    tensor: Readable
    part: tuple[slice, ...]
    target: np.ndarray

    def copy(self) -> None:
        self.target[...] = self.tensor.read(self.part)


def architecture_of(path: str) -> Architecture:
    """Reads a model's architecture, by hub name, folder or bucket. Needs only its `config.json`."""
    return read_architecture(read_json(locate(path, ("config.json",)) / "config.json"))


class HFCheckpoint:
    """A pretrained model's files, by hub name, folder or bucket.

    `folder` is local, and has the config and the tokenizer. It has the weights too, unless they are `in_bucket`.
    """

    def __init__(self, path: str) -> None:
        # The architecture comes first, so that an unsupported model is refused before its download.
        self.arch = architecture_of(path)
        self.folder = locate(path, (*SMALL_FILES, WEIGHT_FILES, INDEX_FILE))
        self.in_bucket = is_url(path)
        self._source = BucketFolder(path) if self.in_bucket else self.folder
        self._where = path if self.in_bucket else self.folder
        self._headers = self._map(partial(read_header, self._source), self._weight_files())
        tensors = {name: tensor for header in self._headers for name, tensor in header.tensors.items()}
        self._family = family_named(self.arch.family)
        self._tensors = self._family.rename_tensors(tensors)
        fp8_block = read_fp8_block(read_json(self.folder / "config.json"))
        self.catalogue = Catalogue(self._tensors, fp8_block, str(self._where))

    def check(self, weights: Mapping[str, Weight]) -> None:
        """Refuses a checkpoint that cannot supply `weights`, and names the tensor at fault."""
        for name, weight in weights.items():
            if weight.adapter:
                continue
            for index, stored in stored_tensors(name, weight):
                tensor = self.catalogue.find(stored, weight, expert_at(weight, index))
                if weight.integer and not np.isin(read_whole(tensor), np.arange(self.arch.experts)).all():
                    raise self.catalogue.error(stored, f"names an expert that is not one of the {self.arch.experts}")

    def read(self, name: str, weight: Weight, part: tuple[slice, ...], dtype: DTypeLike) -> np.ndarray:
        """One device's part of a weight. Only that part is read, and dequantised, a band of rows at a time."""
        shape = [len(range(*piece.indices(size))) for piece, size in zip(part, weight.shape, strict=True)]
        out = np.empty(shape, dtype)
        self.read_rows(name, weight, part, 0, out)
        return out

    def read_rows(self, name: str, weight: Weight, part: tuple[slice, ...], first: int, out: np.ndarray) -> None:
        """Lays the rows of all the tensors in `part` end to end, and copies them to `out`, from row `first` on.

        It stops at the end of either. `out` is contiguous, in any shape.
        """
        self._map(_Band.copy, self._bands(name, weight, part, first, out))

    def folder_with_weights(self) -> Path:
        """A local folder with the whole model, for a program that cannot read a bucket. This may download it."""
        if isinstance(self._source, Path):
            return self.folder
        contents = {file.name: file.read_bytes() for file in self.folder.iterdir() if file.is_file()}
        if index := self._read_index():
            contents[INDEX_FILE] = index
        sizes = {header.file: header.size for header in self._headers if isinstance(header.file, BucketFile)}
        return copy_files(self._source.url, contents, sizes)

    def fingerprint(self) -> str:
        """A digest of the shapes and of a sample of the weights, which tells models apart wherever their files are."""
        names = sorted(self._tensors)
        digest = hashlib.sha256(repr([(name, self._tensors[name].shape) for name in names]).encode())
        sample = [self._tensors[name] for name in names[:: max(1, len(names) // 16)]]
        for first_row in self._map(lambda tensor: tensor.read((slice(0, 1),)), sample):
            digest.update(first_row.tobytes())
        return digest.hexdigest()[:16]

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """Loads the tokenizer. One with no chat template gets its family's, if there is one."""
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{self._where} has no tokenizer files.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder)
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {self._where}: {error}") from error
        if self._family.chat_template and not tokenizer.chat_template:
            tokenizer.chat_template = self._family.chat_template.read_text("utf-8")
        return tokenizer

    def end_tokens(self) -> set[int]:
        """The ids that the model's own files say end a response."""
        files = [self.folder / name for name in ("config.json", "generation_config.json")]
        found = [read_json(file).get("eos_token_id") for file in files if file.exists()]
        return {int(token) for ids in found if ids is not None for token in np.ravel(ids)}

    def _read_index(self) -> bytes | None:
        try:
            if isinstance(self._source, BucketFolder):
                return self._source.read(INDEX_FILE)[0]
            return (self._source / INDEX_FILE).read_bytes()
        except (MissingFile, FileNotFoundError):
            return None

    def _weight_files(self) -> list[str]:
        try:
            index = self._read_index()
            return ["model.safetensors"] if index is None else sorted(set(json.loads(index)["weight_map"].values()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read the weight_map of {self._where}/{INDEX_FILE}: {error}") from error

    def _bands(
        self, name: str, weight: Weight, part: tuple[slice, ...], first: int, out: np.ndarray
    ) -> Iterator[_Band]:
        ranges = [range(*piece.indices(size)) for piece, size in zip(part, weight.shape, strict=True)]
        depth = len(stacked_axes(weight))
        stacks = ranges[:depth]
        rows, *other_axes = ranges[depth:]
        out = out.reshape(-1, *map(len, other_axes))
        values = _VALUES_IN_A_REQUEST if self.in_bucket else _VALUES_AT_ONCE
        height = max(1, values // math.prod(weight.shape[depth + 1 :]))
        if getattr(weight, "slot", None) and weight.slot.fused.transposed:
            height = len(rows)  # a band of our rows touches every row of the file's
        place = -first  # in `out`, of this tensor's first row
        for index, stored in stored_tensors(name, weight):
            if not all(number in wanted for number, wanted in zip(index, stacks, strict=True)):
                continue
            end = min(len(rows), len(out) - place)
            for top in range(max(0, -place), end, height):
                bottom = min(top + height, end)
                band = tuple(slice(wanted.start, wanted.stop) for wanted in (rows[top:bottom], *other_axes))
                tensor = self.catalogue.find(stored, weight, expert_at(weight, index))
                yield _Band(tensor, band, out[place + top : place + bottom])
            place += len(rows)

    def _map(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Reads a disk in order, and a bucket with many requests at once, since each waits long for its first byte."""
        if not self.in_bucket:
            return list(map(read, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(read, items))

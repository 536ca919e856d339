"""Reads a Hugging Face checkpoint: its architecture, its tokenizer, and any part of any weight."""

import copy
import hashlib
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
from jaxrl.models.checkpoints.adapter import Adapter, Merged, Update
from jaxrl.models.checkpoints.bucket import BucketFile, BucketFolder
from jaxrl.models.checkpoints.bucket_cache import copy_files, link_files
from jaxrl.models.checkpoints.catalogue import EMBEDDING, HEAD, Catalogue
from jaxrl.models.checkpoints.files import (
    INDEX_FILE,
    SMALL_FILES,
    WEIGHT_FILES,
    base_of,
    configs_of,
    has_adapter,
    is_url,
    locate,
    open_folder,
    read_json,
    read_small_files,
    small_files,
)
from jaxrl.models.checkpoints.names import Index, adapter_names, expert_at, stacked_axes, stored_tensors
from jaxrl.models.checkpoints.quantisation import read_fp8_block
from jaxrl.models.checkpoints.tensors import Readable, read_whole
from jaxrl.models.checkpoints.tokenizer import end_tokens, load_tokenizer
from jaxrl.models.checkpoints.weight_files import open_weights, read_index, weight_files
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
    """Reads a model's architecture, by hub name, folder or bucket. Needs only its `config.json`, or its base's."""
    return read_architecture(read_json(configs_of(base_of(path)) / "config.json"))


def includes_adapter(fingerprint: str) -> bool:
    """Whether the checkpoint with this fingerprint was read with an adapter."""
    return "+" in fingerprint


class HFCheckpoint:
    """A pretrained model's files, by hub name, folder or bucket.

    `folder` is local, and has the config and the tokenizer. A PEFT adapter at `path` is merged into the weights of its
    base model as they are read. Without `with_adapter`, only the weights at `path` itself are read.
    """

    def __init__(self, path: str, *, with_adapter: bool = True) -> None:
        self.base_path = base_of(path) if with_adapter else path
        # The configs come first, so that an unsupported model is refused before its download.
        config = read_json(configs_of(self.base_path) / "config.json")
        self.arch = read_architecture(config)
        self._family = family_named(self.arch.family)
        self.adapter = Adapter(path, self._family.rename_tensors) if with_adapter and has_adapter(path) else None
        all_files = (*SMALL_FILES, WEIGHT_FILES, INDEX_FILE)
        self._source = open_folder(self.base_path, all_files)
        self.folder = small_files(path) if self.adapter else locate(path, all_files)
        self.in_bucket = is_url(self.base_path)
        self._where = self.base_path if self.in_bucket else str(self._source)
        self._files = weight_files(self._source, self.base_path)
        self._headers = self._map(partial(open_weights, self._source, self.base_path), self._files)
        tensors = {name: tensor for header in self._headers for name, tensor in header.tensors.items()}
        self._tensors = self._family.rename_tensors(tensors)
        self.catalogue = Catalogue(self._tensors, read_fp8_block(config), self._where)
        if self.arch.tied and HEAD in self.catalogue.tensors:  # Either name may be the one that was saved.
            self.catalogue.tensors.setdefault(EMBEDDING, self.catalogue.tensors[HEAD])
        if self.adapter:
            self.catalogue.tensors |= self.adapter.replacements
        self._unmerged: frozenset[str] = frozenset()

    def for_training(self, weights: Mapping[str, Weight]) -> "HFCheckpoint":
        """The same checkpoint, for a model with `weights`, which may have LoRA adapters of its own.

        Where one has the rank of the PEFT adapter's update, it is to start from that update, which is left unmerged.
        """
        if self.adapter is None:
            return self
        unmerged = set()
        for name, weight in weights.items():
            lora_a, _ = adapter_names(name)
            if lora_a not in weights:
                continue
            for _, stored in stored_tensors(name, weight):
                update = self.adapter.update_of(stored, weight)
                if update and update.magnitude is None and update.rank == weights[lora_a].shape[-2]:
                    unmerged.add(stored)
        split = copy.copy(self)
        split._unmerged = frozenset(unmerged)
        return split

    def updates(self, name: str, weight: Weight, *, merged: bool) -> dict[Index, Update]:
        """The adapter's updates to a weight's tensors: those that are merged as it is read, or those that are not."""
        if self.adapter is None:
            return {}
        return {
            index: update
            for index, stored in stored_tensors(name, weight)
            if (stored not in self._unmerged) == merged and (update := self.adapter.update_of(stored, weight))
        }

    def check(self, weights: Mapping[str, Weight]) -> None:
        """Refuses a checkpoint that cannot supply `weights`, and names the tensor at fault."""
        weights = {name: weight for name, weight in weights.items() if not weight.adapter}
        for name, weight in weights.items():
            for index, stored in stored_tensors(name, weight):
                tensor = self._find(stored, weight, index)
                if weight.integer and not np.isin(read_whole(tensor), np.arange(self.arch.experts)).all():
                    raise self.catalogue.error(stored, f"names an expert that is not one of the {self.arch.experts}")
        if self.adapter:
            self.adapter.check_used(weights, self.catalogue.holders(weights), tied=self.arch.tied)

    def check_head(self) -> None:
        """Refuses a tied model that stores a head which is not its embedding table. Reads both, if both are there."""
        head = self.catalogue.tensors.get(HEAD)
        table = self.catalogue.tensors.get(EMBEDDING)
        if not self.arch.tied or head is None or table is None or head == table:
            return

        def is_same(top: int) -> bool:
            rows = (slice(top, top + height),)
            return np.array_equal(head.read(rows).astype(np.float32), table.read(rows).astype(np.float32))

        height = max(1, _VALUES_AT_ONCE // self.arch.width)
        if head.shape != table.shape or not all(self._map(is_same, range(0, table.shape[0], height))):
            where = f"{self._where} with the adapter {self.adapter.path}" if self.adapter else self._where
            raise UserError(
                f"In {where}, config.json has tie_word_embeddings, but the stored {HEAD} differs from {EMBEDDING}. "
                f"Set tie_word_embeddings to false to use that head, as transformers does, or remove {HEAD}."
            )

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
        """A local folder with only the base model, for a program that cannot read a bucket. This may download it."""
        if self.folder == self._source:
            return self.folder
        contents = read_small_files(self.folder)
        if index := read_index(self._source):
            contents[INDEX_FILE] = index
        if isinstance(self._source, BucketFolder):
            sizes = {header.file: header.size for header in self._headers if isinstance(header.file, BucketFile)}
            return copy_files(self._source.url, contents, sizes)
        return link_files(self._source, contents, self._files)

    def fingerprint(self) -> str:
        """A digest of the shapes and of a sample of the weights, which tells models apart wherever their files are."""
        if self.adapter is None:
            return self._digest(self._tensors)
        updates = self.adapter.updates
        trained = {name: update.b for name, update in updates.items()} | self.adapter.replacements
        scales = repr([float(updates[name].scale) for name in sorted(updates)])
        return f"{self._digest(self._tensors)}+{self._digest(trained, scales)}"

    def tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """Loads the tokenizer. One with no chat template gets its family's, if there is one."""
        return load_tokenizer(self.folder, self._where, self._family.chat_template)

    def end_tokens(self) -> set[int]:
        """The ids that the model's own files say end a response."""
        return end_tokens(self.folder)

    def _digest(self, tensors: Mapping[str, Readable], extra: str = "") -> str:
        def first_row(tensor: Readable) -> np.ndarray:
            return tensor.read((slice(0, 1), *(slice(0, size) for size in tensor.shape[1:])))

        names = sorted(tensors)
        digest = hashlib.sha256((repr([(name, tensors[name].shape) for name in names]) + extra).encode())
        for row in self._map(first_row, [tensors[name] for name in names[:: max(1, len(names) // 16)]]):
            digest.update(row.tobytes())
        return digest.hexdigest()[:16]

    def _find(self, stored: str, weight: Weight, index: Index) -> Readable:
        tensor = self.catalogue.find(stored, weight, expert_at(weight, index))
        if self.adapter and stored not in self._unmerged and (update := self.adapter.update_of(stored, weight)):
            return Merged(tensor, update)
        return tensor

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
        if weight.slot and weight.slot.fused.transposed:
            height = len(rows)  # a band of our rows touches every row of the file's
        place = -first  # in `out`, of this tensor's first row
        for index, stored in stored_tensors(name, weight):
            if not all(number in wanted for number, wanted in zip(index, stacks, strict=True)):
                continue
            end = min(len(rows), len(out) - place)
            for top in range(max(0, -place), end, height):
                bottom = min(top + height, end)
                band = tuple(slice(wanted.start, wanted.stop) for wanted in (rows[top:bottom], *other_axes))
                yield _Band(self._find(stored, weight, index), band, out[place + top : place + bottom])
            place += len(rows)

    def _map(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Reads a disk in order, and a bucket with many requests at once, since each waits long for its first byte."""
        if not self.in_bucket:
            return list(map(read, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(read, items))

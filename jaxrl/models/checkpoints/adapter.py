"""A PEFT adapter's tensors, as changes to the tensors of its base model."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.adapter_config import AdapterConfig
from jaxrl.models.checkpoints.catalogue import EMBEDDING, HEAD, text_name
from jaxrl.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, configs_of, open_folder, read_json
from jaxrl.models.checkpoints.fused import SomeRows, Transposed
from jaxrl.models.checkpoints.names import stored_tensors, tensor_shape
from jaxrl.models.checkpoints.tensors import FLOATS, Readable, Tensor
from jaxrl.models.checkpoints.weight_files import open_weights
from jaxrl.models.parts.weight import Weight

log = logging.getLogger("jaxrl")

PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
_TOWER = re.compile(r"(model\.)?(visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector)\.")


class Update(NamedTuple):
    """W + scale B A. With `magnitude`, each row of that is then brought to that length, as DoRA does."""

    b: Readable  # [outputs, rank]
    a: Readable  # [rank, inputs]
    scale: float
    magnitude: Readable | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0]


class Merged(NamedTuple):
    """A matrix with an update added as it is read, in float32."""

    base: Readable
    update: Update

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        rows, columns = part
        if self.update.magnitude is None:
            return self._sum(rows, columns)
        whole_rows = self._sum(rows, slice(0, self.shape[1]))
        gains = self.update.magnitude.read((rows,)).astype(np.float32) / np.linalg.norm(whole_rows, axis=1)
        return gains[:, None] * whole_rows[:, columns]

    def _sum(self, rows: slice, columns: slice) -> np.ndarray:
        ranks = slice(0, self.update.rank)
        b = self.update.b.read((rows, ranks)).astype(np.float32)
        a = self.update.a.read((ranks, columns)).astype(np.float32)
        return self.base.read((rows, columns)).astype(np.float32) + self.update.scale * b @ a


def adapted_tensor(stored: str, weight: Weight) -> str:
    """The tensor that PEFT adapts in order to change a stored one: the fused tensor, if it is part of one."""
    if weight.slot and "experts" not in weight.axes:
        return weight.slot.tensor_name(stored)
    return stored


class Adapter:
    """The adapter at `path`. `rename` is its family's `rename_tensors`.

    `updates` and `replacements` go by the names of the base model's tensors. A replacement is a tensor that the
    adapter holds whole, such as a bias or one of `modules_to_save`.
    """

    def __init__(self, path: str, rename: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
        self.path = path
        self.config = AdapterConfig.read(read_json(configs_of(path) / ADAPTER_CONFIG), path)
        self.updates: dict[str, Update] = {}
        self.replacements: dict[str, Tensor] = {}
        self._of_towers: list[str] = []
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        header = open_weights(open_folder(path, (ADAPTER_WEIGHTS,)), path, ADAPTER_WEIGHTS)
        for name, tensor in header.tensors.items():
            name = name.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
            if _TOWER.match(name):
                self._of_towers.append(name)
            elif tensor.type not in FLOATS:
                raise self._error(name, f"has the unsupported type {tensor.type}")
            elif factor := _FACTOR.fullmatch(name):
                factors[factor[1]][factor[2]] = tensor
            else:
                self.replacements |= rename({text_name(name): tensor})
        for module, own in factors.items():
            update = self._update(module, own)
            name, *_ = rename({text_name(f"{module}.weight"): next(iter(own.values()))})
            self.updates[name] = update
        if not self.updates:
            raise UserError(f"{path}/{ADAPTER_WEIGHTS} has no LoRA tensors for the text model.")

    def update_of(self, stored: str, weight: Weight) -> Update | None:
        """The update to one of a weight's stored tensors, if it has one. A part of a fused tensor gets its rows."""
        name = adapted_tensor(stored, weight)
        if name not in self.updates:
            return None
        update = self.updates[name]
        slot = None if name == stored else weight.slot
        shape = tensor_shape(weight)
        wanted = (slot.total_rows, *shape[1:]) if slot else shape
        found = (update.b.shape[0], update.a.shape[1])
        if found != wanted:
            raise self._error(name, f"has an update of shape {found}, but the base model's has shape {wanted}")
        if slot is None:
            return update
        magnitude = update.magnitude and SomeRows(update.magnitude, slot.rows)
        return update._replace(b=SomeRows(update.b, slot.rows), magnitude=magnitude)

    def check_used(self, weights: Mapping[str, Weight], holders: set[str], *, tied: bool) -> None:
        """Refuses an adapter of which a model with `weights`, read from the tensors `holders`, would lose a part."""
        unties = [name for name in (EMBEDDING, HEAD) if name in self.updates]
        if EMBEDDING in self.replacements and HEAD not in self.replacements and not self.config.keeps_tying:
            unties.append(EMBEDDING)
        if tied and unties:
            raise self._error(
                unties[0],
                "is changed apart from the other table, to which tie_word_embeddings ties it. Give the base model "
                f"its own {HEAD}, and set tie_word_embeddings to false",
            )
        targets = {
            adapted_tensor(stored, weight)
            for name, weight in weights.items()
            for _, stored in stored_tensors(name, weight)
        }
        unused = (self.updates.keys() - targets) | (self.replacements.keys() - holders)
        if unused := unused - {HEAD}:  # a critic has no head
            raise self._error(min(unused), "is not one that this model has")

    def warn_of_towers(self) -> None:
        if self._of_towers:
            log.warning(
                "The adapter %s has %d tensors outside the text model, such as %s. They are left out.",
                self.path,
                len(self._of_towers),
                min(self._of_towers),
            )

    def _update(self, module: str, factors: Mapping[str, Tensor]) -> Update:
        is_embedding = "lora_embedding_A" in factors
        a_name, b_name = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A", "lora_B")
        wanted = {a_name, b_name, *["lora_magnitude_vector"] * self.config.decomposed}
        if set(factors) != wanted:
            raise self._error(module, f"has {sorted(factors)}, but {ADAPTER_CONFIG} implies {sorted(wanted)}")
        a = factors[a_name]
        b = factors[b_name]
        magnitude = factors.get("lora_magnitude_vector")
        rank = self.config.rank_of(module)
        if len(a.shape) != 2 or a.shape[0] != rank or b.shape[1:] != (rank,):
            raise self._error(module, f"has factors of shapes {b.shape} and {a.shape}, but its rank r is {rank}")
        if is_embedding and magnitude:
            raise self._error(module, "is an embedding table, for which use_dora is not implemented")
        if magnitude and magnitude.shape != b.shape[:1]:
            raise self._error(module, f"has magnitudes of shape {magnitude.shape} for {b.shape[0]} outputs")
        if is_embedding:  # A table has a row for each input.
            return Update(Transposed(a), Transposed(b), self.config.scale_of(module))
        return Update(b, a, self.config.scale_of(module), magnitude)

    def _error(self, name: str, problem: str) -> UserError:
        return UserError(f"In the adapter {self.path}, {name} {problem}.")

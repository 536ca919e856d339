"""The model that a run starts from, before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import small_files
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Transformer
from jaxrl.planning.shapes import build_model

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase


@dataclass
class BaseModel:
    """Each part is opened on first use, which may download it. On host 0, the start-up and the `Worker` share one."""

    config: Config

    @cached_property
    def pretrained(self) -> HFCheckpoint:
        return HFCheckpoint(self.config.model.path)

    @cached_property
    def model(self) -> Transformer:
        return build_model(self.config, self.pretrained.arch)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self.pretrained.tokenizer()

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a response: the model's own, and `rollout.stop_tokens`."""
        ids = self.pretrained.end_tokens() | {self.tokenizer.eos_token_id}
        ids |= {self._token_id(str(token)) for token in self.config.rollout.stop_tokens}
        return tuple(sorted(ids - {None}))

    def folder_for_servers(self) -> Path:
        """The model path of the SGLang servers that start here. It needs weights only without `sglang.dummy_load`."""
        if self.config.sglang.dummy_load:
            return small_files(self.config.model.path).resolve()
        return self.pretrained.folder_with_weights().resolve()

    def check(self) -> None:
        """Refuses a checkpoint that lacks weights or a tokenizer, and stop tokens that the model does not have."""
        self.pretrained.check(self.model.weights)
        _ = self.stop_tokens

    def _token_id(self, token: str) -> int:
        ids: Sequence[int]
        ids = [int(token)] if token.isdecimal() else self.tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1 or ids[0] >= self.model.arch.vocab:
            raise UserError(f"rollout.stop_tokens: {token!r} is not one token of this model.")
        return ids[0]

"""Qwen3's dense models, which normalise each head's queries and keys."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrl.models.architecture import Architecture
from jaxrl.models.families.standard import Standard

if TYPE_CHECKING:
    import transformers


class Qwen3(Standard):
    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        return dataclasses.replace(
            super().read_architecture(hf),
            qk_norm=True,
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
        )

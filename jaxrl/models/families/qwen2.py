"""Qwen2 and Qwen2.5, which have biases on their queries, keys and values."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrl.models.architecture import Architecture
from jaxrl.models.families.standard import Standard

if TYPE_CHECKING:
    import transformers


class Qwen2(Standard):
    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        return dataclasses.replace(super().read_architecture(hf), qkv_bias=True)

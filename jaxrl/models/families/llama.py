"""Llama, and the models that share its config, such as SmolLM2."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrl.models.architecture import Architecture
from jaxrl.models.families.standard import Standard

if TYPE_CHECKING:
    import transformers


class Llama(Standard):
    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> Architecture:
        return dataclasses.replace(
            super().read_architecture(hf),
            qkv_bias=hf.attention_bias,
            out_bias=hf.attention_bias,
            mlp_bias=hf.mlp_bias,
        )

"""The supported families of models, by the `model_type` in their `config.json`."""

from collections.abc import Mapping

from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.families.deepseek_v4.family import DeepseekV4
from jaxrl.models.families.llama import Llama
from jaxrl.models.families.qwen2 import Qwen2
from jaxrl.models.families.qwen3 import Qwen3
from jaxrl.models.families.qwen3_moe import Qwen3Moe
from jaxrl.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "deepseek_v4": DeepseekV4,
}


def family_named(model_type: object) -> type[Family]:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"Unsupported architecture {model_type!r}. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def read_architecture(config: Mapping[str, object]) -> Architecture:
    """Reads the contents of a `config.json`. Refuses a model that its family does not support."""
    from transformers import AutoConfig  # slow to import; it fills in each family's defaults and older spellings

    family = family_named(config.get("model_type"))
    family.fp8_block(config)  # refuses an unknown quantisation, by name, before transformers meets it
    try:
        hf = AutoConfig.for_model(**config)
    except Exception as error:  # its validators share no narrower class
        cause = f"it has the unknown value {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(f"The model's config.json is not valid: {cause}") from error
    for feature, is_present in family.unsupported_features(hf).items():
        if is_present:
            raise UserError(f"Unsupported model: it has {feature}.")
    return family.read_architecture(hf)

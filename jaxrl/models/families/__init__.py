"""The supported families of models. Every `Family` in this package is found, by its `model_types`."""

import copy
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.quantisation import check_quantisation
from jaxrl.models.family import Family
from jaxrl.models.hf_config import unsupported


def _find_families() -> dict[str, type[Family]]:
    found: dict[str, type[Family]] = {}
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        for member in vars(importlib.import_module(module.name)).values():
            if isinstance(member, type) and issubclass(member, Family) and "model_types" in vars(member):
                found |= dict.fromkeys(member.model_types, member)
    return dict(sorted(found.items()))


FAMILIES = _find_families()


def family_named(model_type: object) -> type[Family]:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"Unsupported architecture {model_type!r}. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def read_architecture(config: Mapping[str, object]) -> Architecture:
    """Reads the contents of a `config.json`. Refuses a model that its family does not support."""
    from transformers import AutoConfig  # slow to import; it fills in each family's defaults and older spellings

    family = family_named(config.get("model_type"))
    check_quantisation(config)  # refuses an unknown one, by name, before transformers meets it
    text = copy.deepcopy(_text_config(family, config))  # transformers changes what it is given
    try:
        hf = AutoConfig.for_model(**text)
    except Exception as error:  # its validators share no narrower class
        cause = f"it has the unknown value {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(f"The model's config.json is not valid: {cause}") from error
    for feature, is_present in family.unsupported_features(hf).items():
        if is_present:
            raise unsupported(feature)
    return family.read_architecture(hf)


def _text_config(family: type[Family], config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's part of a config, under the `model_type` that transformers knows it by."""
    name = family.model_types[0]
    text_type = f"{name}_text"
    if text_type not in family.model_types:
        return {**config, "model_type": name}
    if config["model_type"] == text_type:
        return dict(config)
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        raise UserError(f"The model's config.json has no text_config. A text model's model_type is {text_type!r}.")
    if text.get("model_type", text_type) != text_type:
        raise unsupported(f"a text_config whose model_type is {text['model_type']!r}, not {text_type!r}")
    # The head belongs to the outer model.
    tied = config.get("tie_word_embeddings")
    return {**text, "model_type": text_type} | ({} if tied is None else {"tie_word_embeddings": tied})

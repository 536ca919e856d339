"""The small files of an export: the base model's, changed to say how the run prompted and stopped the model."""

import json
import logging
from pathlib import Path
from typing import Any

from jaxrl.config import DataConfig
from jaxrl.models.checkpoints.files import read_json
from jaxrl.models.checkpoints.quantisation import unquantised
from jaxrl.models.checkpoints.tokenizer import end_tokens, eos_ids, load_tokenizer
from jaxrl.runs.records import Settings
from jaxrl.trainer.export_source import TrainedModel
from jaxrl.trainer.stop_tokens import find_stop_tokens

log = logging.getLogger("jaxrl")

_CHAT_SETTINGS = ("chat", "chat_template", "template_args")


def has_other_weights(trained: TrainedModel) -> bool:
    """Whether the export keeps weights that the run never read: towers, or layers that predict further tokens."""
    config = _exported_config(trained)
    return any(config.get(key) for key in ("text_config", "num_nextn_predict_layers", "mtp_num_hidden_layers"))


def write_small_files(trained: TrainedModel, folder: Path, dtype: str) -> None:
    for file in trained.small_files.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config: dict[str, Any] = _exported_config(trained) | {"dtype": dtype, "torch_dtype": dtype}
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"dtype": dtype}
        config["text_config"].pop("torch_dtype", None)
    write_json(folder / "config.json", config)
    data = _chat_settings(trained.record["settings"])
    _write_stop_tokens(trained, folder, data)
    _write_template(folder, {own.chat_template for own in data})


def causal_model_class(model_type: str) -> str:
    """The name of the class that transformers' `AutoModelForCausalLM` builds."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # slow to import

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) or model_type.title().replace("_", "") + "ForCausalLM"


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _exported_config(trained: TrainedModel) -> dict[str, Any]:
    config: dict[str, Any] = unquantised(trained.hf_config) | dict(trained.model.family.export_config)
    if not config.get("architectures"):  # SGLang picks its model by this
        config["architectures"] = [causal_model_class(config["model_type"])]
    return config


def _chat_settings(settings: Settings) -> list[DataConfig]:
    """How each of the run's tasks used a chat template."""
    return [
        DataConfig(**{key: task.get(key, settings[f"data.{key}"]) for key in _CHAT_SETTINGS})
        for task in (settings.get("tasks") or {"": {}}).values()
    ]


def _write_stop_tokens(trained: TrainedModel, folder: Path, data: list[DataConfig]) -> None:
    """Puts all of the run's in `generation_config.json`, where transformers and SGLang both look."""
    model = trained.model
    tokenizer = load_tokenizer(folder, str(trained.small_files), model.family.chat_template)
    extra = trained.record["settings"]["rollout.stop_tokens"]
    stops = find_stop_tokens(tokenizer, model.arch.vocab, end_tokens(folder), data, extra)
    file = folder / "generation_config.json"
    # Without that file, transformers generates by the model's config.
    current = read_json(file) if file.exists() else trained.hf_config
    listed = eos_ids(current)
    if missing := [token for token in stops if token not in listed]:
        if not file.exists():
            current = {key: current[key] for key in ("bos_token_id", "pad_token_id") if key in current}
        write_json(file, current | {"eos_token_id": listed + missing})


def _write_template(folder: Path, templates: set[str]) -> None:
    """Replaces the tokenizer's chat template with the run's `data.chat_template`, if it had one."""
    if len(templates) > 1:
        log.warning("The run's tasks had different chat templates. The export has the base model's.")
    elif template := templates.pop():
        try:
            (folder / "chat_template.jinja").write_text(Path(template).read_text("utf-8-sig"), "utf-8")
        except (OSError, UnicodeError) as error:
            log.warning(
                "Cannot read the run's data.chat_template (%s). Copy it into the export as chat_template.jinja.", error
            )

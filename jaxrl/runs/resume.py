"""What a checkpoint records about its run, and which changes a resumed run accepts."""

import logging
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config, settings
from jaxrl.config.values import describe_setting
from jaxrl.errors import UserError
from jaxrl.models.parts.weight import Lora
from jaxrl.rollout.draws import Draws
from jaxrl.rollout.mixture import SavedMixture
from jaxrl.runs.records import Description, Record, Settings
from jaxrl.telemetry.metrics import Metrics

log = logging.getLogger("jaxrl")

_ADAPTERS = ("model.lora_rank", "model.lora_alpha", "model.lora_modules")
# A checkpoint's weights, or its place in the data, would mean something else under other values of these.
_FIXED = ("seed", "data.shuffle", "data.replacement", "model.init_from", "critic.enabled", *_ADAPTERS)


@dataclass
class Progress:
    """How far a language run has come."""

    step: int = 0
    draws: Draws = field(default_factory=Draws)
    # The step's line of metrics.jsonl. It is saved before evaluation, so that a resume can finish it.
    metrics: Metrics = field(default_factory=dict)
    kl_factor: float = 1.0  # by which `kl.target` has scaled `kl.coef` so far
    mixture: SavedMixture | None = None  # None before the first step, and in the checkpoints of e60d441

    @staticmethod
    def of(record: Record) -> "Progress":
        saved = record["progress"]
        progress = Progress(**saved)
        progress.draws = Draws(saved["draws"]["cursor"], tuple(saved["draws"]["unused"]))
        return progress


def describe_run(config: Config, model: str, data: str) -> Description:
    """Describes a language run, given the fingerprints of its model and its data."""
    return {"settings": flatten(config), "model_fingerprint": model, "data_fingerprint": data}


def flatten(config: Config | AppoConfig) -> Settings:
    """Returns the settings by dotted key, as they would read back from JSON."""
    return {key: describe_setting(key, value) for key, _, value in settings(config)}


def lora_of(description: Description) -> Lora:
    """The adapters that a run trains."""
    stored = description["settings"]
    return Lora(stored["model.lora_rank"], stored["model.lora_alpha"], tuple(stored.get("model.lora_modules", ())))


def check_model(old: Description, new: Description, where: str | epath.Path) -> None:
    """Refuses a run folder or a checkpoint that started from other weights."""
    if old["model_fingerprint"] != new["model_fingerprint"]:
        raise UserError(
            f"{where} belongs to another model: it has model.path={old['settings']['model.path']!r}, "
            f"whose weights differ from those of {new['settings']['model.path']!r}."
        )


def check_weights(old: Description, new: Description, where: epath.Path) -> None:
    """Refuses a checkpoint whose weights do not fit these settings."""
    check_model(old, new, where)
    if set(changes(old, new)) & set(_ADAPTERS):
        lora = lora_of(old)
        flags = f"--config.model.lora_rank={lora.rank} --config.model.lora_alpha={lora.alpha}"
        if "model.lora_modules" in changes(old, new) or lora.modules:
            flags += f" --config.model.lora_modules={','.join(lora.modules)}"
        raise UserError(
            f"{where} was trained with {flags}. Give those, or `jaxrl export` it and set model.path to the result."
        )


def check_resume(old: Description, new: Description, where: epath.Path) -> None:
    """Prints the settings that changed, and refuses those that cannot."""
    check_model(old, new, where)
    changed = changes(old, new)
    refused = [change for key, change in changed.items() if key in _FIXED]
    if old["data_fingerprint"] != new["data_fingerprint"]:
        causes = [change for key, change in changed.items() if _shapes_the_data(key, new["settings"])]
        if old["settings"].get("tasks") or new["settings"].get("tasks"):
            causes = ["the names in `tasks`, or the problems of one"]
        or_tools = ", or its tools' schemas" if "tools" in new["settings"]["rollout.episode_args"] else ""
        refused += causes or [f"the contents of data.train ({new['settings']['data.train']}){or_tools}"]
    refused += _changed_orders(old["settings"].get("tasks", {}), new["settings"]["tasks"])
    if refused:
        raise UserError(
            f"Cannot resume {where}, because this changed: {'; '.join(dict.fromkeys(refused))}. Choose a new run_dir; "
            "model.init_from starts it from this run's weights."
        )
    for change in changed.values():
        log.info("Changed since the checkpoint: %s", change)


def _shapes_the_data(key: str, settings: Settings) -> bool:
    """In fine-tuning, `data.eval` says whether rows of `data.train` are held out."""
    if key == "data.eval":
        return settings["sft.enabled"]
    return key.startswith("data.") or key in ("sft.enabled", "sft.held_out", "sft.min_reward")


def _changed_orders(old_tasks: Settings, new_tasks: Settings) -> list[str]:
    """Names each task's own setting for the order of its problems, where that has changed."""
    return [
        f"tasks.{name}.{key}"
        for name in old_tasks.keys() & new_tasks.keys()
        for key in ("shuffle", "replacement")
        if old_tasks[name].get(key) != new_tasks[name].get(key)
    ]


def changes(old: Description, new: Description) -> dict[str, str]:
    """Returns `key old -> new` for each setting that differs. One that `old` does not have is no change."""
    before: Settings = {"model.lora_modules": []} | old["settings"]  # without it, every projection had an adapter
    return {
        key: f"{key} {before[key]!r} -> {value!r}"
        for key, value in new["settings"].items()
        if key in before and not _is_same(key, before[key], value)
    }


def _is_same(key: str, old: Any, new: Any) -> bool:
    return set(old) == set(new) if key == "model.lora_modules" else old == new

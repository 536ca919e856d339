"""What `jaxrl serve` is to serve: a run, a checkpoint, a model, or the model that a recipe starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

from etils import epath

from jaxrl.checks import check_config
from jaxrl.config import Config
from jaxrl.config.flags import apply_flags, read_config
from jaxrl.config.tasks import most_prompt_tokens
from jaxrl.errors import UserError
from jaxrl.learner.reference import is_run
from jaxrl.rollout.limits import limits
from jaxrl.runs import checkpoints
from jaxrl.runs.records import Settings
from jaxrl.runs.run_folder import RunFolder

# What a run is served with: its weights, the way that it was prompted, and the way that it was sampled.
_FROM_RUN = {
    "model": ("path", "dtype", "lora_rank", "lora_alpha", "lora_modules"),
    "data": ("system_prompt", "chat", "chat_template", "template_args", "prefill"),
    "rollout": ("temperature", "top_p", "top_k", "stop_tokens"),
}


@dataclass(frozen=True)
class Target:
    name: str  # as /v1/models lists it
    config: Config
    checkpoint: epath.Path | None  # with the trained weights; the others are those of `model.path`
    longest_sequence: int | None  # of the recipe's run, if there is a recipe
    bucket: str | None  # that run's folder, if it is in one


def find_target(run_or_model: str | None, recipe: str | None, overrides: Sequence[str]) -> Target:
    """Settings come from the recipe, then from the run, and then from the flags."""
    if not run_or_model and not recipe:
        raise UserError("Name a run or a model to serve, or give a trainer's --config.")
    config = read_config(recipe, ()) if recipe else Config()
    if not isinstance(config, Config):
        raise UserError(f"This command is for language models, and {recipe} is an Atari config.")
    if config.sft.enabled:
        raise UserError(f"{recipe} fine-tunes, and so needs no server. To serve what it has trained, name its run.")
    checkpoint = None
    if run_or_model:
        config.model.init_from = ""
        if is_run(run_or_model):
            checkpoint = _whole_checkpoint(run_or_model)
            # The folder knows where the run last found its model.
            described = RunFolder(str(checkpoint.parent.parent)).description or checkpoints.read_record(checkpoint)
            _take_settings(config, described["settings"])
        else:
            config.model.path = run_or_model
    apply_flags(config, overrides)
    check_config(config)
    if config.model.init_from:
        checkpoint = _whole_checkpoint(config.model.init_from)
    if not checkpoint:
        config.model.lora_rank = 0  # A new adapter changes nothing, and one in `model.path` is then merged.
        config.model.lora_modules = ()
    longest = limits(config, most_prompt_tokens(config), evaluating=True).sequence if recipe else None
    bucket = config.run_dir if "://" in config.run_dir else None
    # A server has no use for the run's other models.
    config.distill.teacher = ""
    config.kl.reference = ""
    config.critic.enabled = False
    if run_or_model:  # How the base model is read depends on what the run in this folder began with.
        config.run_dir = str(checkpoint.parent.parent) if checkpoint else run_or_model
    return Target(run_or_model or config.model.path, config, checkpoint, longest, bucket)


def _whole_checkpoint(path: str) -> epath.Path:
    checkpoint = checkpoints.find(path)
    if cause := checkpoints.damage_in(checkpoint):
        raise checkpoints.DamagedCheckpoint(checkpoint, cause)
    return checkpoint


def _take_settings(config: Config, stored: Settings) -> None:
    """An older run lacks the newer settings, and had their defaults."""
    for name, keys in _FROM_RUN.items():
        defaults = getattr(Config(), name)
        for key in keys:
            value = stored.get(f"{name}.{key}", getattr(defaults, key))
            setattr(getattr(config, name), key, tuple(value) if isinstance(value, list) else value)

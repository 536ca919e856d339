"""What the other settings mean in a run with `sft.enabled`, and which of them it refuses."""

import math

from jaxrl.config.fields import changed_settings
from jaxrl.config.language import Config
from jaxrl.config.tasks import entry_of, held_out_configs
from jaxrl.config.values import is_generator
from jaxrl.errors import UserError

# Sampling, rewards and policy gradients. A supervised run has none of them.
_UNUSED = (
    *("tasks", "curriculum.", "reward.", "rollout.", "sglang.", "weights.", "delethink."),
    *("algorithm.", "importance.", "kl.", "distill.", "critic.", "eval.", "data.max_prompt_tokens"),
)
_USED = ("rollout.stop_tokens", "algorithm.reduction", "eval.every", "eval.max_problems", "eval.sets")
_INSTEAD = {
    "algorithm.epochs": "sft.epochs",
    "data.max_prompt_tokens": "sft.max_tokens",
    "rollout.max_new_tokens": "sft.max_tokens",
    "rollout.prompts_per_step": "sft.batch_size",
}
_KEYS_OF_A_SET = ("source", "prompt_key", "answer_key", "max_problems")

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 500


def check_supervised(config: Config) -> None:
    """Raises UserError for a setting that supervised fine-tuning would ignore."""
    for key in changed_settings(config, Config()):
        if key.startswith(_UNUSED) and key not in _USED:
            advice = f"Set {_INSTEAD[key]}." if key in _INSTEAD else "It is for reinforcement learning."
            raise UserError(f"{key} has no effect with sft.enabled. {advice}")
    if config.algorithm.reduction == "constant":
        raise UserError("With sft.enabled, algorithm.reduction must be token_mean or trajectory_mean.")
    if config.steps and config.sft.epochs:
        raise UserError(f"steps ({config.steps}) and sft.epochs both say how long to train. For epochs, set steps=0.")
    if config.sft.held_out and not splits_off_held_out_rows(config):
        raise UserError("sft.held_out stands in for data.eval: give your own data.train, and leave data.eval unset.")
    for name, entry in config.eval.sets.items():
        for key in entry if isinstance(entry, dict) else ():
            if key not in _KEYS_OF_A_SET:
                raise UserError(f"eval.sets.{name}.{key} has no effect with sft.enabled.")
    sources = {entry_of(config, name) or "data.eval": own.data.eval for name, own in held_out_configs(config).items()}
    for setting, source in ({"data.train": config.data.train} | sources).items():
        if is_generator(source):
            raise UserError(f"With sft.enabled, {setting} cannot be a generator. Give a file, or a list of its rows.")


def splits_off_held_out_rows(config: Config) -> bool:
    """Whether `data.eval` is only the default, which would pass for the loss on the user's own data."""
    return config.data.eval == "arithmetic" and config.data.train != "arithmetic"


def held_out_count(config: Config, rows: int) -> int:
    """How many of the `rows` of `data.train` are kept for evaluation."""
    wanted = config.sft.held_out
    if not splits_off_held_out_rows(config):
        return 0
    if wanted is None:
        return min(math.ceil(_HELD_OUT_SHARE * rows), _MOST_HELD_OUT, rows - 1)
    if wanted >= rows:
        raise UserError(f"sft.held_out ({wanted}) leaves none of the {rows:,} rows of data.train to train on.")
    return wanted


def total_steps(config: Config, rows: int, batch_size: int) -> int:
    """`steps`, or else enough of them for `sft.epochs` passes over `rows`."""
    draws = round((config.sft.epochs or 1) * rows)
    return config.steps or max(1, math.ceil(draws / batch_size))

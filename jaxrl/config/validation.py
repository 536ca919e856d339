"""Refuses settings of the wrong type or range, and warns of those that have no effect."""

import dataclasses
import difflib
import math
import re
import reprlib
import typing
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from jaxrl.config.appo import AppoConfig
from jaxrl.config.conflicts import check_conflicts
from jaxrl.config.fields import changed_settings, settings
from jaxrl.config.language import Config, DataConfig, EvalSet
from jaxrl.config.tasks import DATA_KEYS, TaskSettings, held_out_configs
from jaxrl.config.values import DataSource, FunctionSpec, is_rows_in_memory
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def check_settings(config: Config | AppoConfig) -> None:
    """Raises UserError for the first setting that has a bad value or contradicts another.

    `jaxrl.checks` adds the checks that an episode declares.
    """
    check_values(config)
    if isinstance(config, Config):
        for name, entry in config.eval.sets.items():
            _check_eval_set(name, entry)
        for name, entry in config.tasks.items():
            _check_task(name, entry, config)
    check_conflicts(config)


def settings_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each group of settings that is allowed but probably not meant."""
    algorithm = config.algorithm
    if not config.distill.teacher:
        yield from warn_of_no_effect(config, "distill.teacher", "distill.")
    if not config.model.lora_rank:
        yield from warn_of_no_effect(config, "model.lora_rank", "model.lora_modules")
    if not config.kl.coef:
        yield from warn_of_no_effect(config, "kl.coef", "kl.")
    elif config.model.init_from and not config.kl.reference:
        yield (
            f"The run starts from {config.model.init_from}, but its KL is measured against model.path, and will pull "
            "it back there. Set kl.reference to the same as model.init_from, or to model.path if that is intended."
        )
    if not config.sft.enabled:
        yield from warn_of_no_effect(config, "sft.enabled", "sft.")
    if not config.curriculum.enabled:
        yield from warn_of_no_effect(config, "curriculum.enabled", "curriculum.")
    if not held_out_configs(config):
        yield from warn_of_no_effect(config, "data.eval", "eval.sets")
    if algorithm.advantage != "gae":
        yield from warn_of_no_effect(config, "algorithm.advantage=gae", "algorithm.gamma", "algorithm.gae_lambda")
    if algorithm.objective == "gspo" and min(algorithm.clip_low, algorithm.clip_high) >= 0.1:
        yield "GSPO's ratio will hardly reach algorithm.clip_low or clip_high. Its paper uses 3e-4 and 4e-4."


def warn_of_no_effect(config: Config, requirement: str, *prefixes: str) -> Iterator[str]:
    """Yields a warning if any setting under `prefixes` differs from its default, although `requirement` is not met."""
    changed = [key for key in changed_settings(config, Config()) if key.startswith(prefixes)]
    if changed:
        yield f"Without {requirement}, there is no effect from {', '.join(changed)}."


def _check_name(key: str, name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise UserError(f"{key}: the name {name!r} may have only letters, digits, `_`, `.` and `-`.")


def _check_task(name: str, entry: object, config: Config) -> None:
    _check_name("tasks", name)
    if name in config.eval.sets:
        raise UserError(f"tasks.{name} and eval.sets.{name} would log under the same name. Rename one.")
    keys = [*(key for key, _, _ in settings(TaskSettings())), *DATA_KEYS]
    if not isinstance(entry, Mapping):
        raise UserError(f'tasks.{name} must be an object such as {{"train": FILE}}, with some of: {", ".join(keys)}.')
    for key in entry:
        if key not in keys:
            close = difflib.get_close_matches(str(key), keys, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else f"A task may have: {', '.join(keys)}."
            raise UserError(f"tasks.{name} has the unknown key `{key}`. {advice}")
    check_values(TaskSettings.of(entry), f"tasks.{name}.")
    check_values(DataConfig(**{key: entry[key] for key in DATA_KEYS if key in entry}), f"tasks.{name}.")


def _check_eval_set(name: str, entry: object) -> None:
    _check_name("eval.sets", name)
    try:
        eval_set = EvalSet.of(entry)
    except TypeError:
        keys = ", ".join(key for key, _, _ in settings(EvalSet()))
        raise UserError(f"eval.sets.{name} must be a source, or an object with some of: {keys}.") from None
    check_values(eval_set, f"eval.sets.{name}.")
    if not eval_set.source:
        raise UserError(f"eval.sets.{name} needs a `source`.")


def check_values(section: "DataclassInstance", prefix: str = "") -> None:
    """Raises UserError for the first value of a dataclass of settings that has the wrong type or range."""
    for key, field, value in settings(section, prefix):
        if field.type == DataSource:
            _check_source(key, value)
        elif field.type == FunctionSpec:
            _check_function(key, value)
        else:
            _check_type(key, field.type, value)
        if isinstance(value, int | float):
            _check_range(key, value, field.metadata)


def _check_source(key: str, value: object) -> None:
    if isinstance(value, str) or callable(value) or is_rows_in_memory(value):
        return
    found = reprlib.repr(value) if isinstance(value, list | tuple) else type(value).__name__
    advice = ' Choose a split, as in data["train"].' if found == "DatasetDict" else ""
    raise UserError(f"{key} must be a name, a list of dicts, a datasets.Dataset or a function; got {found}.{advice}")


def _check_function(key: str, value: object) -> None:
    if not (isinstance(value, str) or callable(value)):
        raise UserError(f"{key} must be a name or a callable; got {reprlib.repr(value)}.")


def _check_type(key: str, kind: object, value: object) -> None:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} must be one of {', '.join(arguments)}; got {value!r}.")
        return
    # dict[str, object] is checked as dict, and `int | None` as either.
    base = origin if origin in (dict, tuple) else kind
    allowed: list[type] = [base] if isinstance(base, type) else list(arguments)
    if float in allowed:
        allowed.append(int)
    if tuple in allowed:
        allowed.append(list)
    if isinstance(value, tuple(allowed)):
        return
    if dataclasses.is_dataclass(allowed[0]):
        first = dataclasses.fields(allowed[0])[0].name
        raise UserError(f"{key} is a section. Assign to one of its settings, such as {key}.{first}.")
    raise UserError(f"{key} must be of type {allowed[0].__name__}; got {reprlib.repr(value)}.")


def _check_range(key: str, value: float, bounds: Mapping[str, float | None]) -> None:
    low, above, high = bounds["low"], bounds["above"], bounds["high"]
    if not math.isfinite(value):
        raise UserError(f"{key} must be finite; got {value}.")
    if low is not None and value < low:
        raise UserError(f"{key} must be at least {low}; got {value}.")
    if above is not None and value <= above:
        raise UserError(f"{key} must be above {above}; got {value}.")
    if high is not None and value > high:
        raise UserError(f"{key} must be at most {high}; got {value}.")

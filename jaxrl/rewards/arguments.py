"""Reads the arguments of a built-in reward, among which may be other rewards."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from jaxrl.config import RewardConfig
from jaxrl.config.validation import check_values
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Arguments = TypeVar("Arguments", bound="DataclassInstance")


def read_arguments(kind: type[Arguments], config: RewardConfig, required: Collection[str] = ()) -> Arguments:
    """The reward's arguments as a dataclass of settings. The `required` ones must not be empty."""
    reward = f"The reward `{config.name}`"
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := [key for key in config.args if key not in known]:
        raise UserError(f"{reward} has no argument `{unknown[0]}`. It takes {', '.join(known)}.")
    arguments = kind(**config.args)
    check_values(arguments, f"{config.name}'s ")
    if missing := [key for key in required if not getattr(arguments, key)]:
        raise UserError(f"{reward} needs {' and '.join(f'`{key}`' for key in missing)} among its arguments.")
    return arguments


def refuse_arguments(config: RewardConfig) -> None:
    if config.args:
        raise UserError(f"The reward `{config.name}` takes no arguments; got {', '.join(config.args)}.")


def read_entry(entry: object, outer: RewardConfig, place: str, own_keys: Collection[str] = ()) -> RewardConfig:
    """A reward inside `outer`: a name, a callable, or an object with the keys of the `reward` section.

    It follows `outer` in what it leaves unset, except for `args`. `own_keys` are for the caller to read.
    """
    fields = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    known = [*(field.name for field in dataclasses.fields(RewardConfig)), *own_keys]
    if unknown := [key for key in fields if key not in known]:
        raise UserError(f"{place} has no key `{unknown[0]}`. It takes {', '.join(known)}.")
    if "name" not in fields:
        raise UserError(f"{place} needs a `name`.")
    changes: dict[str, Any] = {"args": {}} | {key: value for key, value in fields.items() if key not in own_keys}
    config = dataclasses.replace(outer, **changes)
    check_values(config, f"{place}.")
    return config

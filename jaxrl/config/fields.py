"""Declares a setting of a config dataclass, and lists the settings of a config."""

import copy
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")


def setting(
    default: T,
    doc: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    kw_only: bool = False,
) -> T:
    """A dataclass field with its line of the manual. `low` and `high` are inclusive bounds; `above` is exclusive.

    One that is put among a released class's fields must be `kw_only`, so that those keep their positions.
    """
    metadata = {"doc": doc, "low": low, "above": above, "high": high}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=partial(copy.copy, default), metadata=metadata, kw_only=kw_only)
    return dataclasses.field(default=default, metadata=metadata, kw_only=kw_only)


def settings(section: "DataclassInstance", prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, object]]:
    """Yields the dotted key, the field and the value of every setting, in the order of declaration."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        # The field's type counts too, since a reward given as a callable object may itself be a dataclass.
        if dataclasses.is_dataclass(field.type) and dataclasses.is_dataclass(type(value)):
            yield from settings(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def changed_settings(section: "DataclassInstance", defaults: "DataclassInstance") -> list[str]:
    """The dotted keys whose values differ from those of `defaults`."""
    pairs = zip(settings(section), settings(defaults), strict=True)
    return [key for (key, _, value), (_, _, default) in pairs if value != default]

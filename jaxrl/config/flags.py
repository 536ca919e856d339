"""Turns `--config=FILE[:PRESET]` and `--config.a.b=value` into a config."""

import difflib
import json
import re
import runpy
import traceback
import typing
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from jaxrl.config.appo import AppoConfig
from jaxrl.config.fields import settings
from jaxrl.config.language import Config
from jaxrl.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
_RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED: dict[object, str] = {bool: "true or false", int: "a whole number", float: "a number"}


def read_config(name: str, overrides: Sequence[str]) -> Config | AppoConfig:
    """Runs a recipe and applies the flags. `jaxrl.flags.load_config` also checks the result."""
    config = _run_recipe(name)
    apply_flags(config, overrides)
    return config


def apply_flags(config: Config | AppoConfig, overrides: Sequence[str]) -> None:
    """Sets each `--config.KEY=VALUE`."""
    types = {key: field.type for key, field, _ in settings(config)}
    for key, text in _split_flags(overrides, types):
        section_name, _, leaf = key.rpartition(".")
        section = attrgetter(section_name)(config) if section_name else config
        setattr(section, leaf, parse_value(key, types[key], text))


def parse_value(key: str, kind: object, text: str) -> Any:
    """Converts a flag's text to `kind`, the type of its setting. `key` names the setting in an error."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is dict:
        return _parse_json(key, text)
    if origin is tuple:
        return tuple(item.strip() for item in text.split(",") if item.strip())
    if type(None) in arguments:
        return None if text.lower() in ("", "none", "null") else parse_value(key, arguments[0], text)
    if kind is str or origin is Literal or str in arguments:  # A flag names a function or a data source.
        return text
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        return _parse_int(text) if kind is int else float(text)
    except (KeyError, ValueError):
        raise UserError(f"{key} must be {_EXPECTED[kind]}; got {text!r}.") from None


def _parse_json(key: str, text: str) -> object:
    try:
        return json.loads(text or "{}")
    except ValueError:
        raise UserError(f"{key} must be a JSON object; got {text!r}.") from None


def _parse_int(text: str) -> int:
    if re.fullmatch(r"\d+(\.\d+)?e\d{1,2}", text) and float(text).is_integer():
        return int(float(text))  # such as 2.5e6 steps
    return int(text)


def _split_flags(words: Sequence[str], types: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yields the key and text of each `--config.KEY=TEXT` or `--config.KEY TEXT`. A boolean's flag may stand alone."""
    remaining = deque(words)
    while remaining:
        flag, equals, text = remaining.popleft().partition("=")
        key = flag.lstrip("-").removeprefix("config.")
        if key not in types or flag != f"--config.{key}":
            raise UserError(f"Unknown setting {flag}. {_suggestion(key, list(types))}")
        if equals:
            yield key, text
        elif remaining and not remaining[0].startswith("--"):
            yield key, remaining.popleft()
        elif types[key] is bool:
            yield key, "true"
        else:
            raise UserError(f"{flag} needs a value.")


def _suggestion(key: str, known_keys: list[str]) -> str:
    """What a mistyped key may have meant: a similar name in its section, or else in any section."""
    section, _, leaf = key.rpartition(".")
    siblings = [known.rpartition(".")[2] for known in known_keys if section and known.startswith(f"{section}.")]
    if close := difflib.get_close_matches(leaf, siblings, n=1, cutoff=0.7):
        return f"Did you mean --config.{section}.{close[0]}?"
    # Reversed, so that the first key with each last part wins.
    key_of_leaf = {known.rpartition(".")[2]: known for known in reversed(known_keys)}
    if close := difflib.get_close_matches(leaf, key_of_leaf, n=1, cutoff=0.8):
        return f"Did you mean --config.{key_of_leaf[close[0]]}?"
    if siblings:
        return f"`{section}` has: {', '.join(siblings)}."
    return "docs/config.md lists the settings."


def _run_recipe(name: str) -> Config | AppoConfig:
    file, _, preset = name.partition(":")
    path = Path(file) if file.endswith(".py") else _RECIPES / f"{file}.py"
    if not path.is_file():
        shipped = ", ".join(sorted(recipe.stem for recipe in _RECIPES.glob("*.py")))
        raise UserError(f"No config {file!r}. Give a Python file or one of: {shipped}.")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        config = get_config(preset) if preset else get_config()
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"Running get_config() failed in {place}: {type(error).__name__}: {error}") from error
    if not isinstance(config, Config | AppoConfig):
        raise UserError(f"get_config() of {path} must return a jaxrl.config.Config, or an AppoConfig.")
    return config

"""Prints docs/config.md from the dataclasses:  python scripts/config_reference.py > docs/config.md"""

import dataclasses
import itertools
import json
import typing
from collections.abc import Iterator

from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config, settings
from jaxrl.config.values import DataSource, FunctionSpec

INTRODUCTION = """\
# Settings

`--config=FILE[:PRESET]` runs `get_config()` or `get_config(PRESET)` in [a Python file](recipes.md#your-own), and
`--config=dapo` names a recipe that comes with jaxrl. `--config.KEY=VALUE` then overrides a setting. On the command
line, lists are separated by commas, mappings are JSON, and `none` unsets a setting that may be unset.

A recipe is for [language models](#language-models) or for [Atari](#atari), and takes only the keys of its kind. It
changes some of the defaults below; a run's `config.json` has them all.

`scripts/config_reference.py` writes this page."""

LANGUAGE = """\
## Language models

The defaults are those of `jaxrl.config.Config()`, which is plain GRPO with a token-level loss."""

ATARI = """\
## Atari

The defaults are those of `jaxrl.appo_config.AppoConfig()`. [Atari](atari.md) has the method.

The last four sections are shared with language models, with three differences in what a step is: `checkpoint` counts
decisions, `optimizer.warmup_steps` updates, and `telemetry.profile_steps` iterations. `telemetry.peak_tflops`,
`wandb.samples` and `wandb.samples_every` have no effect."""


def page() -> str:
    return "\n".join([INTRODUCTION, "", LANGUAGE, *tables(Config(), ""), "", ATARI, *tables(AppoConfig(), "Atari: ")])


def tables(config: Config | AppoConfig, heading_prefix: str) -> Iterator[str]:
    """Yields the lines of a heading and a table for each section."""
    for section, entries in itertools.groupby(settings(config), key=lambda entry: entry[0].rpartition(".")[0]):
        yield from ["", f"### {heading_prefix}{section or 'run'}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field, default in entries:
            yield f"| `{key}` | `{as_typed(default)}` | {meaning(field)} |"


def as_typed(value: object) -> str:
    """A value as a flag would spell it."""
    if isinstance(value, tuple) and value:
        return ",".join(map(str, value))
    return "none" if value is None else json.dumps(value)


def meaning(field: dataclasses.Field) -> str:
    doc = field.metadata["doc"]
    if typing.get_origin(field.type) is typing.Literal:
        choices = ", ".join(f"`{choice}`" for choice in typing.get_args(field.type))
        return f"{doc} One of {choices}."
    if field.type == FunctionSpec:
        return f"{doc} In Python, also a [callable](recipes.md#callables-and-rows-in-memory)."
    if field.type == DataSource:
        return f"{doc} In Python, also [rows in memory](data.md#rows-in-memory)."
    return doc


if __name__ == "__main__":
    print(page())

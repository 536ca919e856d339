"""Trains from Python: `jaxrl.train` and `jaxrl.open_run`. JAX is imported only once the config is known to be good."""

import dataclasses
import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from jaxrl.appo_config import AppoConfig
from jaxrl.checks import check_config
from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.telemetry.console import log_to_stderr
from jaxrl.telemetry.metrics import Line

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from jaxrl.trainer.training_run import FollowerRun, TrainingRun

Section = TypeVar("Section", bound="DataclassInstance")


def train(config: Config | AppoConfig) -> list[Line]:
    """Trains to `config.steps`, resuming the run in `config.run_dir` if there is one.

    Returns the lines of its `metrics.jsonl`. Raises `UserError` for bad settings or data, and `Stopped` if the run
    saved and ended early, as on Ctrl-C.
    """
    if isinstance(config, AppoConfig):
        return _train_atari(config)
    with open_run(config) as run:
        while run.step < config.steps:
            groups = run.collect()
            run.update(groups)
        return run.metrics()


@contextmanager
def open_run(config: Config) -> Iterator["TrainingRun | FollowerRun"]:
    """Starts or resumes a language model's run, for a loop of one's own. Later edits of `config` do not reach it.

    With several hosts, host 0 runs the with-block while the others do their share of its device work. They enter
    the block only after host 0 has left it, and find the run finished.
    """
    if isinstance(config, AppoConfig):
        raise UserError("open_run is for language models. Give an Atari config to jaxrl.train.")
    if not isinstance(config, Config):
        raise UserError(f"Give a config, as from jaxrl.flags.load_config; got {type(config).__name__}.")
    check_config(config)
    _log_unless_configured()
    from jaxrl.trainer.startup import start_training

    with start_training(_copy_sections(config)) as run:
        yield run


def require_atari_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("ale_py", "cv2", "matplotlib")):
        raise UserError("Atari needs jaxrl's `atari` extra. In a clone: pip install '.[atari]'")


def _train_atari(config: AppoConfig) -> list[Line]:
    check_config(config)
    require_atari_extra()
    _log_unless_configured()
    from jaxrl.control import commands
    from jaxrl.runs.run_folder import RunFolder

    commands.train(_copy_sections(config))
    return list(RunFolder(config.run_dir, "control").metrics())


def _log_unless_configured() -> None:
    if not logging.getLogger("jaxrl").hasHandlers():
        log_to_stderr()


def _copy_sections(section: Section) -> Section:
    """Copies a config and its sections, but not the data and the callables that they hold."""
    names = [field.name for field in dataclasses.fields(section) if dataclasses.is_dataclass(field.type)]
    return dataclasses.replace(section, **{name: _copy_sections(getattr(section, name)) for name in names})

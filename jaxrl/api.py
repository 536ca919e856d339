"""Trains from Python: `jaxrl.train` and `jaxrl.open_run`. JAX is imported only once the config is known to be good."""

import copy
import dataclasses
import importlib.util
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

from jaxrl.appo_config import AppoConfig
from jaxrl.checks import check_config
from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.hosts.imports import collecting_garbage_rarely
from jaxrl.telemetry.console import log_unless_configured
from jaxrl.telemetry.metrics import Line
from jaxrl.user_code import forget_edited_files

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from jaxrl.trainer.training_run import FollowerRun, TrainingRun

Section = TypeVar("Section", bound="DataclassInstance")
AnyConfig = TypeVar("AnyConfig", bound=Config | AppoConfig)


def train(config: Config | AppoConfig) -> list[Line]:
    """Trains to `config.steps`, resuming the run in `config.run_dir` if there is one.

    Returns the lines of its `metrics.jsonl`. Raises `UserError` for bad settings or data, and `Stopped` if the run
    saved and ended early, as on Ctrl-C.
    """
    config = _prepare(config)
    if isinstance(config, AppoConfig):
        return _train_atari(config)
    with _open(config, own_loop=False) as run:
        while run.step < run.steps:
            groups = run.collect()
            run.update(groups)
        return run.metrics()


def open_run(config: Config) -> AbstractContextManager["TrainingRun | FollowerRun"]:
    """Starts or resumes a language model's run, for a loop of one's own. Later edits of `config` do not reach it.

    With several hosts, host 0 runs the with-block while the others do their share of its device work. They enter
    the block only after host 0 has left it, and find the run finished.
    """
    if isinstance(config, AppoConfig):
        raise UserError("open_run is for language models. Give an Atari config to jaxrl.train.")
    return _open(_prepare(config), own_loop=True)


def require_atari_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("ale_py", "cv2", "matplotlib")):
        raise UserError("Atari needs jaxrl's `atari` extra. In a clone: pip install '.[atari]'")


def _prepare(config: AnyConfig) -> AnyConfig:
    """Returns a checked copy of the config, and readies the process for a new run."""
    if not isinstance(config, Config | AppoConfig):
        raise UserError(f"Give a config, as from jaxrl.flags.load_config; got {type(config).__name__}.")
    own = _copy_sections(config)
    forget_edited_files()
    check_config(own)
    log_unless_configured()
    return own


@contextmanager
def _open(config: Config, *, own_loop: bool) -> Iterator["TrainingRun | FollowerRun"]:
    with ExitStack() as launching:
        launching.enter_context(collecting_garbage_rarely())
        from jaxrl.trainer.startup import start_training

        with start_training(config, own_loop=own_loop) as run:
            launching.close()
            yield run


def _train_atari(config: AppoConfig) -> list[Line]:
    require_atari_extra()
    from jaxrl.control import commands
    from jaxrl.runs.run_folder import RunFolder

    commands.train(config)
    return list(RunFolder(config.run_dir, "control").metrics())


def _copy_sections(section: Section) -> Section:
    """Copies a config, its sections and their dicts, but not the data and the callables that they hold.

    A `Path` becomes text.
    """
    copies: dict[str, object] = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(field.type) and type(value) is field.type:
            copies[field.name] = _copy_sections(value)
        elif isinstance(value, dict):
            copies[field.name] = copy.copy(value)
        elif isinstance(value, os.PathLike):
            copies[field.name] = os.fspath(value)
    return dataclasses.replace(section, **copies)

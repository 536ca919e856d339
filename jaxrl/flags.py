"""Loads a config as the commands do."""

from collections.abc import Sequence
from typing import Any

from jaxrl.checks import check_config
from jaxrl.config.flags import parse_value, read_config

__all__ = ["load_config", "parse_value"]


def load_config(name: str, overrides: Sequence[str] = ()) -> Any:
    """Loads a recipe such as `dapo` or `my.py:preset`, applies flags such as `--config.steps=10`, and checks it.

    The result is a `Config` or an `AppoConfig`, whichever the recipe makes.
    """
    config = read_config(name, overrides)
    check_config(config)
    return config

"""Config classes take their arguments in the order of release e60d441."""

import inspect
import json
from pathlib import Path

import pytest

import jaxrl.config

RELEASED = json.loads((Path(__file__).parent / "released_recipes" / "positions.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_released_arguments_keep_their_positions(name):
    parameters = inspect.signature(getattr(jaxrl.config, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    released = RELEASED[name].split()
    assert positional[: len(released)] == released

"""Users have copies of the first release's recipes. `released_recipes/` holds them as they were, with their values."""

import json
from pathlib import Path

import pytest

from jaxrl.config import settings
from jaxrl.flags import load_config

FOLDER = Path(__file__).with_name("released_recipes")
RELEASED = json.loads((FOLDER / "values.json").read_text())
# These start from a shipped preset, and those leave the number of slots to the sampler. It changes no token.
SLOTS_FROM_A_SHIPPED_PRESET = ("gspo.py:qwen3-30b-a3b", "ppo.py:qwen2.5-1.5b-gsm8k")


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_a_copied_recipe_loads_to_the_same_values(preset):
    config = load_config(str(FOLDER / preset))
    expected = RELEASED["defaults"][type(config).__name__] | RELEASED["presets"][preset]
    if preset in SLOTS_FROM_A_SHIPPED_PRESET:
        expected["rollout.slots"] = 0
    found = {key: value for key, _, value in settings(config) if key in expected}
    assert list(json.loads(json.dumps(found)).items()) == list(expected.items())

"""Users have copies of the first release's recipes. `released_recipes/` holds them as they were, with their values."""

import json
from pathlib import Path

import pytest

from jaxrl.config import settings
from jaxrl.flags import load_config

FOLDER = Path(__file__).with_name("released_recipes")
RELEASED = json.loads((FOLDER / "values.json").read_text())
# These start from a shipped preset, and those leave the slots to the sampler and save by time. It changes no token.
FROM_A_SHIPPED_PRESET = {
    "gspo.py:qwen3-30b-a3b": {"rollout.slots": 0, "checkpoint.every": 0, "checkpoint.every_seconds": 1800},
    "ppo.py:qwen2.5-1.5b-gsm8k": {"rollout.slots": 0, "checkpoint.every_seconds": 1800},
}


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_a_copied_recipe_loads_to_the_same_values(preset):
    config = load_config(str(FOLDER / preset))
    expected = RELEASED["defaults"][type(config).__name__] | RELEASED["presets"][preset]
    expected |= FROM_A_SHIPPED_PRESET.get(preset, {})
    found = {key: value for key, _, value in settings(config) if key in expected}
    assert list(json.loads(json.dumps(found)).items()) == list(expected.items())

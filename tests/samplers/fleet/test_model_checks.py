"""A server's model is compared with the run's layer by layer."""

import pytest

from jaxrl.config import Config
from jaxrl.models.families import read_architecture
from jaxrl.samplers.fleet.checks import ServerRequirements
from jaxrl.samplers.fleet.rotary import tables_difference
from tests.tiny_families import CASES, FULL, SLIDING, wrapped


@pytest.mark.parametrize(
    ("theirs", "difference"),
    [
        (wrapped("gemma3"), ""),
        (CASES["gemma3"] | {"max_position_embeddings": 64}, ""),
        (CASES["gemma3"] | {"sliding_window": 13}, "its layer 0's mixer.window is 13, not 12"),
        (CASES["gemma3"] | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}, "its layers is 2, not 5"),
    ],
)
def test_the_first_difference_is_named(theirs, difference):
    requirements = ServerRequirements(Config(), read_architecture(CASES["gemma3"]), None, 64, store=None)
    assert requirements._architecture_difference(theirs) == difference


def test_each_kind_of_layer_is_held_against_its_own_rotary_table():
    arch = read_architecture(CASES["olmo3"])
    yarn = {"rope_type": "yarn", "factor": 32.0, "attn_factor": 1.0}
    assert tables_difference({SLIDING: {"rope_type": "default"}, FULL: yarn}, arch) == ""
    assert "YaRN" in tables_difference({SLIDING: yarn, FULL: yarn}, arch)

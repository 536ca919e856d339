"""Which rotary settings are known to give a server other tables."""

import pytest

from jaxrl.models.parts.rotary import read_rope
from jaxrl.samplers.fleet.rotary import rotary_difference

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "override", "cause"),
    [
        ({"rope_type": "default"}, {}, ""),
        ({"rope_type": "dynamic", "factor": 2.0}, {}, "dynamic"),
        ({"rope_type": "dynamic", "factor": 2.0}, {"rope_type": "default"}, ""),
        ({"rope_type": "dynamic", "factor": 1.0}, {}, ""),
        (YARN, {}, ""),
        (YARN | {"attention_factor": 1.5}, {}, "is 1.139, and the trainer's is 1.5"),
        (YARN | {"attention_factor": 1.5}, {"attn_factor": 1.5, "mscale": 1, "mscale_all_dim": 1}, ""),
        (YARN | {"attention_factor": 1.1386}, {}, ""),  # the default, spelled out
        (YARN | {"attn_factor": 0.8782}, {}, "is 0.9999, and the trainer's is 1.139"),
    ],
)
def test_only_settings_that_change_the_tables_are_named(rope, override, cause):
    gain = read_rope(rope | {"rope_theta": 1e4}, 16, 2048).gain
    found = rotary_difference(rope | override, gain)
    assert cause in found and bool(found) == bool(cause)

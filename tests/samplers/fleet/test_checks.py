"""What a run refuses in a server's description."""

import pytest

from jaxrl.config import Config, RolloutConfig
from jaxrl.models.families import read_architecture
from jaxrl.samplers.fleet.checks import ServerRequirements
from jaxrl.samplers.fleet.server import Unsuitable
from jaxrl.weights.manager import StoreManager
from tests import tiny


@pytest.mark.parametrize(
    ("model_type", "longest", "server", "cause"),
    [
        ("mistral", 12, {}, None),
        ("mistral", 13, {}, "not follow this model's sliding window of 12"),
        ("ministral", 13, {"server": "jaxrl"}, None),
        ("mistral", 12, {"server": "jaxrl", "largest_top_k": 4}, "--config.rollout.top_k=5"),
        ("mistral", 12, {"server": "jaxrl", "most_requests": 255}, "--max-requests"),
    ],
)
def test_windows_top_k_and_the_queue(tmp_path, model_type, longest, server, cause):
    hf_config = tiny.hf_config(model_type, sliding_window=12)
    store = StoreManager(str(tmp_path), "")
    config = Config(rollout=RolloutConfig(top_k=5))
    requirements = ServerRequirements(config, read_architecture(hf_config), None, longest, store)
    usual = {"config": hf_config, "quantization": None, "tokenizer": None, "store_token": store.token}
    description = usual | {"longest_sequence": 100, "dtype": "float32"} | server
    if cause is None:
        requirements.check(description)
    else:
        with pytest.raises(Unsuitable, match=cause):
            requirements.check(description)

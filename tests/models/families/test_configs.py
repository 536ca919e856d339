"""What families read from a config, and what they refuse. Nothing here compiles."""

import copy
import re

import numpy as np
import pytest

from jaxrl.errors import UserError
from jaxrl.models.families import read_architecture
from jaxrl.models.parts.rotary import read_rope
from jaxrl.samplers.fleet.routes import RouteReader
from tests import tiny, tiny_families
from tests.tiny_families import CASES, FULL, LINEAR, SLIDING


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("llama", "layer_types", [FULL, SLIDING]),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "is_causal", False),
        ("llama", "per_layer_config", {"1": {"intermediate_size": 16}}),
        ("llama", "num_key_value_heads", 3),
        ("mistral", "sliding_window", 0),
        ("gemma4", "rope_parameters", {FULL: {"rope_theta": 1e4}, SLIDING: None}),
        ("mistral", "hidden_act", "relu"),
        ("mistral", "layer_types", [FULL, LINEAR]),
        ("smollm3", "layer_types", [FULL, LINEAR]),
        ("olmo3", "sliding_window", None),
        ("phi3", "layer_types", [FULL, SLIDING]),
        ("phi3", "hidden_act", "gelu"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 5),
        ("gemma4", "vocab_size_per_layer_input", 64),
        ("gemma4", "enable_moe_block", True),
        ("gpt_oss", "hidden_act", "gelu"),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_num_key_heads", 3),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("glm4_moe", "n_group", 3),
        ("glm4_moe", "topk_group", 1),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(case, field, value):
    with pytest.raises(UserError, match=field):
        read_architecture(CASES[case] | {field: value})


def test_an_unknown_familys_message_lists_the_known_ones():
    with pytest.raises(UserError, match="'gpt2'") as refusal:
        read_architecture({"model_type": "gpt2"})
    assert {config["model_type"] for config in CASES.values()} <= set(re.findall(r"\w+", str(refusal.value)))


@pytest.mark.parametrize("case", tiny_families.MULTIMODAL)
def test_a_multimodal_config_gives_its_text_model_and_is_left_as_it_was(case):
    config = tiny_families.wrapped(case)
    original = copy.deepcopy(config)
    text = read_architecture(CASES[case])
    assert read_architecture(config) == text and config == original
    assert read_architecture(config | {"tie_word_embeddings": not text.tied}).tied != text.tied
    with pytest.raises(UserError, match="has no text_config"):
        read_architecture(CASES[case] | {"model_type": config["model_type"]})


def test_a_servers_record_is_not_checked_in_dense_layers():
    assert RouteReader.of(read_architecture(CASES["deepseek_v3"])) == RouteReader(3, 3, 8, unrecorded=(0,))


def test_a_mesh_must_divide_every_kind_of_layer():
    arch = read_architecture(CASES["glm4_moe"] | {"moe_intermediate_size": 15, "n_shared_experts": 2})
    with pytest.raises(UserError, match=r"MLP width in layer 1 \(15\)"):
        tiny.layout(arch.dimensions(), tensor=2)


def test_longrope_is_transformers_as_far_as_a_run_may_go():
    pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    short = np.linspace(1, 2, 8).tolist()
    for long, longest in (([9.0] * 8, 64), (short, 2048)):
        table = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "rope_theta": 1e3}
        table["original_max_position_embeddings"] = 64
        rope = read_rope(table, 16, 2048)
        hf = LlamaConfig(head_dim=16, max_position_embeddings=2048, rope_parameters=table)
        frequencies, gain = ROPE_INIT_FUNCTIONS["longrope"](hf, seq_len=rope.max_positions)
        np.testing.assert_allclose([*rope.frequencies, rope.gain], [*frequencies, gain], rtol=1e-6)
        assert rope.max_positions == longest

"""DeepSeek-V4-Flash as published: its size, its tensors' names, its prompts and its recipe."""

import json
import math
import re

import jax
import numpy as np
import pytest

from jaxrl.config import DataConfig, settings
from jaxrl.data.prompts import PromptRenderer
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.kernels.head import target_logprobs
from jaxrl.models import weights
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.families import read_architecture
from jaxrl.models.transformer import Rows, Transformer
from tests import tiny, tiny_deepseek


@pytest.fixture(scope="module")
def flash(shared_data):
    raw = json.loads((shared_data / "models" / "deepseek-v4-flash" / "config.json").read_text())
    return Transformer(read_architecture(raw), tiny.layout())


def test_size_and_tensor_names(flash):
    assert sum(math.prod(weight.shape) for weight in flash.weights.values()) / 1e9 == pytest.approx(284.3, abs=0.1)
    compressor = [f"compressor.{part}" for part in ("wkv.weight", "wgate.weight", "ape", "norm.weight")]
    indexer = [f"indexer.{part}" for part in ("wq_b.weight", "weights_proj.weight", *compressor)]
    experts = ["shared_experts", *(f"experts.{e}" for e in range(256))]
    common = [
        *(f"{name}.weight" for name in ("attn_norm", "ffn_norm", "ffn.gate")),
        *(f"hc_{sublayer}_{part}" for sublayer in ("attn", "ffn") for part in ("fn", "base", "scale")),
        *(f"attn.{name}.weight" for name in ("wq_a", "q_norm", "wq_b", "wkv", "kv_norm", "wo_a", "wo_b")),
        *(f"ffn.{expert}.w{i}.weight" for expert in experts for i in (1, 2, 3)),
        "attn.attn_sink",
    ]
    wanted = ["embed.weight", "norm.weight", "head.weight", "hc_head_fn", "hc_head_base", "hc_head_scale"]
    for i in range(43):
        extra = [] if i < 2 else compressor if i % 2 else compressor + indexer
        own = [*common, *(f"attn.{name}" for name in extra), "ffn.gate.tid2eid" if i < 3 else "ffn.gate.bias"]
        wanted += [f"layers.{i}.{name}" for name in own]
    assert sorted(stored for n, w in flash.weights.items() for _, stored in stored_tensors(n, w)) == sorted(wanted)


def test_a_query_sees_a_bounded_number_of_keys(flash):
    def in_an_average_layer(position):
        return np.mean([layer.mixer.keys_seen(np.array([position])) for layer in flash.arch.layer_specs])

    assert in_an_average_layer(0) == 1
    assert in_an_average_layer(20479) == pytest.approx(128 + (21 * 512 + 20 * 160) / 43)


def test_random_weights_route_to_real_experts():
    model, name = tiny_deepseek.model(), "layers.mlp.gate.tid2eid"
    table = weights.random(weights.describe(model, [name], "bfloat16"), experts=8)[name]
    assert table.dtype == np.int32 and set(np.unique(table)) == set(range(8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt is 'e5m2'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "weight_block_size"),
        ({"expert_dtype": "int4"}, "expert_dtype is 'int4'"),
        ({"scoring_func": "softmax"}, "softmax"),
        ({"compress_rate_hca": 100}, "must divide 128"),
        ({"layer_types": None, "compress_ratios": [0, 4, 7, 4]}, "unknown value 7"),
        ({"o_groups": 3}, "output groups"),
    ],
)
def test_unsupported_variants_are_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        tiny_deepseek.model(changes)


def test_prompts_have_the_published_encoding(tmp_path):
    folder = tiny_deepseek.write_model(tmp_path)
    (folder / "chat_template.jinja").unlink()
    tokenizer = HFCheckpoint(str(folder)).tokenizer()

    def render(*turns, **arguments):
        messages = [{"role": role, "content": content} for role, content in turns]
        text = PromptRenderer(DataConfig(template_args=arguments), tokenizer).render(messages, "row 1")
        # DeepSeek's special tokens have a wide bar and a low block where these have | and _.
        assert not re.search("[|_]", text)
        return text.replace("\uff5c", "|").replace("\u2581", "_")

    preset = load_config("dapo:deepseek-v4-flash").data.template_args
    assert render(("user", " 1+1?\n"), **preset) == "<|begin_of_sentence|><|User|> 1+1?\n<|Assistant|><think>"
    turns = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
    assert render(*turns, enable_thinking=False) == (
        "<|begin_of_sentence|>S<|User|>a\n\nb<|Assistant|></think>c<|end_of_sentence|><|User|>d<|Assistant|></think>"
    )
    with pytest.raises(UserError, match="no role critic"):
        render(("user", "a"), ("critic", "b"))


def test_the_preset_has_the_published_values():
    published = {
        "steps": 100,
        "rollout": {"prompts_per_step": 32, "samples_per_prompt": 8, "max_new_tokens": 20480, "temperature": 1},
        "algorithm": {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 10, "mini_batches": 2, "overlong_buffer": 4096}
        | {"dynamic_sampling": False, "routing_replay": True, "reduction": "token_mean", "entropy_coef": 0},
        "importance": {"level": "token", "action": "mask", "low": 0.5, "high": 2},
        "optimizer": {"learning_rate": 1e-6, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0.01},
        "memory": {"offload_optimizer": True, "remat": "full"},
        "mesh": {"expert": 8, "context": 8, "tensor": 1},
        "sglang": {"tensor": 8, "expert": 8},
        "reward": {"name": "dapo_math"},
        "kl": {"coef": 0},
    }
    found = {key: value for key, _, value in settings(load_config("dapo:deepseek-v4-flash"))}
    assert found["steps"] == published.pop("steps") and found["rollout.engine"] == "sglang"
    assert {part: {key: found[f"{part}.{key}"] for key in keys} for part, keys in published.items()} == published


def test_the_head_is_float32_in_a_bfloat16_model():
    model, rng = tiny_deepseek.model({"num_hidden_layers": 1}, dtype="bfloat16"), np.random.default_rng(0)
    params, targets = tiny_deepseek.params(model), rng.integers(tiny.VOCAB, size=32)
    rows = Rows(rng.integers(tiny.VOCAB, size=32), np.arange(32), np.full(32, 31))

    @jax.jit
    def run(params):
        hidden, _ = model.hidden(params, rows)
        return hidden, target_logprobs(hidden, model.head(params), targets, np.ones(32, bool), 1.0, model.layout)[0]

    hidden, logprobs = jax.device_get(run(params))
    logits = hidden.astype(np.float64) @ np.asarray(params["lm_head.weight"]).T
    tiny.assert_close(logprobs, logits[np.arange(32), targets] - np.log(np.exp(logits).sum(1)), 1e-5)

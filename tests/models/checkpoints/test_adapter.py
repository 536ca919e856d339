"""Adapters that PEFT has trained, as `model.path`. PEFT is the oracle."""

import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import small_files
from jaxrl.models.checkpoints.reader import HFCheckpoint
from tests import saved_runs, tiny
from tests.saved_runs import base_model, loaded, logits, oracle_logits
from tests.tiny_adapters import train_adapter

pytest.importorskip("peft", reason="the oracle, PEFT, needs torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "layers.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), "qwen3", attention_bias=True)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """An adapter of rank 4 on the queries and the values, and its logits."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, oracle_logits(train_adapter(base, folder, lora_alpha=6))


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"use_rslora": True},
        {"use_dora": True},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 2},
            "alpha_pattern": {"v_proj": 3, r"^model\.layers\.0\..*": 20},
        },
        {"target_modules": r".*\.1\..*(up|o)_proj"},
        {"layers_to_transform": [1]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"bias": "all"},
        {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    ],
    ids=lambda options: str(next(iter(options.items()))),
)
def test_an_adapter_gives_the_logits_that_it_does_in_peft(base, tmp_path, options):
    wanted = oracle_logits(train_adapter(base, tmp_path / "adapter", **options))
    for rank in (0, 4):  # merged, and trained on wherever it has that rank
        start = base_model(tmp_path / "adapter", tmp_path / "run", model__lora_rank=rank)
        start.check()
        tiny.assert_close(logits(start.model, loaded(start)), wanted)
    plain = base_model(base, tmp_path / "run")
    assert np.abs(logits(plain.model, loaded(plain)) - wanted).max() > 0.05


def test_training_goes_on_from_an_adapter_of_its_rank_and_merges_any_other(base, trained, tmp_path, caplog):
    folder, _ = trained
    stored = load_file(folder / WEIGHTS)
    base_weight = load_file(base / "model.safetensors")["model.layers.1.self_attn.q_proj.weight"]
    a, b = (stored[f"base_model.model.model.layers.1.self_attn.q_proj.lora_{factor}.weight"] for factor in "AB")

    same = base_model(folder, tmp_path, model__lora_rank=4, model__lora_alpha=6)
    with caplog.at_level(logging.INFO):
        same.check()
    assert "4 are kept as LoRA and 0 are merged" in caplog.text
    params = loaded(same)
    for name, value in (("weight", base_weight), ("lora_a", a), ("lora_b", b)):
        np.testing.assert_array_equal(params[f"{Q_PROJ}.{name}"][1], value)
    assert np.any(params["layers.mlp.up_proj.lora_a"]) and not np.any(params["layers.mlp.up_proj.lora_b"])

    for changes in ({"model__lora_rank": 2}, {"model__lora_rank": 4, "model__lora_modules": "v_proj"}):
        params = loaded(base_model(folder, tmp_path, **changes))
        np.testing.assert_allclose(params[f"{Q_PROJ}.weight"][1], base_weight + 6 / 4 * b @ a, atol=1e-6)
        assert not np.any(params.get(f"{Q_PROJ}.lora_b", 0))


@pytest.mark.parametrize(
    ("dtype", "rank", "warns"), [("bfloat16", 2, True), ("bfloat16", 4, False), ("float32", 2, False)]
)
def test_merging_in_bfloat16_earns_a_warning(trained, tmp_path, caplog, dtype, rank, warns):
    base_model(trained[0], tmp_path, model__dtype=dtype, model__lora_rank=rank).check()
    assert ("model.lora_rank=4" in caplog.text) == warns


def test_a_shard_of_a_dora_weight_is_that_part_of_the_whole(base, tmp_path):
    merged = train_adapter(base, tmp_path, use_dora=True).merge_and_unload()
    weight = tiny.model().weights[f"{Q_PROJ}.weight"]
    got = HFCheckpoint(str(tmp_path)).read(f"{Q_PROJ}.weight", weight, np.s_[1:, 8:24, 16:], np.float32)
    tiny.assert_close(got[0], merged.model.layers[1].self_attn.q_proj.weight.detach().numpy()[8:24, 16:])


def test_an_adapter_beside_a_models_weights_is_applied_as_transformers_does(base, copy, tmp_path):
    from transformers import AutoModelForCausalLM

    shutil.copytree(base, copy, dirs_exist_ok=True)
    edit_config(copy, base_model_name_or_path="/not/used")
    start = base_model(copy, tmp_path / "run", sglang__dummy_load=False)
    tiny.assert_close(logits(start.model, loaded(start)), oracle_logits(AutoModelForCausalLM.from_pretrained(copy)))
    # SGLang would take the adapter's file for more of the model's.
    assert [file.resolve() for file in start.folder_for_servers().glob("*.safetensors")] == [copy / "model.safetensors"]
    assert not list(start.folder_for_servers().glob("adapter*"))


def test_a_run_that_began_without_the_adapter_goes_on_without_it(base, trained, tmp_path, caplog):
    folder = shutil.copytree(base, tmp_path / "model")
    before = base_model(folder, tmp_path / "run", model__lora_rank=4)
    saved_runs.save(before)
    shutil.copytree(trained[0], folder, dirs_exist_ok=True)
    fingerprint = before.pretrained.fingerprint()
    assert base_model(folder, tmp_path / "run").pretrained.fingerprint() == fingerprint
    assert "stays left out" in caplog.text
    assert base_model(folder, tmp_path / "new", model__init_from=tmp_path / "run").pretrained.adapter is None
    assert base_model(folder, tmp_path / "new").pretrained.fingerprint() != fingerprint


def test_the_fingerprint_follows_the_adapter_and_not_its_place(trained, copy):
    prints = [HFCheckpoint(str(folder)).fingerprint() for folder in (trained[0], copy)]
    edit_config(copy, lora_alpha=7)
    prints.append(HFCheckpoint(str(copy)).fingerprint())
    save_file({name: 2 * value for name, value in load_file(copy / WEIGHTS).items()}, copy / WEIGHTS)
    prints.append(HFCheckpoint(str(copy)).fingerprint())
    assert prints[0] == prints[1] and len(set(prints)) == 3


def test_an_adapters_own_tokenizer_replaces_its_bases(base, copy):
    tokenizer = HFCheckpoint(str(copy)).tokenizer()
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(copy)
    (copy / "config.json").write_text("{}")  # as some trainers leave one, with no weights
    assert HFCheckpoint(str(copy)).tokenizer().chat_template == "its own"
    assert (small_files(str(copy)) / "config.json").read_bytes() == (base / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"of_a_later_peft": 1}, "of_a_later_peft=1"),
        ({"revision": "v2"}, "revision='v2'"),
        ({"lora_alpha": "16"}, "lora_alpha='16'"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"r": 8}, "its rank r is 8"),
        ({"use_dora": True}, "implies .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": "/moved/away"}, "not a folder.*correct base_model_name_or_path"),
    ],
)
def test_a_config_that_is_not_implemented_is_refused_by_name(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(UserError, match=message):
        HFCheckpoint(str(copy))


def test_tensors_that_would_be_lost_are_refused_by_name(base, copy, tmp_path):
    def refuses(message, tensors, **changes):
        save_file(stored | {f"base_model.model.{name}": np.ones(shape, "f") for name, shape in tensors}, copy / WEIGHTS)
        edit_config(copy, base_model_name_or_path=str(tiny.write_model(tmp_path / "base", "qwen3", **changes)))
        with pytest.raises(UserError, match=message):
            base_model(copy, tmp_path / "run").check()

    stored = load_file(copy / WEIGHTS)
    refuses("score.weight is not one that this model has", [("score.weight", (2, 32))])
    refuses("layers.1.self_attn.q_proj.weight is not one", [], num_hidden_layers=1)
    refuses(r"update of shape \(64, 32\).*\(32, 32\)", [], head_dim=8)
    head = [("lm_head.lora_A.weight", (4, 32)), ("lm_head.lora_B.weight", (96, 4))]
    refuses("lm_head.weight is changed.*tie_word_embeddings", head, tie_word_embeddings=True)
    refuses("tie_word_embeddings", [("lm_head.weight", (96, 32))], tie_word_embeddings=True)
    refuses("tie_word_embeddings", [("model.embed_tokens.weight", (96, 32))], tie_word_embeddings=True)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(UserError, match=r"adapter_model\.bin.*AutoPeftModelForCausalLM.*save_pretrained"):
        HFCheckpoint(str(copy))

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.errors import UserError
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.families import read_architecture
from tests import tiny


def test_each_device_reads_only_its_own_shard(tiny_moe_folder, monkeypatch):
    pretrained, model = HFCheckpoint(str(tiny_moe_folder)), tiny.model("qwen3_moe", data=2, expert=2, tensor=2)
    read, sizes = pretrained.read, []
    monkeypatch.setattr(pretrained, "read", lambda *a, **k: (out := read(*a, **k), sizes.append(out.size))[0])
    name = "layers.mlp.experts.down_proj.weight"
    got = weights.load(model, pretrained, weights.describe(model, [name]))[name]
    assert sizes == [got.size // 8] * 8
    stored = load_file(tiny_moe_folder / "model.safetensors")
    np.testing.assert_array_equal(np.asarray(got)[1, 5], stored["model.layers.1.mlp.experts.5.down_proj.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "Unsupported architecture 'gpt2'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantis"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding_attention in layer_types"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"num_attention_heads": "many"}, "config.json"),
    ],
)
def test_unsupported_models_are_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        read_architecture(tiny.hf_config("qwen3", **changes))


def test_damaged_checkpoints_are_refused_by_name(tiny_folder, tmp_path):
    folder, model = shutil.copytree(tiny_folder, tmp_path / "model"), tiny.model()
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.k_norm.weight"
    save_file(tensors | {name: np.ones(3, np.float32)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{name} has shape"):
        HFCheckpoint(str(folder)).check(model.weights)
    del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{name} is missing"):
        HFCheckpoint(str(folder)).check(model.weights)
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(UserError, match="Cannot read the weights"):
        HFCheckpoint(str(folder))


@pytest.mark.parametrize(("name", "billions"), [("qwen2.5-1.5b", 1.54), ("qwen3-8b", 8.19), ("qwen3-30b-a3b", 30.53)])
def test_published_configs_give_the_published_sizes(shared_data, name, billions):
    raw = json.loads((shared_data / "models" / name / "config.json").read_text())
    model = tiny.Transformer(read_architecture(raw), tiny.layout())
    assert sum(np.prod(weight.shape) for weight in model.weights.values()) / 1e9 == pytest.approx(billions, abs=0.01)

"""Checkpoints as their makers publish them: quantised, inside multimodal models, and with layers that we never read."""

import json

import numpy as np
import pytest

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.names import published_tensors
from jaxrl.trainer.export import export
from tests import saved_runs, tiny_families
from tests.saved_runs import base_model, loaded

torch = pytest.importorskip("torch", reason="the oracle, transformers, needs torch")

BLOCK = (12, 20)  # divides no matrix


def read(folder):
    from safetensors.torch import load_file

    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def rewrite(folder, tensors, **changes):
    from safetensors.torch import save_file

    for file in folder.glob("model*"):
        file.unlink()
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def as_loaded(folder):
    base = base_model(folder, folder.with_name("run"))
    base.check()
    return published_tensors(base.model.weights, loaded(base))


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_array_equal(got[name], value.float().numpy(), name)


def exported(folder, **changes):
    """The tensors and the config of an export of a run that changed no weight."""
    saved_runs.save(base_model(folder, folder.with_name("run"), **changes), step_size=0)
    export(str(folder.with_name("run")), str(out := folder.with_name("out")))
    return {name: value.float().numpy() for name, value in read(out).items()}, json.loads(
        (out / "config.json").read_text()
    )


def to_mxfp4(folder):
    """Gives a gpt-oss folder random MXFP4 experts. Returns its tensors as transformers dequantises them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = read(folder)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 126, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return plain


def test_gpt_oss_loads_from_mxfp4_and_exports_unquantised(tmp_path):
    tiny_families.write(folder := tmp_path / "model", "gpt_oss")
    plain = to_mxfp4(folder)
    assert_same(as_loaded(folder), plain)
    base = base_model(folder, tmp_path / "run")
    assert "quantization_config" not in json.loads((base.folder_for_servers() / "config.json").read_text())
    name = next(name for name in base.model.weights if name.endswith("experts.up_proj.weight"))
    part = np.s_[:1, 2:5, 11:26, 7:29]
    got = base.pretrained.read(name, base.model.weights[name], part, np.float32)
    np.testing.assert_array_equal(got, np.asarray(loaded(base)[name])[part])

    tensors, config = exported(folder, model__lora_rank=2)
    assert_same(tensors, plain)
    assert "quantization_config" not in config


def test_block_fp8_loads_and_an_export_keeps_the_layer_that_predicts_further_tokens(tmp_path):
    tiny_families.write(folder := tmp_path / "model", "deepseek_v3")
    plain = read(folder)
    plain |= {name.replace(".2.", ".3.", 1): value + 1 for name, value in plain.items() if ".layers.2." in name}
    plain["model.layers.3.eh_proj.weight"] = torch.randn(32, 64)
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name and name.endswith("weight")]:
        rows, columns = plain[name].shape
        scales = stored[f"{name}_scale_inv"] = 0.5 + torch.rand(-(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
        stored[name] = plain[name].to(torch.float8_e4m3fn)
        plain[name] = (stored[name].float() * torch.kron(scales, torch.ones(BLOCK))[:rows, :columns]).bfloat16()
    quantisation = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    changes = {"model_type": "kimi_k2", "auto_map": code, "num_nextn_predict_layers": 1}
    rewrite(folder, stored, quantization_config=quantisation, **changes)
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('never run')")
    assert_same(as_loaded(folder), {name: value for name, value in plain.items() if ".layers.3." not in name})
    served = json.loads((base_model(folder, tmp_path / "run").folder_for_servers() / "config.json").read_text())
    assert served["model_type"] == "deepseek_v3" and not served.keys() & {"auto_map", "quantization_config"}

    tensors, config = exported(folder, model__lora_rank=2)
    assert_same(tensors, plain)
    assert (config["num_nextn_predict_layers"], config["auto_map"]) == (1, code)
    assert (tmp_path / "out" / "configuration_deepseek.py").exists()
    export(str(tmp_path / "run"), str(tmp_path / "narrow"), dtype="bfloat16")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(read(tmp_path / "narrow")[bias], plain[bias]), "it chooses the experts, so it is never rounded"


@pytest.mark.parametrize("case", ["gemma4_moe", "qwen3_5_moe"])
def test_a_multimodal_export_has_the_trained_text_model_and_all_else_unchanged(tmp_path, case):
    folder = tmp_path / "model"
    before = tiny_families.write(folder, case, multimodal=True).state_dict()
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    base = base_model(folder, tmp_path / "run")
    trained = published_tensors(base.model.weights, saved_runs.save(base))
    export(str(tmp_path / "run"), str(tmp_path / "out"))
    after = tiny_families.load(tmp_path / "out").state_dict()
    towers = [name for name in after if "language_model" not in name and name != "lm_head.weight"]
    assert towers and all(torch.equal(after[name], before[name]) for name in towers)
    for name, value in trained.items():
        np.testing.assert_array_equal(after[name.replace("model.", "model.language_model.", 1)], value, name)
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])
    assert (tmp_path / "out" / "preprocessor_config.json").read_text() == '{"size": 8}'


def test_gemma_3_loads_and_exports_under_its_published_names(tmp_path):
    oracle = tiny_families.write(folder := tmp_path / "model", "gemma3", multimodal=True)
    wanted = as_loaded(folder)
    tensors = {
        name.removeprefix("model.").replace("language_model.", "language_model.model."): value
        for name, value in oracle.state_dict().items()
        if name != "lm_head.weight"
    }
    rewrite(folder, tensors)
    np.testing.assert_equal(as_loaded(folder), wanted)
    assert_same(exported(folder, model__lora_rank=2)[0], tensors)


def test_experts_load_from_one_tensor_or_many_and_a_wrong_shape_is_named(tmp_path):
    oracle = tiny_families.write(folder := tmp_path / "model", "glm4_moe")
    one_for_each = read(folder)
    assert "model.layers.1.mlp.experts.7.up_proj.weight" in one_for_each
    rewrite(folder, oracle.state_dict())
    assert_same(as_loaded(folder), one_for_each)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    for wrong in (oracle.state_dict()[name][:7], oracle.state_dict()[name][:, :30]):
        rewrite(folder, oracle.state_dict() | {name: wrong})
        with pytest.raises(UserError, match=f"{name} has shape"):
            as_loaded(folder)

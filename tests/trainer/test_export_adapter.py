"""`jaxrl export --adapter`, and runs that start from an adapter. PEFT is the oracle."""

import json
import warnings

import numpy as np
import pytest

from jaxrl import cli
from jaxrl.errors import UserError
from jaxrl.models.checkpoints.names import published_tensors
from jaxrl.runs import resume
from jaxrl.trainer import export, export_adapter
from tests import saved_runs, tiny, tiny_deepseek, tiny_families, tiny_runs
from tests.saved_runs import base_model, loaded, logits, oracle_logits
from tests.tiny_adapters import train_adapter

peft = pytest.importorskip("peft", reason="the oracle, PEFT, needs torch")


def in_peft(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return oracle_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def in_transformers(folder):
    from transformers import AutoModelForCausalLM

    return oracle_logits(AutoModelForCausalLM.from_pretrained(folder))


def exported_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_a_run_trains_an_adapter_on_resumes_and_exports_it(tiny_folder, task, tmp_path):
    def train(steps, **changes):
        changes = options | {"kl__coef": 0.1, "data__eval": "", "rollout__slots": 16} | changes
        with tiny_runs.on_devices(2):
            return cli.main(["train", *tiny_runs.flags(start, task, tmp_path / "run", steps=steps, **changes)])

    start = tmp_path / "start"
    before = oracle_logits(train_adapter(tiny_folder, start))
    options = {"model__lora_rank": 4, "model__lora_alpha": 8}
    assert train(1) == train(2) == 0
    assert train(3, model__lora_modules="q_proj") == 1
    first, second = tiny_runs.metrics(tmp_path / "run")[1:]
    assert abs(first["kl"]) < 1e-6 < second["kl"], "the reference is the base with its adapter"

    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--adapter"]) == 0
    export.export(str(tmp_path / "run"), str(tmp_path / "full"))
    base = base_model(start, tmp_path / "run", **options)
    ours = logits(base.model, loaded(base) | tiny_runs.arrays(tmp_path / "run", 2))
    for theirs in (in_peft(tmp_path / "out"), in_transformers(tmp_path / "out"), in_transformers(tmp_path / "full")):
        tiny.assert_close(ours, theirs)
    assert np.abs(ours - before).max() > 0.01
    config = exported_config(tmp_path / "out")
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (4, 8, str(tiny_folder))


@pytest.mark.parametrize(
    ("modules", "targets"), [("q_proj,v_proj", ["q_proj", "v_proj"]), ("up_proj", ["gate_proj", "up_proj"])]
)
def test_chosen_modules_are_exported_with_those_that_sglang_joins_to_them(tiny_folder, tmp_path, modules, targets):
    base = base_model(tiny_folder, tmp_path / "run", model__lora_rank=4, model__lora_modules=modules)
    params = saved_runs.save(base)
    export_adapter.export(str(tmp_path / "run"), str(tmp_path / "out"))
    assert exported_config(tmp_path / "out")["target_modules"] == targets
    tiny.assert_close(logits(base.model, params), in_peft(tmp_path / "out"))
    again = loaded(base_model(tmp_path / "out", tmp_path / "new", model__lora_rank=4, model__lora_modules=modules))
    np.testing.assert_equal(again, params)


def test_a_relative_base_is_checked_from_the_folder_of_the_export(tmp_path, monkeypatch, caplog):
    def base_named(out):
        caplog.clear()
        export_adapter.export(str(tmp_path / "run"), str(tmp_path / out))
        return exported_config(tmp_path / out)["base_model_name_or_path"]

    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "base", "qwen3")
    saved_runs.save(base_model("./base", tmp_path / "run", model__lora_rank=4, model__lora_modules="o_proj"))
    assert base_named("here") == str(tmp_path / "base") and "base_model_name_or_path" not in caplog.text
    monkeypatch.chdir(tmp_path / "run")
    assert base_named("missing") == "./base" and "is not a folder. Set base_model_name_or_path" in caplog.text
    tiny.write_model(tmp_path / "run" / "base", "qwen3", seed=1)
    assert base_named("other") == "./base" and "trained on other weights" in caplog.text


def test_an_adapter_that_the_run_merged_is_part_of_its_export(tiny_folder, tmp_path):
    train_adapter(tiny_folder, tmp_path / "start", r=3, use_rslora=True, layers_to_transform=[1])
    base = base_model(tmp_path / "start", tmp_path / "run", model__lora_rank=4, model__lora_alpha=8)
    params = saved_runs.save(base)
    export_adapter.export(str(tmp_path / "run"), str(tmp_path / "out"))
    tiny.assert_close(logits(base.model, params), in_peft(tmp_path / "out"))
    assert exported_config(tmp_path / "out")["r"] == 7


@pytest.mark.parametrize(
    ("options", "rank", "message"), [({}, 0, "lora_rank is 0"), ({"use_dora": True}, 4, "use_dora")]
)
def test_what_no_adapter_can_hold_is_refused(tiny_folder, tmp_path, options, rank, message):
    train_adapter(tiny_folder, tmp_path / "start", **options)
    saved_runs.save(base_model(tmp_path / "start", tmp_path / "run", model__lora_rank=rank))
    with pytest.raises(UserError, match=f"{message}.*without --adapter"):
        export_adapter.export(str(tmp_path / "run"), str(tmp_path / "out"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "start"]


@pytest.mark.parametrize(
    ("case", "multimodal"), [("qwen3_5_moe", True), ("gemma3", True), ("deepseek_v3", False), ("deepseek_v4", False)]
)
def test_fused_nested_and_renamed_modules_go_to_peft_and_come_back(tmp_path, case, multimodal):
    source = tmp_path / "source"
    if case == "deepseek_v4":
        tiny_deepseek.write_model(source)
    else:
        tiny_families.write(source, case, multimodal=multimodal)
    base = base_model(source, tmp_path / "run", model__lora_rank=2)
    saved_runs.save(base)
    export_adapter.export(str(tmp_path / "run"), str(tmp_path / "adapter"))
    export.export(str(tmp_path / "run"), str(tmp_path / "full"))
    wanted = in_transformers(tmp_path / "full")
    tiny.assert_close(in_peft(tmp_path / "adapter"), wanted)
    assert np.abs(in_transformers(source) - wanted).max() > 0.01

    back, full = (base_model(tmp_path / name, tmp_path / "new") for name in ("adapter", "full"))
    back.check()
    got, wanted = (published_tensors(start.model.weights, loaded(start)) for start in (back, full))
    tiny.assert_close(got, wanted, 1e-5)


def test_the_modules_are_fixed_for_a_run_and_were_all_in_older_ones(tiny_folder, tmp_path):
    def described(modules):
        config = base_model(tiny_folder, tmp_path, model__lora_rank=4, model__lora_modules=modules).config
        return resume.describe_run(config, "model", "data")

    older = described("")
    del older["settings"]["model.lora_modules"]
    resume.check_resume(older, described(""), tmp_path)
    resume.check_resume(described("q_proj,v_proj"), described("v_proj,q_proj"), tmp_path)
    with pytest.raises(UserError, match=r"model\.lora_modules \[\] -> \['q_proj'\]"):
        resume.check_resume(older, described("q_proj"), tmp_path)
    with pytest.raises(UserError, match=r"lora_modules=q_proj,v_proj\. Give those"):
        resume.check_weights(described("q_proj,v_proj"), described(""), tmp_path)

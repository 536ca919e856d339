"""A made-up family, added as a real one is, with a class of its own."""

import dataclasses
import json
import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import jaxrl
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.models.architecture import LayerSpec
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.families import FAMILIES, read_architecture
from jaxrl.models.family import Family
from jaxrl.models.hf_config import read_attention, read_mlp
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.weight import param
from jaxrl.planning.command import plan
from jaxrl.trainer.export import export
from tests import tiny, tiny_runs


class WombatConfig(transformers.LlamaConfig):
    """A real family's config comes with transformers."""

    model_type = "wombat"


class GainedEmbedding(EmbeddingAndHead):
    def __init__(self, arch):
        super().__init__(arch)
        self.gain = param((arch.width,), None, precise=True, decayed=False)

    def embed(self, tokens, layout):
        return super().embed(tokens, layout) * (1 + self.gain.get_value()).astype(layout.dtype)


class Wombat(Family):
    """Has a learned gain on its embedding, and its own tensor names, refusal and rules for export."""

    model_types = ("wombat",)
    export_config: ClassVar = {"burrows": 0}
    exports_precise_weights_in_float32 = True

    @classmethod
    def unsupported_features(cls, hf):
        return super().unsupported_features(hf) | {"more than one burrow": hf.burrows > 1}

    @classmethod
    def read_layer(cls, hf, number):
        return LayerSpec(read_attention(hf, number, qk_norm="head"), read_mlp(hf))

    def embedding_and_head(self):
        return GainedEmbedding(self.arch)

    def describe(self, name, weight):
        return dataclasses.replace(weight, stored=f"wombat.{name}")


@pytest.fixture
def wombat_folder(tmp_path, monkeypatch):
    transformers.AutoConfig.register("wombat", WombatConfig, exist_ok=True)
    monkeypatch.setitem(FAMILIES, "wombat", Wombat)
    return tiny.write_model(tmp_path / "wombat", "wombat", burrows=1)


def test_it_refuses_by_its_own_rule(wombat_folder):
    with pytest.raises(UserError, match="it has more than one burrow"):
        read_architecture(tiny.hf_config("wombat", burrows=2))


def test_it_is_planned_sampled_trained_and_exported(wombat_folder, task, tmp_path, capsys):
    changes = {"steps": 1, "data__eval": "", "algorithm__dynamic_sampling": False}
    config = load_config("dapo", tiny_runs.flags(wombat_folder, task, tmp_path / "run", **changes)[1:])
    plan(config, "v6e-4", as_json=True, quick=True)
    assert json.loads(capsys.readouterr().out)["fits"]

    with tiny_runs.on_devices(1):
        lines = jaxrl.train(config)
    assert lines[-1]["mismatch/max_logprob_gap"] < 1e-4

    export(config.run_dir, str(tmp_path / "out"), dtype="float16")
    before = load_file(wombat_folder / "model.safetensors")
    after = load_file(tmp_path / "out" / "model-00001.safetensors")
    assert after.keys() == before.keys()
    assert after["wombat.layers.1.self_attn.q_proj.weight"].dtype == np.float16
    assert after["wombat.gain"].dtype == np.float32
    assert not np.array_equal(after["wombat.gain"], before["wombat.gain"])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["burrows"] == 0
    assert HFCheckpoint(str(tmp_path / "out")).arch == HFCheckpoint(str(wombat_folder)).arch


def test_no_other_code_names_a_family():
    package = Path(jaxrl.__file__).parent
    names = "|".join(FAMILIES)
    named = re.compile(rf"""["']({names})["']|families\.({names})\b""")
    others = [file for file in package.rglob("*.py") if package / "models" / "families" not in file.parents]
    others.remove(
        package / "rollout" / "tool_formats.py"
    )  # some formats have a family's name, but a template picks one
    assert [file for file in others if named.search(file.read_text())] == []

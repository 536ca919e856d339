"""Files that earlier versions wrote must keep opening. `make.py` wrote them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl import cli
from jaxrl.errors import UserError
from jaxrl.runs import checkpoints, run_folder
from jaxrl.weights.manager import StoreManager
from jaxrl_sglang import store
from tests import tiny_runs
from tests.stored import make


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(request.param, tmp_path / "sample"))
    with tiny_runs.on_devices(1):
        yield copy


def test_the_run_resumes_with_its_weights_optimiser_and_place_in_the_data(sample):
    run = sample / "run"
    before = tiny_runs.metrics(run)
    assert cli.main(make.command("grpo", make.LANGUAGE, steps=3, optimizer__learning_rate=0, data__eval="")) == 0
    assert tiny_runs.metrics(run)[:3] == before and tiny_runs.metrics(run)[3]["step"] == 3
    assert {record["draw"] for record in tiny_runs.lines(run / "trajectories/step_000003.jsonl")} == {4, 5}
    jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(run, 3), dict(np.load("run.npz")))
    assert tiny_runs.arrays(run, 3, "adam")["count"] == 3


def test_the_run_exports():
    assert cli.main(["export", "run", "out"]) == 0
    exported, start = load_file("out/model-00001.safetensors"), load_file("model/model.safetensors")
    known = np.load("run.npz")
    assert exported.keys() == start.keys()
    for name, value in exported.items():
        wanted = known[name.removeprefix("model.").replace("layers.0.", "layers.")]
        np.testing.assert_array_equal(value, wanted[0] if "layers" in name else wanted)
    assert not np.array_equal(exported["lm_head.weight"], start["lm_head.weight"])


def test_the_atari_run_resumes_past_a_damaged_checkpoint(sample, capsys):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    run = sample / "atari"
    shutil.copytree(run / "checkpoints/8", run / "checkpoints/16")
    shutil.rmtree(run / "checkpoints/16/normalisers")
    assert cli.main(make.command("appo_latency", make.ATARI, steps=16, optimizer__learning_rate=0)) == 0
    assert "checkpoints/16 is damaged" in capsys.readouterr().err
    sums = {name: np.abs(x).sum(dtype=float) for name, x in tiny_runs.arrays(run, 16).items()}
    assert sums == pytest.approx(json.loads(Path("atari.json").read_text()), rel=1e-9)
    assert tiny_runs.arrays(run, 16, "adam")["count"] == 4


def test_the_store_gives_its_whole_version_and_its_delta():
    files = store.Store("weights")
    assert [files.manifest(version).base for version in files.versions()] == [None, make.VERSIONS[0]]
    arrays = files.manifest(make.VERSIONS[0]).arrays
    assert {name for array in arrays.values() for name in array.names} == set(load_file("model/model.safetensors"))
    reader = store.Reader(arrays, {name: {tuple((0, n) for n in (*a.stack, *a.shape))} for name, a in arrays.items()})
    for step, version in enumerate(make.VERSIONS):
        reader.read(files, version)
        for block in reader.blocks.values():
            np.testing.assert_array_equal(block.astype(np.float32), make.published(block.shape, step))


def renumber(file, key, number):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {key: number}))


@pytest.mark.parametrize(
    ("file", "key", "known"),
    [
        ("run/config.json", "jaxrl_format", run_folder.FORMAT),
        ("run/checkpoints/2/record/metadata", "format", checkpoints.FORMAT),
    ],
)
def test_a_newer_run_is_refused_and_left_alone(sample, capsys, file, key, known):
    renumber(file, key, known + 1)
    shutil.rmtree("run/checkpoints/2/adam")  # which a newer format may well not have
    Path("run/.lock").touch()
    before = tiny_runs.contents(sample / "run")
    for arguments in (make.command("grpo", make.LANGUAGE, steps=3), ["export", "run", "out"]):
        assert cli.main(arguments) == 1
        assert f"has format {known + 1}; this jaxrl reads up to {known}" in capsys.readouterr().err
    assert tiny_runs.contents(sample / "run") == before


def test_a_newer_store_is_refused():
    for file in ("store.json", f"{make.VERSIONS[1]}/manifest.json"):
        renumber(f"weights/{file}", "format", store.FORMAT + 1)
    with pytest.raises(store.StoreError, match=f"has format {store.FORMAT + 1}"):
        store.Store("weights").manifest(make.VERSIONS[1])
    with pytest.raises(UserError, match=f"has format {store.FORMAT + 1}"):
        StoreManager("weights", "")

"""A tiny DeepSeek-V4 through `jaxrl.main` and `jaxrl export`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.trainer import export
from tests import tiny_deepseek, tiny_runs

CHANGES = {
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "sliding_window": 3,
    "compress_rate_hca": 8,
    "index_topk": 1,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8"},
}


@pytest.mark.slow
def test_it_learns_and_exports(task, tmp_path, monkeypatch):
    base, run_dir = tiny_deepseek.write_model(tmp_path / "base", CHANGES, scale=0.05), tmp_path / "run"
    flags = tiny_runs.flags(base, task, run_dir, steps=24, algorithm__routing_replay=True, checkpoint__every=0)
    tiny_runs.finish(tiny_runs.start([*flags, "--config.eval.every=0", "--config.optimizer.learning_rate=1e-2"]))
    lines = tiny_runs.lines(run_dir / "metrics.jsonl")
    before, after = lines[0]["eval/reward_mean"], lines[-1]["eval/reward_mean"]
    gap = max(line["mismatch/max_logprob_gap"] or 0 for line in lines[1:])
    print(f"held-out reward from {before:.2f} to {after:.2f}; largest gap {gap:.1e}")
    assert after > 3 * before > 0 and 0 < gap < 1e-4

    monkeypatch.setattr(export, "LARGEST_IN_MEMORY", 50_000)  # the experts go by way of the disk
    export.export(str(run_dir), str(tmp_path / "out"))
    model, trained = tiny_deepseek.model(CHANGES), tiny_runs.arrays(run_dir, 24)
    start, exported = load_file(base / "model.safetensors"), load_file(tmp_path / "out" / "model-00001.safetensors")
    assert exported.keys() == start.keys()
    for name, value in (start | tiny_deepseek.tensors(model, trained)).items():
        np.testing.assert_array_equal(exported[name], value, err_msg=name)
        if ".experts." not in name:
            assert (value == start[name]).all() == (".indexer." in name or name.endswith(("tid2eid", "bias"))), name
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["num_nextn_predict_layers"] == 0 and not {"quantization_config", "expert_dtype"} & set(config)

import runpy

import numpy as np
import pytest

from tests.tiny_runs import ROOT, lines


@pytest.fixture(scope="module")
def toy():
    return runpy.run_path(str(ROOT / "scripts/toy.py"))["main"]


def test_the_toy_meets_the_figures_of_an_independent_implementation(toy, tmp_path):
    toy(["--runs=100", f"--out={tmp_path / 'toy.jsonl'}"])
    records = lines(tmp_path / "toy.jsonl")
    assert [(r["beta"], r["run"], r["round"] - 1) for r in records] == list(np.ndindex(2, 100, 20))
    means = {key: np.reshape([r[key] for r in records], (2, 100, 20)).mean(1) for key in records[0]}
    reward = means["exact_reward_after_update"]
    assert reward[0, [0, 4, 19]] == pytest.approx([0.6171, 0.8826, 0.9825], abs=0.003)
    assert reward[1, [0, 19]] == pytest.approx([0.5914, 0.6650], abs=0.003)
    assert means["exact_reference_kl_after_update"][:, 19] == pytest.approx([1.210, 0.1116], abs=0.005)
    assert means["zero_variance_group_fraction"][0, 19] == pytest.approx(0.745, abs=0.05)
    assert means["sampled_reward_before_update"][:, 1:] == pytest.approx(reward[:, :-1], abs=0.015)
    assert not means["initial_ratio_max_error"].any() and not means["old_logps_max_change"].any()


def test_the_toy_tells_grpo_from_gspo(toy, tmp_path):
    with pytest.raises(SystemExit, match="from the expected"):
        toy(["--runs=100", "--ratio=token", f"--out={tmp_path / 'toy.jsonl'}"])

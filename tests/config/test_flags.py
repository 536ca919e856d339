import runpy
import subprocess
import sys

import pytest

from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.learner.optimizer import learning_rate
from tests.tiny_runs import ROOT


def test_overrides_take_the_type_of_their_setting():
    flags = [
        "--config.steps",
        "7",
        "--config.wandb.tags=a, b",
        "--config.algorithm.dual_clip=none",
        "--config.data.eval=",
    ]
    flags += [
        '--config.reward.args={"n": 2}',
        "--config.data.prefill=1,2=3",
        "--config.data.chat=False",
        "--config.rollout.shard_weights",
    ]
    config = load_config(str(ROOT / "configs/dapo.py"), flags)
    assert (config.steps, config.wandb.tags, config.algorithm.dual_clip, config.data.eval) == (7, ("a", "b"), None, "")
    assert (config.reward.args, config.data.prefill, config.data.chat, config.rollout.shard_weights) == (
        {"n": 2},
        "1,2=3",
        False,
        True,
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.learning_rate=1", "Did you mean --config.optimizer.learning_rate"),
        ("--config.optimizer.lr=1", "`optimizer` has: learning_rate"),
        ("--steps=1", "Did you mean --config.steps"),
        ("--config.steps=1.5", "steps must be a whole number"),
        ("--config.steps", "needs a value"),
        ("--config.steps=0", "at least 1"),
        ("--config.rollout.top_p=1.5", "at most 1"),
        ("--config.rollout.temperature=nan", "finite"),
        ("--config.model.dtype=fp16", "one of float32, bfloat16"),
        ("--config.reward.args=[1]", "reward.args must be"),
        ("--config.algorithm.mini_batches=5", "whole groups"),
        ("--config.algorithm.overlong_buffer=17", "longer than"),
        ("--config.rollout.max_staleness=1", "embedded sampler"),
        ("--config.hosts.coordinator=a:1", "hosts.count"),
    ],
)
def test_bad_flags(flag, message):
    with pytest.raises(UserError, match=message):
        load_config("dapo", [flag])


def test_bad_config_files(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from jaxrl.config import Config\ndef get_config():\n    Config().rollout.temprature = 1\n")
    for name, message in [
        (str(file), "line 3.*temprature"),
        ("dapo:huge", "It has: qwen3-8b"),
        ("dpo", "one of: .*dapo"),
    ]:
        with pytest.raises(UserError, match=message):
            load_config(name)


@pytest.mark.parametrize("name", ["dapo", "dapo:qwen3-8b", "dapo:qwen3-30b-a3b"])
def test_every_shipped_schedule_peaks_early_and_never_reaches_zero(name):
    config = load_config(name)
    rates = [learning_rate(config.optimizer, step, config.steps) for step in range(1, config.steps + 1)]
    assert max(rates[: config.steps // 10]) == pytest.approx(config.optimizer.learning_rate)
    assert min(rates) > 0


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == runpy.run_path(ROOT / "scripts/config_reference.py")[
        "page"
    ]() + "\n"


@pytest.mark.slow
def test_the_gpu_speed_script_runs_without_the_data_libraries():
    code = "import runpy, sys; sys.modules.update(datasets=None, math_verify=None, wandb=None)"
    code += "; runpy.run_path('gpu/speed.py', run_name='__main__')"
    result = subprocess.run(
        [sys.executable, "-c", code, "--tiny", "--peak-tflops=1"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["train:", "peak", "decode:"]

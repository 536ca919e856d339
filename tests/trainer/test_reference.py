"""Which checkpoint `kl.reference` comes to. test_supervised.py has the KL that it gives."""

import shutil

import pytest

from jaxrl.config import Config, KLConfig
from jaxrl.config.validation import settings_warnings
from jaxrl.errors import UserError
from jaxrl.runs.resume import describe_run
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.reference import reference_checkpoint


def test_a_resumed_run_keeps_its_reference_when_the_warm_start_has_gone_on(tmp_path):
    def step_of(reference):
        config.kl.reference = str(reference)
        return int(reference_checkpoint(config, RunFolder(config.run_dir)).name)

    warm = tmp_path / "warm"
    config = Config(run_dir=str(tmp_path / "run"), kl=KLConfig(coef=0.1))
    (warm / "checkpoints/4").mkdir(parents=True)
    assert step_of(warm) == 4
    RunFolder(config.run_dir).describe(describe_run(config, "", "") | {"reference_step": 4}, None)
    (warm / "checkpoints/8").mkdir()
    assert step_of(warm) == 8  # With no checkpoint, the run starts again from the latest.
    (tmp_path / "run/checkpoints/1").mkdir(parents=True)
    assert step_of(warm) == 4
    assert step_of(warm / "checkpoints/8") == 8
    shutil.rmtree(warm / "checkpoints/4")
    with pytest.raises(UserError, match=r"step 4 of .* which is gone"):
        step_of(warm)
    with pytest.raises(UserError, match="this run's own folder"):
        step_of(tmp_path / "run")


def test_adapter_modules_without_a_rank_get_a_warning():
    config = Config()
    config.model.lora_modules = ("q_proj",)
    assert list(settings_warnings(config)) == ["Without model.lora_rank, there is no effect from model.lora_modules."]

"""Settings of the algorithm and the episode that cannot hold together."""

import pytest

from jaxrl.checks import config_warnings
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.learner.settings import importance_level


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("grpo", "rollout.samples_per_prompt=1", "every advantage would be 0"),
        ("grpo:dr-grpo", "rollout.samples_per_prompt=1", "every advantage would be 0"),
        ("grpo:rloo", "rollout.samples_per_prompt=1", "every advantage would be 0"),
        ("ppo", "rollout.samples_per_prompt=1 algorithm.dynamic_sampling=true", "drop every group of one"),
        ("ppo", "critic.enabled=false", "gae needs values"),
        ("ppo", "algorithm.advantage=mean", "critic.enabled has no effect"),
        ("ppo", "steps=30 critic.warmup_steps=30", "leaves none of the 30 steps"),
        ("ppo", "critic.optimizer.learning_rate=-1", "critic.optimizer.learning_rate must be at least 0"),
        ("grpo:distill", "distill.teacher=", "ignores the reward"),
        ("grpo:distill", "kl.coef=1 kl.placement=reward", "no effect with algorithm.advantage=none"),
        ("grpo", "algorithm.objective=grpo", "must be ppo, gspo, cispo or file.py:function"),
        ("gspo", 'algorithm.objective_args={"a":1}', "takes no algorithm.objective_args"),
        ("grpo:cispo", "algorithm.dual_clip=3", "no effect on CISPO"),
        ("grpo", "kl.coef=0 kl.target=0.1", "must start above 0"),
        ("grpo", "kl.coef=1 kl.estimator=exact kl.placement=reward", "needs kl.placement=loss"),
        ("grpo", "kl.coef=1 kl.estimator=k1", "expected gradient of 0"),
        ("grpo", "importance.mask_old_tokens=true", "no effect at rollout.max_staleness=0"),
        ("grpo", "data.replacement=true data.shuffle=false", "needs data.shuffle"),
        ("grpo", "rollout.episode=tool", "must be single_turn, delethink, calculator, .* or"),
        ("grpo", "eval.chunks=3", "needs rollout.episode=delethink"),
        ("delethink:r1-1.5b-24k", "delethink.keep_tail=8092", r"\(8192\) must be less than a chunk's context"),
        ("delethink:r1-1.5b-24k", "eval.max_new_tokens=4096", "no room to think"),
        ("delethink:r1-1.5b-24k", "delethink.chunks=1 delethink.keep_tail=9000 eval.chunks=2", "no room to think"),
        ("grpo", 'eval.sets={"a/b":"arithmetic"}', "may have only letters"),
        ("grpo", 'eval.sets={"a":{"file":"x"}}', "must be a source, or an object with some of: source"),
        ("grpo", 'eval.sets={"a":{"max_problems":3}}', "needs a `source`"),
        ("grpo", 'eval.sets={"a":{"source":"x","samples_per_prompt":0}}', "eval.sets.a.samples_per_prompt must be at"),
    ],
)
def test_a_contradiction_is_refused_with_its_reason(recipe, flags, message):
    with pytest.raises(UserError, match=message):
        load_config(recipe, [f"--config.{flag}" for flag in flags.split()])


def test_settings_that_do_nothing_are_named():
    config = load_config("delethink", ["--config.rollout.episode=single_turn", "--config.algorithm.objective=gspo"])
    idle, clips = config_warnings(config)
    assert "delethink.chunks" in idle and "3e-4" in clips
    assert not list(config_warnings(load_config("delethink")))


def test_importance_settings_apply_at_staleness_0_too():
    assert importance_level(load_config("grpo")) == "none"
    assert importance_level(load_config("grpo", ["--config.importance.action=mask"])) == "token"

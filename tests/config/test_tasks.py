import pytest

from jaxrl.checks import check_config
from jaxrl.config import Config, EvalConfig, RewardConfig
from jaxrl.config.tasks import held_out_configs, task_configs
from jaxrl.errors import UserError
from jaxrl.rollout.limits import limits


def test_what_a_task_leaves_unset_follows_the_run():
    tasks = {
        "plain": {},
        "tuned": {"reward_args": {"scale": 2}, "system_prompt": "Hi"},
        "own": {"train": "a.jsonl", "eval": "b.jsonl", "reward": "math", "max_new_tokens": 99},
        "unevaluated": {"train": "a.jsonl"},
    }
    sets = {"long": {"source": "c.jsonl", "max_new_tokens": 500, "episode": "calculator"}}
    evaluation = EvalConfig(reward="dapo_math", max_new_tokens=40, sets=sets)
    config = Config(tasks=tasks, reward=RewardConfig("r.py:f", {"scale": 1}), eval=evaluation)
    before = repr(config)
    check_config(config)

    def summary(configs):
        return {name: (own.reward.name, own.reward.args, own.eval.max_new_tokens) for name, own in configs.items()}

    assert summary(task_configs(config)) == {
        "plain": ("r.py:f", {"scale": 1}, 40),
        "tuned": ("r.py:f", {"scale": 2}, 40),
        "own": ("math", {}, None),
        "unevaluated": ("r.py:f", {"scale": 1}, 40),
    }
    assert summary(held_out_configs(config)) == {
        "plain": ("dapo_math", {}, 40),
        "tuned": ("r.py:f", {"scale": 2}, 40),
        "own": ("math", {}, None),
        "long": ("dapo_math", {}, 500),
    }
    assert task_configs(config)["tuned"].data.system_prompt == "Hi"
    assert (limits(config, 10).sequence, limits(config, 10, evaluating=True).sequence) == (109, 510)
    assert repr(config) == before


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"a": "file.jsonl"}, "tasks.a must be an object"),
        ({"a b": {}}, "the name 'a b'"),
        ({"a": {"wieght": 1}}, "tasks.a has the unknown key `wieght`. Did you mean `weight`?"),
        ({"a": {"weight": -1}}, "tasks.a.weight must be at least 0"),
        ({"a": {"weight": "1"}}, "tasks.a.weight must be of type float"),
        ({"a": {"weight": 0}}, "Every weight"),
        ({"a": {"train": ""}}, "tasks.a.train is empty"),
        ({"a": {"train": 3}}, "tasks.a.train must be a name"),
        ({"a": {"max_prompt_tokens": 0}}, "tasks.a.max_prompt_tokens must be at least 1"),
        ({"a": {}, "b": {"episode": "calculater"}}, "tasks.b: rollout.episode must be"),
        ({"aime": {}}, "would log under the same name"),
    ],
)
def test_a_bad_entry_is_named(tasks, message):
    with pytest.raises(UserError, match=message):
        check_config(Config(tasks=tasks, eval=EvalConfig(sets={"aime": "aime.jsonl"})))

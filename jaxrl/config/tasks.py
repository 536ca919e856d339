"""The entries of `tasks` and `eval.sets`. Each stands for a whole config, so that nothing else needs to merge them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxrl.config.fields import setting
from jaxrl.config.language import Config, DataConfig, EvalSet
from jaxrl.config.values import FunctionSpec

DATA_KEYS = tuple(field.name for field in dataclasses.fields(DataConfig))


@dataclass(slots=True)
class TaskSettings:
    """What an entry of `tasks` may have besides the keys of `data`."""

    weight: float = setting(1.0, "Its share of the draws is its share of all weights.", low=0)
    reward: FunctionSpec = setting("", "As `reward.name`.")
    reward_args: dict[str, object] = setting({}, "As `reward.args`.")
    episode: FunctionSpec = setting("", "As `rollout.episode`.")
    episode_args: dict[str, object] = setting({}, "As `rollout.episode_args`.")
    max_new_tokens: int | None = setting(None, "As in `rollout`.", low=1)
    max_sequences: int | None = setting(None, "As in `rollout`.", low=1)

    @staticmethod
    def of(entry: Mapping[str, Any]) -> "TaskSettings":
        return TaskSettings(**{key: value for key, value in entry.items() if key not in DATA_KEYS})


def task_weights(config: Config) -> dict[str, float]:
    return {name: TaskSettings.of(entry).weight for name, entry in config.tasks.items()} or {"": 1.0}


def task_configs(config: Config) -> dict[str, Config]:
    """The config of a run that had only that task, by its name. A run with no `tasks` has one, whose name is empty."""
    return {name: _task_config(config, entry) for name, entry in config.tasks.items()} or {"": config}


def held_out_configs(config: Config) -> dict[str, Config]:
    """A config for each set that is evaluated: the tasks' own, and then `eval.sets`.

    Its `data.eval` is that set, and its `reward` is evaluation's. If no task has a set, `eval.sets` is off too.
    """
    of_tasks = {name: _with_eval_reward(task) for name, task in task_configs(config).items() if task.data.eval}
    if not of_tasks and not config.data.eval:
        return {}
    return of_tasks | {name: _set_config(config, EvalSet.of(entry)) for name, entry in config.eval.sets.items()}


def most_prompt_tokens(config: Config) -> int:
    """The highest `max_prompt_tokens` of the run's tasks and sets. In fine-tuning, that of whole conversations."""
    if config.sft.enabled:
        return config.sft.max_tokens
    return max(
        own.data.max_prompt_tokens for own in (*task_configs(config).values(), *held_out_configs(config).values())
    )


def entry_of(config: Config, name: str) -> str:
    """The key of a task or an evaluation set, for messages. The unnamed one has none."""
    if not name:
        return ""
    return f"tasks.{name}" if name in config.tasks else f"eval.sets.{name}"


def _task_config(run: Config, entry: Mapping[str, Any]) -> Config:
    data = replace(run.data, **{key: value for key, value in entry.items() if key in DATA_KEYS})
    if "eval" not in entry and data.eval == "arithmetic" and data.train != "arithmetic":
        data.eval = ""  # That is only the default, and would pass for this task's accuracy.
    own = TaskSettings.of(entry)
    config = _with_harness(replace(run, tasks={}, data=data), own)
    if own.max_new_tokens:
        config.rollout.max_new_tokens = own.max_new_tokens
        config.eval.max_new_tokens = None
    return config


def _set_config(run: Config, own: EvalSet) -> Config:
    data = replace(run.data, eval=own.source, prompt_key=own.prompt_key, answer_key=own.answer_key)
    config = _with_harness(_with_eval_reward(replace(run, tasks={}, data=data)), own)
    config.eval.max_new_tokens = own.max_new_tokens or run.eval.max_new_tokens
    config.eval.samples_per_prompt = own.samples_per_prompt or run.eval.samples_per_prompt
    config.eval.max_problems = run.eval.max_problems if own.max_problems is None else own.max_problems
    return config


def _with_harness(base: Config, own: TaskSettings | EvalSet) -> Config:
    """A copy with the entry's reward and episode. One that names another function does not get the run's arguments."""
    config = replace(base, reward=replace(base.reward), rollout=replace(base.rollout), eval=replace(base.eval, sets={}))
    if own.reward != "" or own.reward_args:
        config.reward.name = base.reward.name if own.reward == "" else own.reward
        config.reward.args = own.reward_args
        config.eval.reward = ""
        config.eval.reward_args = {}
    if own.episode != "" or own.episode_args:
        config.rollout.episode = base.rollout.episode if own.episode == "" else own.episode
        config.rollout.episode_args = own.episode_args
    config.rollout.max_sequences = own.max_sequences or base.rollout.max_sequences
    return config


def _with_eval_reward(config: Config) -> Config:
    if config.eval.reward == "":
        return config
    return replace(config, reward=replace(config.reward, name=config.eval.reward, args=config.eval.reward_args))

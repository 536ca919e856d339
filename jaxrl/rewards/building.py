"""Builds the tree of graders that a reward's name and arguments describe."""

from collections.abc import Collection, Iterator
from pathlib import Path

from jaxrl.config import RewardConfig
from jaxrl.config.values import function_name, is_user_function
from jaxrl.errors import UserError, naming
from jaxrl.rewards.arguments import read_entry
from jaxrl.rewards.by_column import ByColumn
from jaxrl.rewards.code.reward import Code
from jaxrl.rewards.episode import EpisodeScore
from jaxrl.rewards.functions import DapoMath, Function, GroupFunction, Math, ThinkMath
from jaxrl.rewards.grader import Grader
from jaxrl.rewards.judge.reward import Judge
from jaxrl.rewards.user_reward import RunOnLoop, start_user_reward
from jaxrl.rewards.weighted import Weighted
from jaxrl.user_code import file_of

BUILT_IN: dict[str, type[Grader]] = {
    "math": Math,
    "think_math": ThinkMath,
    "dapo_math": DapoMath,
    "code": Code,
    "judge": Judge,
    "episode": EpisodeScore,
    "weighted": Weighted,
    "by_column": ByColumn,
}
_GROUP = "group"  # Its arguments name the user's function of a whole group.


def user_files(config: RewardConfig) -> set[Path]:
    """The files of the user's functions in a reward, at any depth. Raises UserError for a bad name or entry."""
    return {file for _, function in _user_functions(config) if (file := file_of(function.name))}


class Builder:
    """Starts each different reward of a tree once, however often it is named.

    `other_files` are those of the run's other rewards, which may share state with these.
    """

    def __init__(self, root: RewardConfig, run: RunOnLoop, other_files: Collection[Path]) -> None:
        self.built: list[tuple[RewardConfig, Grader]] = []  # for the caller to close, after an error too
        self._functions = list(_user_functions(root))
        self._run = run
        self._other_files = other_files

    def build(self, config: RewardConfig) -> Grader:
        for other, grader in self.built:
            if is_same_reward(config, other):
                return grader
        function = _function_of(config)
        grader = self._start_function(config, function) if function else self._make_built_in(config)
        self.built.append((config, grader))
        self._run(grader.start())
        return grader

    def _start_function(self, config: RewardConfig, function: RewardConfig) -> Grader:
        others = [file_of(each.name) for other, each in self._functions if not is_same_reward(config, other)]
        runner = start_user_reward(function, self._run, [*self._other_files, *filter(None, others)])
        return Function(function, runner) if function is config else GroupFunction(function, runner)

    def _make_built_in(self, config: RewardConfig) -> Grader:
        kind = _kind_of(config)
        inner = {}
        for place, reward in kind.inner_rewards(config).items():
            with naming(place):
                inner[place] = self.build(reward)
        grader = kind(config, inner)
        for each in inner.values():
            grader.needs_group |= each.needs_group
            grader.uses_episode_score |= each.uses_episode_score
            grader.checks_rows |= each.checks_rows
        return grader


def _user_functions(config: RewardConfig) -> Iterator[tuple[RewardConfig, RewardConfig]]:
    """Yields each reward of the tree that runs a function of the user's, with that function's own settings."""
    if function := _function_of(config):
        yield config, function
        return
    for place, reward in _kind_of(config).inner_rewards(config).items():
        with naming(place):
            yield from _user_functions(reward)


def _function_of(config: RewardConfig) -> RewardConfig | None:
    if is_user_function(config.name):
        return config
    if config.name != _GROUP:
        return None
    function = read_entry(config.args, config, _GROUP)
    if not is_user_function(function.name):
        raise UserError(f"The reward `group` needs your function of a list of responses; got `{function.name}`.")
    return function


def _kind_of(config: RewardConfig) -> type[Grader]:
    name = function_name(config.name)
    if name not in BUILT_IN:
        raise UserError(f"Unknown reward `{name}`. Use {', '.join([*BUILT_IN, _GROUP])} or file.py:function.")
    return BUILT_IN[name]


def is_same_reward(one: RewardConfig, other: RewardConfig) -> bool:
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError, TypeError):  # An argument is an array, which is neither equal nor unequal.
        return False

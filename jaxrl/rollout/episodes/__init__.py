"""Episodes: async functions from a sampler and a problem to a trajectory.

Each built-in one is a file in this folder, with its function and an `EpisodeKind` that declares what it needs of a
run. To add one, write its file and list its kind in `BUILT_IN`. Loading a config imports them all, so none imports JAX.
"""

from collections.abc import Iterator

from jaxrl.config import Config
from jaxrl.config.tasks import held_out_configs, task_configs
from jaxrl.config.values import is_user_function
from jaxrl.errors import UserError
from jaxrl.rollout.episodes.calculator import Calculator
from jaxrl.rollout.episodes.delethink import Delethink
from jaxrl.rollout.episodes.environment import Environment
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.episodes.single_turn import SingleTurn
from jaxrl.rollout.episodes.tools import Tools
from jaxrl.rollout.episodes.user import UserEpisode

BUILT_IN: dict[str, type[EpisodeKind]] = {
    "single_turn": SingleTurn,
    "delethink": Delethink,
    "calculator": Calculator,
    "environment": Environment,
    "tools": Tools,
}


def episode_kind(config: Config) -> EpisodeKind:
    """Returns the kind of episode that `rollout.episode` names or holds."""
    name = config.rollout.episode
    if is_user_function(name):
        return UserEpisode(config)
    if name not in BUILT_IN:
        raise UserError(f"rollout.episode must be {', '.join(BUILT_IN)} or file.py:function; got {name!r}.")
    return BUILT_IN[str(name)](config)


def episode_kinds(config: Config, *, evaluating: bool = False) -> list[EpisodeKind]:
    """Returns that of each task, and with `evaluating` also that of each held-out set."""
    held_out = held_out_configs(config).values() if evaluating else ()
    return [episode_kind(own) for own in (*task_configs(config).values(), *held_out)]


def unused_kinds(config: Config) -> Iterator[tuple[str, EpisodeKind]]:
    """Yields the name and the kind of each built-in episode that the run does not use."""
    used = {type(kind) for kind in episode_kinds(config, evaluating=True)}
    for name, kind in BUILT_IN.items():
        if kind not in used:
            yield name, kind(config)

"""What an episode declares about itself, so that no other file needs to know its name."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import ClassVar, TypeVar

from jaxrl.config import Config
from jaxrl.config.values import function_name
from jaxrl.data.types import ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.types import Episode, Limits

Result = TypeVar("Result")


class EpisodeKind(ABC):
    """An episode's function, limits, checks and warnings under one config. The checks raise `UserError`."""

    # Prefixes of the settings that only this episode reads. A run that sets one for another episode gets a warning.
    own_settings: ClassVar[tuple[str, ...]] = ()
    # Whether `jaxrl plan` may suggest a lower `max_new_tokens` with no other change.
    can_be_shortened: ClassVar[bool] = True
    # Whether every trajectory comes with its score, so that the data needs no label.
    returns_reward: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def load(self, *, evaluating: bool = False) -> Episode:
        """Returns the episode's function, with its settings bound."""

    @abstractmethod
    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        """Bounds the sequences for problems of up to `prompt` tokens. `evaluating` covers evaluation and training."""

    def response_budget(self) -> int:
        """The most response tokens that a training trajectory can have, whatever its prompt."""
        return self.limits(0).budget

    def length_setting(self) -> str:
        """The setting to raise when responses are cut off, as `key=value`."""
        return f"rollout.max_new_tokens={self.config.rollout.max_new_tokens}"

    def tool_schemas(self) -> list[ToolSchema]:
        """The tools that this episode can run. A prompt offers those that its row chooses, or else all."""
        return []

    def check_settings(self) -> None:
        """Refuses settings that this episode cannot work with. It runs when the config is loaded."""
        return

    def check_unused(self) -> None:
        """Refuses settings that need this episode. It runs when a config with another episode is loaded."""
        return

    def check_prompts(self, longest: int) -> None:
        """Refuses data whose `longest` prompt leaves the episode no room."""
        return

    def check_chat(self, chat: Chat) -> None:
        """Refuses a chat template that cannot show the episode's turns."""
        return

    def prompt_warnings(self, example: str) -> Iterator[str]:
        """Yields warnings about a rendered prompt."""
        yield from ()

    def max_new_tokens(self, *, evaluating: bool) -> int:
        """Training's limit on a response, or with `evaluating` the larger of training's and evaluation's."""
        training = self.config.rollout.max_new_tokens
        return max(training, self.config.eval.max_new_tokens or 0) if evaluating else training

    def refuse_arguments(self) -> None:
        """Refuses any `rollout.episode_args`. An episode that takes none calls this."""
        rollout = self.config.rollout
        if rollout.episode_args:
            raise UserError(f"The episode `{rollout.episode}` takes no rollout.episode_args.")

    def bind_arguments(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Binds `rollout.episode_args` to `function`, and refuses them if they do not fit it."""
        rollout = self.config.rollout
        _check_signature(function, function_name(rollout.episode), rollout.episode_args)
        return partial(function, **rollout.episode_args)


def _check_signature(function: Callable[..., object], name: str, args: Mapping[str, object]) -> None:
    try:
        inspect.signature(function).bind(None, None, **args)
    except (TypeError, ValueError) as error:
        cause = error.__cause__ or error  # A partial whose own arguments do not fit would be named with its address.
        raise UserError(
            f"Cannot call {name} with a sampler, a problem and rollout.episode_args={args}: {cause}."
        ) from None

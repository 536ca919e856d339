"""What a sampler takes and gives."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class EpisodeFailed(Exception):
    """An episode gave no trajectory. Its group is dropped, and the run goes on."""


class SamplerFailed(Exception):
    """The sampler itself cannot go on. The run ends, and no episode is to blame."""


@dataclass(frozen=True)
class Sampling:
    """The settings of one request."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for all
    stop: tuple[str, ...] = ()  # the token that completes one of these is the response's last


@dataclass(frozen=True)
class Reply:
    """The tokens of a response that an episode gave between two of the model's turns."""

    start: int
    end: int
    after_stop_token: bool  # one ended the turn before it
    after_whole_turn: bool  # that turn was not cut off
    messages: tuple[dict[str, Any], ...] = ()  # that the tokens were rendered from, if any


@dataclass(frozen=True)
class Sequence:
    """A prompt and its continuation."""

    prompt: np.ndarray
    response: np.ndarray  # with the stop token, if there was one
    logprobs: np.ndarray  # the sampler's: after temperature, before top-p and top-k
    loss_mask: np.ndarray  # which response tokens are trained on
    versions: np.ndarray  # the step whose weights sampled each response token
    finish_reason: str  # "stop" or "length"; inside a server, "abort" too
    routes: np.ndarray | None = None  # the experts of each token: [prompt + response - 1, layers, top_k]
    temperatures: np.ndarray | None = None  # of each response token, if any differs from the run's
    stop_string: str | None = None  # the one that ended the response, if any did
    budget_spent: bool = False  # its episode asked for another turn, and there was no room
    prompt_messages: tuple[dict[str, Any], ...] = ()  # of a harness's request, which `prompt` was rendered from
    turn_numbers: tuple[int, ...] = ()  # of its turns, among all that its harness was answered
    rewards: np.ndarray | None = None  # paid at each response token, where a critic learns from each turn's reward
    replies: tuple[Reply, ...] = ()

    @property
    def written(self) -> np.ndarray:
        """Which response tokens the model wrote: those in the loss, and those that it chose greedily."""
        if self.temperatures is None:
            return self.loss_mask
        greedy = self.temperatures == 0
        for reply in self.replies:  # These have the run's temperature, which may be 0 too.
            greedy[reply.start : reply.end] = False
        return self.loss_mask | greedy

    @property
    def ends_with_stop_token(self) -> bool:
        """Whether a stop token ended the response. Such a token is not part of its text, as a stop string is."""
        return self.finish_reason == "stop" and self.stop_string is None


class Sampler(Protocol):
    """Continues token ids with a version of the policy's weights. `jaxrl.trainer.engines` starts each kind."""

    async def publish(self, version: int) -> None:
        """Starts to hand over the trainer's present weights, which are those after step `version`."""

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        """Continues `prompt`. `key` is (seed, step, draw, sample, turn): it names the request and its group."""

    async def ready(self, version: int) -> None:
        """Returns once later requests are sure to be served by a published `version`, or a newer one."""
        return

    async def release(self) -> None:
        """Frees the memory that it shares with the trainer, until the next `publish`."""
        return

    def take_metrics(self) -> dict[str, float | None]:
        """Returns the sampler's own metrics for the step's line."""
        return {}

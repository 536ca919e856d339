"""The sampler as one episode sees it. docs/episodes.md describes it for users."""

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.data.text import text_of
from jaxrl.data.types import Message
from jaxrl.rollout.chat import Chat
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling, Sequence

Stop = str | Iterable[str] | None


class Turns:
    """Samples an episode's turns. It numbers the requests, so that each has its own random numbers.

    Each request may have its own `max_new_tokens`, within the run's; its own `temperature`; and strings that `stop` it.
    Once its with-block has ended, it takes no more requests.
    """

    def __init__(self, sampler: Sampler, sampling: Sampling, key: tuple[int, ...], chat: Chat) -> None:
        self.tokenizer = chat.tokenizer
        self.max_new_tokens = sampling.max_new_tokens
        self._sampler = sampler
        self._sampling = sampling
        self._key = key
        self._chat = chat
        self._turns = itertools.count()
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended = True

    async def generate(
        self,
        prompt: ArrayLike,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        stop: Stop = None,
    ) -> Sequence:
        """Starts a new sequence that continues `prompt`."""
        if self._has_ended:  # The caller is a task or a thread that its episode left behind.
            await asyncio.sleep(0.1)  # or one that keeps trying would take over the event loop
            raise EpisodeFailed("its episode has ended")
        tokens = np.asarray(prompt, np.int32)
        sampling = self._own_sampling(max_new_tokens, temperature, stop)
        if tokens.ndim != 1 or not len(tokens):
            raise ValueError("generate() needs a flat list of token ids")
        sequence = await self._sampler.generate(tokens, sampling, (*self._key, next(self._turns)))
        if sampling.temperature == self._sampling.temperature:
            return sequence
        temperatures = np.full(len(sequence.response), sampling.temperature, np.float32)
        return dataclasses.replace(sequence, temperatures=temperatures)

    async def extend(
        self,
        sequence: Sequence,
        tokens: ArrayLike,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        stop: Stop = None,
    ) -> Sequence:
        """Appends `tokens` outside the loss and samples on. With no room left, `sequence` comes back as cut off."""
        given = np.asarray(tokens, np.int32)
        room = self.max_new_tokens - len(sequence.response) - len(given)
        if room < 1:
            await asyncio.sleep(0)  # or an episode that keeps trying would block all others, and its own time-out
            return dataclasses.replace(sequence, finish_reason="length", stop_string=None, budget_spent=True)
        most = _at_most(max_new_tokens, room)
        context = np.concatenate([sequence.prompt, sequence.response, given])
        return self._joined(sequence, given, await self.generate(context, most, temperature=temperature, stop=stop))

    async def reply(
        self,
        sequence: Sequence,
        text: str,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        stop: Stop = None,
    ) -> Sequence:
        """`extend` with `text` as the user's next message."""
        stop_token = int(sequence.response[-1]) if sequence.ends_with_stop_token else None
        tokens = self._chat.reply_tokens(text, after=stop_token)
        return await self.extend(sequence, tokens, max_new_tokens, temperature=temperature, stop=stop)

    def prompt_tokens(self, messages: list[Message], tools: list[dict] | None = None) -> np.ndarray:
        """A new prompt in the chat template, with the run's system prompt but without `data.prompt_template`."""
        return np.array(self._chat.prompt_tokens(messages, tools), np.int32)

    def tokens_left(self, sequence: Sequence) -> int:
        """What remains of the sequence's budget, for given and sampled tokens together. 0 once it is spent."""
        return 0 if sequence.budget_spent else max(0, self.max_new_tokens - len(sequence.response))

    def last_turn(self, sequence: Sequence) -> str:
        """The text that the model wrote since it was last given any, without its stop token."""
        given = np.flatnonzero(~sequence.loss_mask)
        tokens = sequence.response[given[-1] + 1 if len(given) else 0 :]
        return text_of(self.tokenizer, tokens[:-1] if sequence.ends_with_stop_token else tokens)

    def _own_sampling(self, max_new_tokens: int | None, temperature: float | None, stop: Stop) -> Sampling:
        if temperature is not None and not (isinstance(temperature, SupportsFloat) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be 0 or more; got {temperature!r}")
        return dataclasses.replace(
            self._sampling,
            max_new_tokens=_at_most(max_new_tokens, self.max_new_tokens),
            temperature=self._sampling.temperature if temperature is None else float(temperature),
            stop=_stop_strings(stop),
        )

    def _joined(self, before: Sequence, given: np.ndarray, after: Sequence) -> Sequence:
        """One sequence of `before`, the `given` tokens, and the turn that was sampled after them."""

        def join(first: np.ndarray, filler: ArrayLike, last: np.ndarray) -> np.ndarray:
            parts = [first, np.broadcast_to(filler, len(given)), last]
            return np.concatenate(parts, dtype=first.dtype, casting="unsafe")

        routes = None
        if before.routes is not None and after.routes is not None:
            routes = np.concatenate([before.routes, after.routes[len(before.routes) :]])
        temperatures = None
        if before.temperatures is not None or after.temperatures is not None:
            temperatures = join(self._temperatures(before), self._sampling.temperature, self._temperatures(after))
        return Sequence(
            prompt=before.prompt,
            response=join(before.response, given, after.response),
            logprobs=join(before.logprobs, 0, after.logprobs),
            loss_mask=join(before.loss_mask, False, after.loss_mask),
            versions=join(before.versions, after.versions[0], after.versions),
            finish_reason=after.finish_reason,
            routes=routes,
            temperatures=temperatures,
            stop_string=after.stop_string,
        )

    def _temperatures(self, sequence: Sequence) -> np.ndarray:
        if sequence.temperatures is not None:
            return sequence.temperatures
        return np.full(len(sequence.response), self._sampling.temperature, np.float32)


def _at_most(max_new_tokens: int | None, room: int) -> int:
    if max_new_tokens is None:
        return room
    if not (isinstance(max_new_tokens, SupportsFloat) and max_new_tokens >= 1):
        raise ValueError(f"max_new_tokens must be a number, and at least 1; got {max_new_tokens!r}")
    return int(min(max_new_tokens, room))


def _stop_strings(stop: Stop) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) or not isinstance(stop, Iterable) else tuple(stop)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop takes a string or a list of strings, none of them empty; got {stop!r}")
    return strings

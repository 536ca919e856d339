"""The sampler as one episode sees it. docs/episodes.md describes it for users."""

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.config.values import FunctionSpec
from jaxrl.data.messages import read_message
from jaxrl.data.text import text_of
from jaxrl.data.types import Message, ToolSchema
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.sequences import cut_off, joined
from jaxrl.rollout.tool_formats import ToolCall
from jaxrl.rollout.toolbox import load_tools, run_calls, schemas_of
from jaxrl.rollout.transcript import read_turn, tokens_of_reply
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling, Sequence

if TYPE_CHECKING:
    from jaxrl.rollout.chat_session import ChatSession

Stop = str | Iterable[str] | None
Tools = Iterable[FunctionSpec | ToolSchema]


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
        self.key = key  # the seed, the step, the draw and the sample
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
        tokens = np.asarray(prompt, np.int32)
        sampling = self._own_sampling(max_new_tokens, temperature, stop)
        if tokens.ndim != 1 or not len(tokens):
            raise ValueError("generate() needs a flat list of token ids")
        return await self._sample(tokens, sampling)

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
        return await self._continue(sequence, tokens, [], max_new_tokens, temperature, stop)

    async def reply(
        self,
        sequence: Sequence,
        text: str | Message | Iterable[Message],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        stop: Stop = None,
    ) -> Sequence:
        """`extend` with `text` as the user's next message, or with messages of any role."""
        messages = _read_messages(text)
        tokens = tokens_of_reply(sequence, messages, self._chat)
        return await self._continue(sequence, tokens, messages, max_new_tokens, temperature, stop)

    def prompt_tokens(self, messages: str | Iterable[Message], tools: Tools | None = None) -> np.ndarray:
        """A new prompt in the chat template, with the run's system prompt but without `data.prompt_template`."""
        schemas = schemas_of(tools or ())
        if schemas:
            self._chat.check_tools()
        return np.array(self._chat.prompt_tokens(_read_messages(messages), schemas), np.int32)

    def tool_calls(self, sequence: Sequence, tools: Tools | None = None) -> list[ToolCall]:
        """The calls in the model's last turn. `tools` give their arguments' types, in formats that spell none."""
        self._chat.check_tools()
        return read_turn(sequence, self._chat, tools=schemas_of(tools or ())).calls

    async def run_tools(self, sequence: Sequence, tools: Iterable[FunctionSpec]) -> list[Message]:
        """Runs the calls in the model's last turn, and returns a message for each with its result or its error."""
        loaded = load_tools(tools)
        return await run_calls(self.tool_calls(sequence, [tool.schema for tool in loaded.values()]), loaded)

    def chat(self) -> "ChatSession":
        """An OpenAI-compatible address with a key of its own, for as long as the result is entered."""
        from jaxrl.rollout.chat_session import ChatSession  # Here, so that loading a config does not import aiohttp.

        return ChatSession(self._sample, self._sampling, self._chat)

    def tokens_left(self, sequence: Sequence) -> int:
        """What remains of the sequence's budget, for given and sampled tokens together. 0 once it is spent."""
        return 0 if sequence.budget_spent else max(0, self.max_new_tokens - len(sequence.response))

    def last_turn(self, sequence: Sequence) -> str:
        """The text that the model wrote since it was last given any, without its stop token."""
        given = np.flatnonzero(~sequence.loss_mask)
        tokens = sequence.response[given[-1] + 1 if len(given) else 0 :]
        return text_of(self.tokenizer, tokens[:-1] if sequence.ends_with_stop_token else tokens)

    async def _sample(self, tokens: np.ndarray, sampling: Sampling) -> Sequence:
        if self._has_ended:  # The caller is a task or a thread that its episode left behind.
            await asyncio.sleep(0.1)  # or one that keeps trying would take over the event loop
            raise EpisodeFailed("its episode has ended")
        sequence = await self._sampler.generate(tokens, sampling, (*self.key, next(self._turns)))
        if sampling.temperature == self._sampling.temperature:
            return sequence
        temperatures = np.full(len(sequence.response), sampling.temperature, np.float32)
        return dataclasses.replace(sequence, temperatures=temperatures)

    async def _continue(
        self,
        sequence: Sequence,
        tokens: ArrayLike,
        messages: list[Message],
        max_new_tokens: int | None,
        temperature: float | None,
        stop: Stop,
    ) -> Sequence:
        given = np.asarray(tokens, np.int32)
        room = self.max_new_tokens - len(sequence.response) - len(given)
        if room < 1:
            await asyncio.sleep(0)  # or an episode that keeps trying would block all others, and its own time-out
            return cut_off(sequence)
        most = _at_most(max_new_tokens, room)
        context = np.concatenate([sequence.prompt, sequence.response, given])
        turn = await self.generate(context, most, temperature=temperature, stop=stop)
        return joined(sequence, given, messages, turn, self._sampling.temperature)

    def _own_sampling(self, max_new_tokens: int | None, temperature: float | None, stop: Stop) -> Sampling:
        if temperature is not None and not (isinstance(temperature, SupportsFloat) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be 0 or more; got {temperature!r}")
        return dataclasses.replace(
            self._sampling,
            max_new_tokens=_at_most(max_new_tokens, self.max_new_tokens),
            temperature=self._sampling.temperature if temperature is None else float(temperature),
            stop=_stop_strings(stop),
        )


def _read_messages(given: str | Message | Iterable[Message]) -> list[Message]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages = [given] if isinstance(given, dict) or not isinstance(given, Iterable) else list(given)
    if not messages:
        raise ValueError("the list of messages is empty")
    return [read_message(message) for message in messages]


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

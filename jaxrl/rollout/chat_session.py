"""`sampler.chat()`: an OpenAI-compatible address for one episode, which records what is sampled for it."""

import asyncio
import dataclasses
import functools
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Self

import numpy as np

from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.chat_gateway import gateway
from jaxrl.rollout.chat_requests import (
    completion_of,
    context_exceeded,
    prompt_of,
    read_messages,
    read_tools,
    sampling_for,
)
from jaxrl.rollout.conversation import Conversation
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion
from jaxrl.rollout.sequences import cut_off, joined
from jaxrl.rollout.transcript import tokens_of_reply
from jaxrl.samplers.types import EpisodeFailed, Sampling, Sequence

log = logging.getLogger("jaxrl")

Sample = Callable[[np.ndarray, Sampling], Awaitable[Sequence]]


class ChatSession:
    """Answers requests while it is entered. A request that extends a conversation continues that one's tokens."""

    def __init__(self, sample: Sample, sampling: Sampling, chat: Chat) -> None:
        self._sample = sample
        self._sampling = sampling
        self._chat = chat
        self._longest = chat.renderer.max_prompt_tokens + sampling.max_new_tokens
        self._conversations: list[Conversation] = []  # in the order of their last answers
        self._answers = itertools.count()
        self._requests: set[asyncio.Task] = set()
        self._is_open = False
        self._last_refusal: ApiError | None = None
        self._failure: Exception | None = None  # the sampler's, which a harness must not hide

    async def __aenter__(self) -> Self:
        self._gateway = gateway()
        if self._gateway.deadlock:
            raise self._gateway.deadlock
        self.base_url = self._gateway.base_url
        self.api_key = self._gateway.add(self._answer)
        self._is_open = True
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_open = False
        self._gateway.remove(self.api_key)
        for request in self._requests:
            request.cancel()
        if error and not isinstance(error, Exception):  # such as being cancelled
            return
        if failure := self._gateway.deadlock or self._failure:
            raise failure from None
        if not error and not self._conversations:
            cause = f"the last was refused: {self._last_refusal}" if self._last_refusal else "none reached it"
            raise EpisodeFailed(f"its chat answered no request; {cause}")

    @property
    def sequences(self) -> list[Sequence]:
        """One for each conversation. The last has the latest answer."""
        return [cut_off(each.sequence) if each.is_full else each.sequence for each in self._conversations]

    async def _answer(self, request: ChatRequest) -> Completion:
        task = asyncio.current_task()
        if not self._is_open or task is None:
            raise ApiError("The episode has ended.", code="episode_ended")
        self._requests.add(task)
        try:
            return await self._complete(request)
        except ApiError as error:
            self._last_refusal = error
            raise
        except Exception as error:
            self._failure = error
            raise ApiError(f"The sampler failed: {error}", status=500) from None
        finally:
            self._requests.discard(task)

    async def _complete(self, request: ChatRequest) -> Completion:
        tools = read_tools(request, self._chat)
        conversation = self._extended_by(request)
        start = len(conversation.history) + 1 if conversation else 0
        new = read_messages(request, start)
        if conversation and not all(self._chat.shows_reply(message["role"]) for message in new):
            conversation = None  # The template moves such a message, or refuses it.
            new = read_messages(request)

        if conversation:
            sequence = await self._continue(conversation, new, request)
            self._conversations.remove(conversation)
            earlier = conversation.sequence
        else:
            sequence = await self._start(new, tools, request)
            earlier = dataclasses.replace(sequence, prompt_messages=tuple(new))
        turn_numbers = (*earlier.turn_numbers, next(self._answers))
        sequence = dataclasses.replace(sequence, prompt_messages=earlier.prompt_messages, turn_numbers=turn_numbers)
        completion = completion_of(sequence, self._chat, tools, request)
        self._conversations.append(Conversation(sequence, request.tools, request.messages, completion.message))
        return completion

    def _extended_by(self, request: ChatRequest) -> Conversation | None:
        """The longest conversation that the request extends. Of equals, it is the latest."""
        extended = [
            each
            for each in reversed(self._conversations)
            if not each.is_busy and each.tools == request.tools and each.first_difference(request.messages) is None
        ]
        if self._conversations and not extended:
            self._explain_new_sequence(request)
        return max(extended, key=lambda each: len(each.history), default=None)

    def _explain_new_sequence(self, request: ChatRequest) -> None:
        latest = self._conversations[-1]
        index = latest.first_difference(request.messages)
        if latest.tools != request.tools:
            cause = "its tools differ from the last request's"
        elif index is None:
            cause = "another request is extending the same conversation"
        else:
            cause = "it changes or leaves out an earlier message, or the last answer"
        _log_once(f"A request to sampler.chat() starts another sequence, because {cause}. See rollout.max_sequences.")

    async def _start(self, messages: list[Message], tools: list[ToolSchema], request: ChatRequest) -> Sequence:
        prompt = prompt_of(messages, tools, self._chat)
        return await self._sample(prompt, self._sampling_for(request, len(prompt), len(prompt)))

    async def _continue(self, conversation: Conversation, messages: list[Message], request: ChatRequest) -> Sequence:
        before = conversation.sequence
        try:
            given = np.array(tokens_of_reply(before, messages, self._chat), np.int32)
        except UserError as error:
            raise ApiError(str(error), "messages") from None
        context = np.concatenate([before.prompt, before.response, given])
        try:
            sampling = self._sampling_for(request, len(before.prompt), len(context))
        except ApiError:
            conversation.is_full = True
            raise
        conversation.is_busy = True
        try:
            turn = await self._sample(context, sampling)
        finally:
            conversation.is_busy = False
        return joined(before, given, messages, turn, self._sampling.temperature)

    def _sampling_for(self, request: ChatRequest, prompt: int, context: int) -> Sampling:
        """`prompt` is the length of the conversation's first request, and `context` that of this one."""
        run = self._sampling
        limit = min(prompt + run.max_new_tokens, self._longest)
        if context >= limit:
            setting = "data.max_prompt_tokens" if prompt >= self._longest else "rollout.max_new_tokens"
            raise context_exceeded(limit, context, setting)
        if request.temperature == 0 and run.temperature:
            _log_once("A request to sampler.chat() has temperature 0. Such answers are greedy, and are not trained on.")
        return sampling_for(request, run, limit - context)


@functools.cache
def _log_once(warning: str) -> None:
    log.warning(warning)

"""Answers chat requests from the sampler. Each is rendered whole, and finds its earlier turns in the prefix cache."""

import asyncio
import dataclasses
import json
import secrets
import zlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np

from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.text import text_of
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout import chat_requests
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion
from jaxrl.rollout.endpoint.routes import ShowDraft
from jaxrl.samplers.embedded.sampler import Pending
from jaxrl.samplers.stop_strings import find_stop_string
from jaxrl.samplers.types import Sampling, Sequence
from jaxrl.serving.drafts import GrowingText, draft_of
from jaxrl.serving.service import Service
from jaxrl.trainer.base_model import BaseModel

ShowTokens = Callable[[np.ndarray], Awaitable[None]]
Start = Callable[..., Pending]  # `EmbeddedSampler.start`, with a request's key


class Chats:
    def __init__(self, service: Service, base: BaseModel) -> None:
        rollout = base.config.rollout
        self._service = service
        self._base = base
        self._text_of = partial(text_of, base.tokenizer)
        self._defaults = Sampling(0, rollout.temperature, rollout.top_p, rollout.top_k)
        self._rendering = ThreadPoolExecutor(1, "jaxrl-prompts")  # A long prompt must not hold up the devices.

    @cached_property
    def chat(self) -> Chat:
        """Raises UserError for a model with no chat template, which can still sample for a trainer."""
        data = dataclasses.replace(self._base.config.data, prompt_template="{prompt}")
        return Chat(self._base.tokenizer, PromptRenderer(data, self._base.tokenizer), self._service.spec.vocab)

    async def answer(self, request: ChatRequest, show: ShowDraft | None) -> Completion:
        messages, tools, prompt = await asyncio.wrap_future(self._rendering.submit(self._read, request))
        limit = self._service.spec.longest_sequence
        if len(prompt) >= limit:
            raise chat_requests.context_exceeded(limit, len(prompt), "--context-length")
        sampling = chat_requests.sampling_for(request, self._defaults, limit - len(prompt))
        show_tokens = partial(self._show, show, request, prompt, GrowingText(self._text_of)) if show else None
        key = (_digest(messages, tools), secrets.randbits(63) if request.seed is None else request.seed)
        # The request before it in the conversation went to the data shard that now has its pages.
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        follows = (_digest(messages[: answers[-1]], tools),) if answers else None
        start = partial(self._service.sampler.start, key=key, follows=follows)
        sequence = await self._sample(start, prompt, sampling, show_tokens)
        return chat_requests.completion_of(sequence, self.chat, tools, request)

    def _read(self, request: ChatRequest) -> tuple[list[Message], list[ToolSchema], np.ndarray]:
        try:
            chat = self.chat
        except UserError as error:
            raise ApiError(f"This server cannot chat. {error}") from None
        tools = chat_requests.read_tools(request, chat)
        messages = chat_requests.read_messages(request)
        return messages, tools, chat_requests.prompt_of(messages, tools, chat)

    async def _show(
        self, show: ShowDraft, request: ChatRequest, prompt: np.ndarray, so_far: GrowingText, tokens: np.ndarray
    ) -> None:
        so_far.extend(tokens)
        await show(draft_of(so_far.text, prompt, request, self.chat))

    async def _sample(self, start: Start, prompt: np.ndarray, sampling: Sampling, show: ShowTokens | None) -> Sequence:
        """Samples a whole response. If new weights interrupt it, it carries on under them."""
        response = np.zeros(0, np.int32)
        while True:
            checked = len(response)
            rest = dataclasses.replace(sampling, max_new_tokens=sampling.max_new_tokens - checked)
            piece = await self._sample_piece(start, np.concatenate([prompt, response]), rest, show)
            response = np.concatenate([response, piece.response])
            # Only the text matters to a chat, so the other arrays stay those of the last piece.
            whole = dataclasses.replace(piece, prompt=prompt, response=response)
            if checked and (found := find_stop_string(response, sampling.stop, self._text_of, checked)):
                cut = response[: found.tokens]  # The string may have begun in the piece before.
                return dataclasses.replace(whole, response=cut, finish_reason="stop", stop_string=found.string)
            if piece.finish_reason != "abort":
                return whole

    async def _sample_piece(
        self, start: Start, prompt: np.ndarray, sampling: Sampling, show: ShowTokens | None
    ) -> Sequence:
        bursts: asyncio.Queue[np.ndarray | None] = asyncio.Queue()
        await self._service.until_ready()
        pending = start(prompt, sampling, on_tokens=bursts.put_nowait if show else None)
        pending.result.add_done_callback(lambda _: bursts.put_nowait(None))
        try:
            while show and (tokens := await bursts.get()) is not None:
                await show(tokens)
            return await self._service.result_of(pending)
        finally:
            pending.result.cancel()  # if the client has left


def _digest(messages: list[Message], tools: list[ToolSchema]) -> int:
    return zlib.crc32(json.dumps([tools, messages]).encode())

"""Between OpenAI's chat requests and the sampler's tokens, for an episode's chat and for `jaxrl serve` alike."""

import dataclasses

import numpy as np

from jaxrl.data.messages import read_schemas
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.conversation import read_sent
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion
from jaxrl.rollout.transcript import read_turn
from jaxrl.samplers.types import Sampling, Sequence


def read_tools(request: ChatRequest, chat: Chat) -> list[ToolSchema]:
    try:
        if request.tools:
            chat.check_tools()
        return read_schemas(request.tools)
    except (ValueError, UserError) as error:
        raise ApiError(str(error), "tools") from None


def read_messages(request: ChatRequest, start: int = 0) -> list[Message]:
    """The request's messages from `start` on, checked."""
    messages = [read_sent(message, index) for index, message in enumerate(request.messages[start:], start)]
    if messages[-1]["role"] == "assistant":
        raise ApiError("The last message cannot be the assistant's. data.prefill starts every answer.", "messages")
    return messages


def prompt_of(messages: list[Message], tools: list[ToolSchema], chat: Chat) -> np.ndarray:
    try:
        return np.array(chat.prompt_tokens(messages, tools), np.int32)
    except UserError as error:
        raise ApiError(str(error), "messages") from None


def context_exceeded(limit: int, context: int, setting: str) -> ApiError:
    # Harnesses look for OpenAI's first words, or for its code.
    return ApiError(
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
        f"{context} tokens. Shorten them, or raise {setting}.",
        "messages",
        "context_length_exceeded",
    )


def sampling_for(request: ChatRequest, defaults: Sampling, room: int) -> Sampling:
    """What the request asks for, in at most `room` new tokens."""
    return dataclasses.replace(
        defaults,
        max_new_tokens=min(room, request.max_tokens or room),
        temperature=defaults.temperature if request.temperature is None else float(request.temperature),
        top_p=defaults.top_p if request.top_p is None else float(request.top_p),
        stop=request.stop,
    )


def completion_of(sequence: Sequence, chat: Chat, tools: list[ToolSchema], request: ChatRequest) -> Completion:
    """The sequence's last turn, as the answer to `request`."""
    turn = read_turn(sequence, chat, tools=tools, calls=request.most_calls != 0, keep_stop_string=False)
    message = dataclasses.replace(turn, calls=turn.calls[: request.most_calls]).message()
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    given = sequence.replies[-1].end if sequence.replies else 0
    finish_reason = "tool_calls" if "tool_calls" in message else sequence.finish_reason
    return Completion(message, finish_reason, len(sequence.prompt) + given, len(sequence.response) - given)

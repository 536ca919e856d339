"""Reads a request for a chat completion, and writes the answer, its stream and its errors."""

import math
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrl.data.types import Message

Json = dict[str, Any]

_HONOURED = {"model", "messages", "tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options", "stop"}
_HONOURED |= {"max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"}
# These do not change what a model may answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_IGNORED |= {"prompt_cache_retention"}
# These are taken only at the value that asks for nothing.
_NEUTRAL: Json = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
}
# They are searched for after every burst, while the devices wait.
_MOST_STOP_STRINGS = 64
_LONGEST_STOP_STRING = 1024


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[Any]  # as they were sent, so that a backend need read only those that are new to it
    tools: list[Any]  # likewise
    most_calls: int | None  # that the answer may have
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: tuple[str, ...]
    seed: int | None  # An episode ignores it: a harness's one seed would make all of a group's samples the same.
    stream: bool
    stream_usage: bool


class Draft(NamedTuple):
    """The start of an answer that is still being sampled. The completion begins with the same."""

    reasoning_content: str = ""
    content: str = ""


@dataclass(frozen=True)
class Completion:
    message: Message
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    completion_tokens: int


def read_request(body: object) -> ChatRequest:
    """Refuses, by name, any parameter that cannot be honoured."""
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    given = {name: value for name, value in body.items() if value is not None}
    for name, value in given.items():
        if name not in _HONOURED and name not in _IGNORED and value != _NEUTRAL.get(name):
            what = f"`{name}` other than {_NEUTRAL[name]}" if name in _NEUTRAL else f"the parameter `{name:.80}`"
            raise ApiError(f"jaxrl does not support {what}.", name, "unsupported_parameter")
    tool_choice = given.get("tool_choice", "auto")
    if tool_choice not in ("auto", "none"):
        message = "jaxrl cannot force a tool call: `tool_choice` must be `auto` or `none`."
        raise ApiError(message, "tool_choice", "unsupported_value")
    messages = _typed(given, "messages", list, [])
    if not messages:
        raise ApiError("`messages` must have at least one message.", "messages")
    tools = _typed(given, "tools", list, [])
    most_calls = None if _typed(given, "parallel_tool_calls", bool, True) else 1
    length_name = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
    max_tokens = _number(given, length_name, "at least 1", 1, math.inf)
    return ChatRequest(
        model=_typed(given, "model", str, ""),
        messages=messages,
        tools=tools,
        most_calls=most_calls if tools and tool_choice == "auto" else 0,
        max_tokens=None if max_tokens is None else int(max_tokens),
        temperature=_number(given, "temperature", "from 0 to 2", 0, 2),
        top_p=_number(given, "top_p", "above 0 and at most 1", math.ulp(0), 1),
        stop=_stop_strings(given.get("stop", [])),
        seed=_typed(given, "seed", int, 0) if "seed" in given else None,
        stream=_typed(given, "stream", bool, False),
        stream_usage=bool(_typed(given, "stream_options", dict, {}).get("include_usage")),
    )


def completion_body(completion: Completion, model: str) -> Json:
    choice = {"index": 0, "message": _sent(completion), "logprobs": None, "finish_reason": completion.finish_reason}
    return _head("chat.completion", model) | {"choices": [choice], "usage": _usage(completion)}


class Chunks:
    """Turns an answer's drafts, and then its completion, into the chunks of one stream."""

    def __init__(self, model: str, *, with_usage: bool) -> None:
        self._head = _head("chat.completion.chunk", model)
        self._with_usage = with_usage
        self._sent: Draft | None = None

    def of_draft(self, draft: Draft) -> Iterator[Json]:
        if self._sent is None:
            yield self._chunk({"role": "assistant", "content": ""})
        for key, text, sent in zip(Draft._fields, draft, self._sent or Draft(), strict=True):
            if len(text) > len(sent):
                yield self._chunk({key: text[len(sent) :]})
        self._sent = draft

    def of_completion(self, completion: Completion) -> Iterator[Json]:
        message = completion.message
        yield from self.of_draft(Draft(message.get("reasoning_content", ""), message["content"]))
        for index, call in enumerate(message.get("tool_calls", [])):
            yield self._chunk({"tool_calls": [call | {"index": index}]})
        yield self._chunk({}, completion.finish_reason)
        if self._with_usage:
            yield self._head | {"choices": [], "usage": _usage(completion)}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]}


def model_body(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "jaxrl"}


def _head(kind: str, model: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _sent(completion: Completion) -> Message:
    message = completion.message
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _usage(completion: Completion) -> Json:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
    }


def _typed(given: Json, name: str, kind: type, default: Any) -> Any:
    value = given.get(name, default)
    if not isinstance(value, kind):
        raise ApiError(f"`{name}` must be a {kind.__name__}; got {value!r:.80}.", name, "invalid_type")
    return value


def _number(given: Json, name: str, wanted: str, low: float, high: float) -> float | None:
    value = given.get(name)
    if value is not None and not (type(value) in (int, float) and low <= value <= high and value != math.inf):
        raise ApiError(f"`{name}` must be a number, {wanted}; got {value!r:.80}.", name, "invalid_value")
    return value


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise ApiError(f"`stop` takes a string or a list of strings, none of them empty; got {stop!r:.80}.", "stop")
    if len(strings) > _MOST_STOP_STRINGS or any(len(string) > _LONGEST_STOP_STRING for string in strings):
        raise ApiError(f"`stop` takes up to {_MOST_STOP_STRINGS} strings of {_LONGEST_STOP_STRING} characters.", "stop")
    if re.search("[\ud800-\udfff]", "".join(strings)):
        raise ApiError("`stop` has half of a character.", "stop")
    return tuple(strings)

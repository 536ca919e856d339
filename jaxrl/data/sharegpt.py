"""ShareGPT's turns, `{"from": "human", "value": "Hi"}`, as messages with OpenAI's roles."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxrl.data.types import Message

_CALL = "function_call"
_SPEAKERS_OF_ROLES = {
    "system": ("system",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "chatgpt", "bard", "bing", "model"),
    "tool": ("observation", "tool", "function", "function_response", "tool_response"),
    _CALL: ("function_call", "tool_call"),
}
ROLES = {speaker: role for role, speakers in _SPEAKERS_OF_ROLES.items() for speaker in speakers}
# Hermes's data sets have the tags that the chat template adds.
_TAGGED_RESULT = re.compile(r"\s*<tool_response>(.*?)(?:</tool_response>|\Z)\s*", re.DOTALL)


def is_sharegpt(turn: object) -> bool:
    """Whether the turn has ShareGPT's keys, or OpenAI's keys with a role that only ShareGPT has."""
    if not isinstance(turn, Mapping):
        return False
    if "role" not in turn:
        return "from" in turn
    return turn["role"] in ("human", "gpt", *_SPEAKERS_OF_ROLES[_CALL])


def from_sharegpt(turns: Iterable[object]) -> list[Message]:
    """Calls join the assistant's turn that comes just before them. Raises ValueError for a turn that is not valid."""
    messages: list[Message] = []
    for turn in turns:
        for message in _messages_of(turn):
            last: Message = messages[-1] if messages else {"role": ""}
            if last["role"] == "assistant" and "tool_calls" in message and not message["content"]:
                last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
            else:
                messages.append(message)
    return messages


def _messages_of(turn: object) -> Iterator[Message]:
    match turn:
        case {"from": str(speaker), "value": content, **others} | {"role": str(speaker), "content": content, **others}:
            role = ROLES.get(speaker.strip().lower())
        case {"from": str(speaker), "tool_calls": calls, **rest} | {"role": str(speaker), "tool_calls": calls, **rest}:
            yield from _messages_of({**rest, "from": speaker, "value": "", "tool_calls": calls})
            return
        case _:
            raise ValueError(f"a ShareGPT turn needs `from` and `value`; got {turn!r:.80}")
    message: dict[Any, Any] = {**others, "role": role, "content": content}
    if role is None:
        raise ValueError(f"a turn is from `{speaker:.40}`, which is none of {', '.join(ROLES)}")
    if role == _CALL:
        yield message | _calling(content)
    elif role == "tool":
        yield from (message | {"content": result} for result in _results(content))
    else:
        yield message


def _calling(value: object) -> Message:
    """A turn that holds a call or a list of them, as JSON that may follow some thinking."""
    thinking = ""
    if isinstance(value, str):
        if value.lstrip().startswith("<think>"):
            thought, end, value = value.partition("</think>")
            thinking = thought + end
        try:
            value = json.loads(value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        except (ValueError, RecursionError):
            raise ValueError(f"a `{_CALL}` turn must hold JSON; got {value!r:.80}") from None
    return {"role": "assistant", "content": thinking, "tool_calls": value if isinstance(value, list) else [value]}


def _results(value: object) -> list[str]:
    if not isinstance(value, str):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    if value.lstrip().startswith("<tool_response>") and not _TAGGED_RESULT.sub("", value):
        return [result.strip() for result in _TAGGED_RESULT.findall(value)]
    return [value]

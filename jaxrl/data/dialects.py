"""Gives tools and calls to a chat template in the form that it takes. Published templates agree on none."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any

from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError

log = logging.getLogger("jaxrl")

Call = dict[str, Any]  # in OpenAI's form, with `arguments` as a dict
Change = Callable[[list[Message]], list[Message]]
# Renders messages with these arguments of the template's, or raises UserError.
Render = Callable[[list[Message], dict[str, Any]], str]

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "jaxrl_probe", "description": "A probe.", "parameters": _PARAMETERS},
}
_QUESTION = {"role": "user", "content": "?"}
_DEEPSEEK_CALL = re.compile(
    "<\uff5ctool\u2581calls\u2581begin\uff5c>.*<\uff5ctool\u2581call\u2581end\uff5c>", re.DOTALL
)
_DEEPSEEK_CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"


class Dialect:
    """Finds out what a template needs by rendering probes, when a conversation first has tools or calls."""

    def __init__(self, render: Render, source: str, is_token: Callable[[str], bool]) -> None:
        self._render = render
        self._source = source
        self._is_token = is_token
        self._has_warned = False

    def adapt(self, messages: list[Message], tools: list[ToolSchema] | None) -> tuple[list[Message], dict[str, Any]]:
        """Returns the messages, and the template's arguments for the tools."""
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = _changed(messages, self._changes)
        if not tools:
            return messages, {}
        if self._example_call:
            messages = _with_system_text(messages, _describe_tools(tools, self._example_call))
        return messages, self._tool_arguments(tools)

    def _tool_arguments(self, tools: list[ToolSchema]) -> dict[str, Any]:
        if "xml_tools" in self._source:  # SmolLM3's name for them
            return {"xml_tools": [tool["function"] for tool in tools]}
        if "<|channel|>" in self._source:  # gpt-oss's template joins each description to a string.
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        return {"tools": tools}

    @cached_property
    def _changes(self) -> list[Change]:
        """The fewest changes with which the template writes every call."""
        numbered = partial(_with_ids, id_of=_kimi_id if "<|tool_call_argument_begin|>" in self._source else _own_id)
        choices: list[list[Change]] = [
            [numbered],
            [numbered, _with_short_ids],  # Mistral
            [numbered, _with_arguments_as_text],  # DeepSeek-V3
        ]
        if "<tool_call>" in self._source:
            choices.append([numbered, _with_calls_in_content])  # SmolLM3
        changes = next((each for each in choices if "jaxrl-first" in self._written(each, "jaxrl-first")), None)
        if changes is None:
            return [numbered, self._warning_of_calls]
        two_calls = self._written(changes, "jaxrl-first", "jaxrl-second")
        if "jaxrl-first" in two_calls and "jaxrl-second" not in two_calls:  # gpt-oss
            return [*changes, _with_one_call_each]
        return changes

    @cached_property
    def _example_call(self) -> str:
        """A call as the template writes it, if the tools are to be described in the system message.

        DeepSeek-V3's templates leave that to the caller. The distilled models share them, but have no such tokens.
        """
        if not self._is_token(_DEEPSEEK_CALLS_END) or "jaxrl_probe" in self._probe([_QUESTION]):
            return ""
        call = _DEEPSEEK_CALL.search(self._written(self._changes, "VALUE"))
        return call[0].replace("jaxrl_probe", "NAME").replace("key", "PARAMETER") + _DEEPSEEK_CALLS_END if call else ""

    def _warning_of_calls(self, messages: list[Message]) -> list[Message]:
        names = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        if names - {"jaxrl_probe"} and not self._has_warned:
            self._has_warned = True
            log.warning("A conversation has tool calls, but the chat template writes none. Set data.chat_template.")
        return messages

    def _written(self, changes: list[Change], *values: str) -> str:
        """The template's text for a turn with a call for each of `values`."""
        calls = [{"type": "function", "function": {"name": "jaxrl_probe", "arguments": {"key": v}}} for v in values]
        return self._probe(_changed([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], changes))

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self._render(messages, self._tool_arguments([PROBE_TOOL]))
        except UserError:
            return ""


def _changed(messages: list[Message], changes: list[Change]) -> list[Message]:
    for change in changes:
        messages = change(messages)
    return messages


def _with_ids(messages: list[Message], id_of: Callable[[Call, int], str]) -> list[Message]:
    """Gives each call an id, and each result that of its call. Results that name no call answer them in order."""
    numbers = count()
    unanswered: list[tuple[str | None, str]] = []  # the old id and the new
    changed = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call.get("id"), id_of(call, next(numbers))) for call in calls]
            with_ids = [call | {"id": new} for call, (_, new) in zip(calls, unanswered, strict=True)]
            message = message | {"tool_calls": with_ids}
        elif message["role"] == "tool" and unanswered:
            old_ids = [old for old, _ in unanswered]
            index = old_ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in old_ids else 0
            message = message | {"tool_call_id": unanswered.pop(index)[1]}
        changed.append(message)
    return changed


def _own_id(call: Call, number: int) -> str:
    return call.get("id") or f"call_{number}"


def _kimi_id(call: Call, number: int) -> str:
    """Kimi's calls name their function only in their id."""
    return f"functions.{call['function']['name']}:{number}"


def _with_short_ids(messages: list[Message]) -> list[Message]:
    def short(call_id: object) -> str:
        text = str(call_id)
        return text if len(text) == 9 and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    return [
        message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message
        for message in _with_each_call(messages, lambda call: call | {"id": short(call["id"])})
    ]


def _with_arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Call) -> Call:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _as_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return _with_each_call(messages, as_text)


def _with_calls_in_content(messages: list[Message]) -> list[Message]:
    def in_content(message: Message) -> Message:
        calls = [f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [in_content(message) if "tool_calls" in message else message for message in messages]


def _with_one_call_each(messages: list[Message]) -> list[Message]:
    """Splits a turn of several calls into turns of one, each followed by its result."""
    later: dict[str, Call] = {}  # by id, until their results come
    changed: list[Message] = []

    def turns_of(*ids: str) -> Iterator[Message]:
        return ({"role": "assistant", "content": "", "tool_calls": [later.pop(each)]} for each in ids if each in later)

    for message in messages:
        changed += turns_of(message.get("tool_call_id", "")) if message["role"] == "tool" else turns_of(*later)
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            later.update((call["id"], call) for call in others)
            # Such a turn has room for one text, which the template writes as thinking.
            thinking = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")
            text = "\n\n".join(filter(None, [thinking, message["content"]]))
            message = {"role": "assistant", "content": text, "tool_calls": [first]}
        changed.append(message)
    return [*changed, *turns_of(*later)]


def _with_each_call(messages: list[Message], change: Callable[[Call], Call]) -> list[Message]:
    return [
        message | {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    return [{"role": "system", "content": text}, *messages]


def _describe_tools(tools: list[ToolSchema], example_call: str) -> str:
    sections = [
        f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
        f"Parameters: {_as_json(function.get('parameters', {}))}"
        for function in (tool["function"] for tool in tools)
    ]
    return "\n\n".join(["## Tools", *sections, f"Call a tool in exactly this form, with valid JSON:\n{example_call}\n"])


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

"""Messages and tool schemas in OpenAI's form, from the forms that data sets and clients hold them in.

The readers raise ValueError, to which the caller adds the row or the request.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.data.types import Message, ToolSchema


def read_message(value: object) -> Message:
    """A copy with `content` as text, each call's `arguments` as JSON text, and no key whose value is null."""
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise ValueError(f"a message needs `role` and `content` as text; got {value!r:.80}")
    # Arrow fills in a null for each key that only other messages have.
    message = {key: item for key, item in value.items() if item is not None}
    message["role"] = value["role"].strip().lower()
    calls = _from_json(message.pop("tool_calls", None) or [])
    if not isinstance(calls, list):
        raise ValueError(f"`tool_calls` must be a list; got {calls!r:.80}")
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    may_be_null = message["role"] in ("assistant", "tool")
    message["content"] = _text_of_content(message.get("content", "" if may_be_null else None))
    return message


def read_schemas(value: object) -> list[ToolSchema]:
    """Each tool as `{"type": "function", "function": {"name": ...}}`. The list and its parts may be JSON text."""
    tools = _from_json(value)
    if not isinstance(tools, list):
        raise ValueError(f"`tools` must be a list of function schemas; got {value!r:.80}")
    schemas = [_read_schema(_from_json(tool)) for tool in tools]
    names = [tool_name(schema) for schema in schemas]
    if len(set(names)) < len(names):
        raise ValueError(f"two tools are named `{max(names, key=names.count)}`")
    return schemas


def tool_name(schema: ToolSchema) -> str:
    return schema["function"]["name"]


def for_template(messages: Iterable[Message]) -> list[Message]:
    """The messages with each call's `arguments` as a dict, which is what chat templates take."""

    def with_dict(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": _from_json(call["function"]["arguments"] or "{}")}}

    return [
        message | {"tool_calls": [with_dict(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _text_of_content(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"a message needs `role` and `content` as text; its content is {content!r:.80}")
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f"a message can have only parts of text; got {part!r:.80}")
    return "".join(texts)


def _read_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = function.get("arguments") or {}
        case _:
            raise ValueError(f"a tool call needs a function with a `name`; got {call!r:.80}")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    read = {"id": call["id"]} if isinstance(call, Mapping) and call.get("id") else {}
    return read | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _read_schema(tool: Any) -> ToolSchema:
    match tool:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            read = {key: item for key, item in function.items() if key != "type" and item is not None}
        case _:
            raise ValueError(f"a tool must be a function's schema, with its `name`; got {tool!r:.80}")
    if "parameters" in read:
        read["parameters"] = _from_json(read["parameters"])
        if not isinstance(read["parameters"], dict):
            raise ValueError(f"the `parameters` of the tool `{read['name']}` must be a JSON schema")
    return {"type": "function", "function": read}


def _from_json(value: object) -> object:
    """The list or dict that `value` spells, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value

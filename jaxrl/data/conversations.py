"""Reads a row's conversation, in any of the forms that data sets hold one in, as messages in OpenAI's form."""

import json
import re
from collections.abc import Mapping

from jaxrl.data.cells import as_text
from jaxrl.data.columns import lookup, read_cell
from jaxrl.data.messages import read_message
from jaxrl.data.row_tools import without_nulls
from jaxrl.data.sharegpt import ROLES, from_sharegpt, is_sharegpt
from jaxrl.data.types import Message, Row
from jaxrl.errors import UserError

_MAY_BE_JSON = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")
_STARTS_AS_MESSAGES = re.compile(
    rf"""\s*\[\s*\{{\s*["'](?:(?:role|content)["']\s*:|from["']\s*:\s*["'](?:{"|".join(ROLES)})["'])"""
)
_PART_TYPES = ("text", "input_text", "image", "image_url", "input_image", "audio", "input_audio", "video", "file")
_WRAPPERS = ("messages", "conversations")


def read_conversation(row: Row, column: str, place: str) -> list[Message]:
    """The messages in a column, each as `read_message` gives it. Plain text is one message of the user's."""
    try:
        turns = _turns_in(read_cell(row, column, place), place)
        if any(map(is_sharegpt, turns)):
            turns = _with_system_column(from_sharegpt(turns), row)
        return [read_message(turn) for turn in turns]
    except ValueError as error:
        raise UserError(f"{place}: a prompt must be text, or a list of messages: {error}.") from None


def read_prompt(row: Row, column: str, place: str) -> list[Message]:
    """A conversation that the model is to answer. It is empty if the cell is."""
    return _as_prompt(read_conversation(row, column, place), place)


def read_prompt_as_released(row: Row, column: str, place: str) -> list[Message]:
    """As jaxrl's first release read it, for the runs that began then: ShareGPT is text, and calls stay as written."""
    cell = read_cell(row, column, place)
    try:
        if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", cell):
            cell = json.loads(cell)
        written = cell if isinstance(cell, list) else [_from_user(as_text(cell, place))]
        messages = [read_message(without_nulls(message)) for message in written]
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: a prompt must be text, or a list of messages: {error}.") from None
    for message, original in zip(messages, written, strict=True):
        if original.get("tool_calls") is not None:
            message["tool_calls"] = original["tool_calls"]
    return _as_prompt(messages, place)


def _as_prompt(messages: list[Message], place: str) -> list[Message]:
    if not any(message["content"].strip() for message in messages):
        return []
    roles = [message["role"] for message in messages]
    if roles[-1] == "assistant" or "user" not in roles:
        raise UserError(
            f"{place}: a prompt needs a `user` message and cannot end with the assistant's; its roles are "
            f"{', '.join(roles):.80}. To start every response with some text, set data.prefill."
        )
    return messages


def _turns_in(cell: object, place: str) -> list[object]:
    if isinstance(cell, str):
        return (_MAY_BE_JSON.match(cell) and _turns_in_json(cell)) or [_from_user(cell)]
    if not isinstance(cell, list | dict):
        return [_from_user(as_text(cell, place))]
    turns = _listed(without_nulls(cell))
    if turns is None:
        raise ValueError(f"got {cell!r:.80}")
    return turns


def _turns_in_json(text: str) -> list[object] | None:
    """JSON is the only way for a CSV cell to hold a list. None for a question that merely is or starts with JSON."""
    starts_as_messages = _STARTS_AS_MESSAGES.match(text)
    try:
        turns = _listed(without_nulls(json.loads(text)))
    except (ValueError, RecursionError):
        if starts_as_messages:
            raise ValueError("it looks like a list of messages but is not valid JSON") from None
        return None
    return turns if turns and (starts_as_messages or _is_turn(turns[0])) else None


def _listed(value: object) -> list[object] | None:
    """The turns in a list or a dict. None if it is no conversation."""
    if isinstance(value, list):
        is_content = value and all(isinstance(part, Mapping) and part.get("type") in _PART_TYPES for part in value)
        is_content = is_content and any("text" in part for part in value)
        return [_from_user(value)] if is_content else value
    if not isinstance(value, Mapping):
        return None
    for key in _WRAPPERS:
        if isinstance(value.get(key), list) and any(map(_is_turn, value[key][:1])):
            return value[key]
    lengths = {len(column) if isinstance(column, list) else None for column in value.values()}
    if len(lengths) == 1 and None not in lengths:  # a dict of lists, as `datasets` may store a list of dicts
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    return [value] if _is_turn(value) else None


def _is_turn(value: object) -> bool:
    match value:
        case {"role": str(speaker), "content": _} | {"from": str(speaker), "value": _}:
            return speaker.strip().lower() in ROLES
    return False


def _with_system_column(messages: list[Message], row: Row) -> list[object]:
    """ShareGPT may keep the system message in a column of its own."""
    system = lookup(row, "system")
    if isinstance(system, str) and system.strip() and all(message["role"] != "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    return list(messages)


def _from_user(content: object) -> Message:
    return {"role": "user", "content": content}

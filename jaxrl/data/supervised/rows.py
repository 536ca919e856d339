"""Reads a row as a conversation: whole, or as a prompt and its completion."""

import functools
import json
from contextlib import suppress
from typing import NamedTuple

from jaxrl.data.cells import as_json, as_plain, as_text
from jaxrl.data.columns import canonical_name, find_column, lookup, read_cell, require_column
from jaxrl.data.conversations import read_conversation
from jaxrl.data.repeats import MAX_EXAMPLES
from jaxrl.data.row_tools import read_row_tools
from jaxrl.data.supervised.types import Conversation, Skipped
from jaxrl.data.types import Message, Row, ToolSchema
from jaxrl.errors import UserError

# In order of preference.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*CONVERSATION_COLUMNS, "prompt", "question", "problem", "query", "instruction", "input")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "answer")
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")  # of a message

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

NOTHING_TO_LEARN = Skipped("with nothing to learn, which is no answer of the assistant's to a user")


class _Columns(NamedTuple):
    """Those that a row has, of the usual names."""

    prompt: str | None
    completion: str | None
    system: str | None
    context: str | None
    history: str | None
    thinking: str | None


class RowReader:
    """`prompt_key` and `completion_key` name the columns, where the usual names do not settle it."""

    def __init__(self, prompt_key: str = "", completion_key: str = "") -> None:
        self._prompt_key = prompt_key
        self._completion_key = completion_key
        self.prompt_names = (prompt_key,) if prompt_key else PROMPT_COLUMNS
        self.completion_names = (completion_key,) if completion_key else COMPLETION_COLUMNS
        self.columns_read: dict[str, None] = {}  # in order, for the log
        self.odd_roles: dict[str, str] = {}  # the first few, each with the first place that has it

    def read(self, row: Row, place: str) -> Conversation | Skipped:
        usual = _usual_columns(tuple(column for column, cell in row.items() if cell is not None))
        prompt = (not self._prompt_key and usual.prompt) or require_column(
            row, self.prompt_names, place, "Name that of the messages or the prompt with data.prompt_key."
        )
        self.columns_read[prompt] = None
        messages = read_conversation(row, prompt, place)
        if messages and prompt not in CONVERSATION_COLUMNS:
            # Alpaca has `input` and `history`, and Dolly has `context`.
            for column in filter(None, ("input" if prompt == "instruction" else None, usual.context)):
                if column != prompt and (given := as_text(as_plain(lookup(row, column)), place)).strip():
                    messages[-1]["content"] += f"\n\n{given}"
            if usual.history:
                messages = [*messages[:-1], *_history(lookup(row, usual.history), place), messages[-1]]
        if usual.system and all(message["role"] != "system" for message in messages):
            messages = _system_message(as_text(lookup(row, usual.system), place)) + messages
        first = 0
        if not self._is_whole(messages, prompt, usual.completion):
            first = len(messages)
            messages += self._completion(row, usual.completion, place)
            thinking = lookup(row, usual.thinking) if usual.thinking else None
            if isinstance(thinking, str) and thinking.strip() and len(messages) > first:
                messages[first].setdefault("reasoning_content", thinking)
        for message in messages:
            if message["role"] not in _ROLES and len(self.odd_roles) < MAX_EXAMPLES:
                self.odd_roles.setdefault(message["role"], place)
        trained = [position for position in trained_turns(messages, place) if position >= first]
        return Conversation(messages, read_tools(row, place), trained) if trained else NOTHING_TO_LEARN

    def _is_whole(self, messages: list[Message], prompt: str, completion: str | None) -> bool:
        """Whether the prompt's column holds the responses too."""
        if self._completion_key:
            return False
        if completion is None:
            return prompt in CONVERSATION_COLUMNS or any(message["role"] == "assistant" for message in messages)
        ends_with_response = bool(messages) and messages[-1]["role"] == "assistant"
        return ends_with_response and canonical_name(prompt) != "prompt"

    def _completion(self, row: Row, usual: str | None, place: str) -> list[Message]:
        column = (not self._completion_key and usual) or require_column(
            row, self.completion_names, place, "Name the response's with data.answer_key."
        )
        self.columns_read[column] = None
        cell = as_plain(read_cell(row, column, place))
        if isinstance(cell, list | dict) and not _has_a_speaker(cell):  # data for the model to write, as JSON
            return [{"role": "assistant", "content": as_json(cell, place)}] if cell else []
        messages = read_conversation(row, column, place)
        if [message["role"] for message in messages] == ["user"] and not _has_a_speaker(cell):
            return [messages[0] | {"role": "assistant"}]
        return messages


def trained_turns(messages: list[Message], place: str) -> list[int]:
    """The positions of the assistant's messages that follow a user's, say something, and have no `weight` of 0."""
    positions = []
    has_been_asked = False
    for position, message in enumerate(messages):
        has_been_asked = has_been_asked or (message["role"] == "user" and bool(message["content"].strip()))
        if message["role"] != "assistant":
            continue
        weight = message.get("weight", 1)
        if weight not in (0, 1):
            raise UserError(f"{place}: a message's `weight` must be 0 or 1; got {weight!r:.40}.")
        says_something = message["content"].strip() or any(map(message.get, ("tool_calls", *THINKING_KEYS)))
        if has_been_asked and weight and says_something:
            positions.append(position)
    return positions


def read_tools(row: Row, place: str) -> list[ToolSchema]:
    tools = read_row_tools(row, (), place)
    if tools is None:
        raise UserError(f"{place}: `tools` must be a list of function schemas; got {lookup(row, 'tools')!r:.80}.")
    return tools


@functools.lru_cache(maxsize=64)
def _usual_columns(filled: tuple[str, ...]) -> _Columns:
    """Rows of several forms may share a file. In a table, each then has nulls in the other forms' columns."""
    row: Row = dict.fromkeys(filled)
    return _Columns(
        prompt=find_column(row, PROMPT_COLUMNS),
        completion=find_column(row, COMPLETION_COLUMNS),
        system=find_column(row, ("system", "system_prompt")),
        context=find_column(row, ("context",)),
        history=find_column(row, ("history",)),
        thinking=find_column(row, THINKING_KEYS),
    )


def _history(cell: object, place: str) -> list[Message]:
    """Earlier exchanges, each a pair of the user's text and the assistant's."""
    pairs = as_plain(cell)
    if isinstance(pairs, str):  # as in a CSV file
        with suppress(ValueError, RecursionError):
            pairs = json.loads(pairs.strip() or "[]")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{place}: `history` must be a list of [question, answer] pairs; got {cell!r:.80}.")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(text, place)} for role, text in turns]


def _system_message(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text.strip() else []


def _has_a_speaker(cell: object) -> bool:
    """Whether a list or a dict holds messages, and not other data."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if not isinstance(first, dict):
        return False
    has_words = any(key in first for key in ("content", "tool_calls"))
    return ("role" in first and has_words) or ("from" in first and "value" in first)

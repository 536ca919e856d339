"""Reads the responses that `jaxrl grade` scores."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from jaxrl.data.cells import as_plain, as_text
from jaxrl.data.columns import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    find_column,
    lookup,
    read_cell,
    read_label,
    require_column,
)
from jaxrl.data.sources import read_rows
from jaxrl.data.types import Message, Row
from jaxrl.errors import UserError
from jaxrl.rewards.results import to_score
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response, Score

RESPONSE_COLUMNS = ("response", "completion", "output")
GROUP_COLUMNS = ("group", "draw")


def read_responses(path: str, scorer: Scorer) -> Iterator[tuple[str, Response]]:
    """Yields each row's place and its response. Groups are numbered as they first appear."""
    rows = read_rows(path, "test", [*RESPONSE_COLUMNS, *ANSWER_COLUMNS, "messages"])
    first_place, first = next(rows)
    column = require_column(first, [*RESPONSE_COLUMNS, "messages"], first_place)
    answer_column = require_column(first, ANSWER_COLUMNS, first_place) if scorer.needs_answer else None
    if scorer.needs_group:
        require_column(first, GROUP_COLUMNS, first_place, "This reward scores a whole group.")
    group_column = find_column(first, GROUP_COLUMNS)
    groups: dict[str, int] = {}
    samples: Counter[int] = Counter()
    for number, (place, row) in enumerate(chain([(first_place, first)], rows)):
        text = _read_text(row, column, place)
        group = number
        sample = 0
        if group_column:
            group = groups.setdefault(_read_group(row, group_column, place, required=scorer.needs_group), len(groups))
            sample = samples[group]
            samples[group] += 1
        label_column = answer_column or find_column(row, ANSWER_COLUMNS)
        response = Response(
            text=text,
            tokens=_read_tokens(lookup(row, "tokens"), place),
            finish_reason=as_text(lookup(row, "finish_reason"), place).strip().lower() or "stop",
            answer=read_label(row, label_column, place, required=scorer.needs_answer),
            row=row,
            messages=_read_conversation(row, text),
            group=group,
            sample=sample,
            task=task if isinstance(task := lookup(row, "task"), str) else "",
            episode_score=_read_episode_score(row, place) if scorer.uses_episode_score else None,
        )
        yield place, response


def _read_text(row: Row, column: str, place: str) -> str:
    text = read_cell(row, column, place)
    if column == "messages":
        messages = _as_messages(text)
        if not messages or messages[-1]["role"] != "assistant":
            raise UserError(f"{place}: with no column `response`, `messages` must end with the assistant's message.")
        text = messages[-1].get("content")
    if isinstance(text, list | dict):
        raise UserError(f"{place}: `{column}` must be text; got {text!r:.60}.")
    return as_text(text, place)


def _read_tokens(cell: object, place: str) -> list[int]:
    if isinstance(cell, str) and cell.startswith("["):  # The only way for a CSV cell to hold a list.
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            raise UserError(f"{place}: `tokens` must be a list such as [1, 2]; got {cell!r:.60}.") from None
    return cell if isinstance(cell, list) else []  # A column of that name may be a count.


def _read_group(row: Row, column: str, place: str, *, required: bool) -> str:
    name = as_text(lookup(row, column), place).strip()
    if required and not name:
        raise UserError(f"{place}: `{column}` is empty, and this reward scores a whole group.")
    return name


def _read_conversation(row: Row, text: str) -> list[Message]:
    """`messages` may hold the prompt, the episode or both. Other columns supply what it lacks."""
    messages = _as_messages(lookup(row, "messages"))
    is_only_the_episode = not messages or messages[0]["role"] == "assistant"
    if not messages or (not is_only_the_episode and messages[-1]["role"] != "assistant"):
        messages.append({"role": "assistant", "content": text})
    column = find_column(row, [name for name in PROMPT_COLUMNS if name != "messages"])
    if not (is_only_the_episode and column):
        return messages
    cell = lookup(row, column)
    prompt = _as_messages(cell) or ([{"role": "user", "content": cell}] if isinstance(cell, str) else [])
    return prompt + messages


def _as_messages(cell: object) -> list[Message]:
    """Empty if the cell holds anything else, as a column of the same name may."""
    messages = _decoded(cell)
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        return []
    # Arrow fills in a null for each key that only other messages have.
    return [{key: value for key, value in each.items() if value is not None or key == "content"} for each in messages]


def _read_episode_score(row: Row, place: str) -> Score | None:
    cell = _decoded(read_cell(row, "episode_score", place))
    try:
        return None if cell in (None, "") else to_score(cell)
    except ValueError as error:
        raise UserError(f"{place}: in `episode_score`, {error}.") from None


def _decoded(cell: object) -> object:
    """A cell of a CSV file can hold a list, a dict or a number only as JSON."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return as_plain(cell)

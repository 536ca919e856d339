"""Finding a row's prompt and label, whatever the layout."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from jaxrl.errors import UserError

# In order of preference.
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "query")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "label", "target", "solution")

MISSING: Any = object()

# The last line of a worked solution in GSM8K's two styles.
_FINAL_LINE = re.compile(r"(?:####(?!#)|\nA:)([^\n#]*)\Z")


def lookup(row: Any, key: str) -> Any:
    """The value under `key` in any letter case, or MISSING. Dots reach into nested columns."""
    if not isinstance(row, dict):
        return MISSING
    if key in row:
        return row[key]
    for name, value in row.items():
        if name.strip().lower() == key.lower():
            return value
    outer, dot, inner = key.partition(".")
    return lookup(lookup(row, outer), inner) if dot else MISSING


def find_column(row: dict[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if lookup(row, name) is not MISSING), None)


def require_column(row: dict[str, Any], names: Sequence[str], place: str, advice: str = "") -> str:
    if column := find_column(row, names):
        return column
    wanted = " or ".join(f"`{name}`" for name in names)
    raise UserError(f"{place}: no column {wanted}. The columns are: {', '.join(row):.300}. {advice}".strip())


def read_label(row: dict[str, Any], column: str | None, place: str, *, required: bool) -> str:
    """The label as text, empty if there is none. Only the user's own rewards can take one with structure."""
    value = lookup(row, column) if column else MISSING
    if value is MISSING and column and required:
        require_column(row, [column], place)
    if isinstance(value, list) and required and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        if required:
            raise UserError(f"{place}: the label in `{column}` must be text or a number; got {value!r:.60}.")
        return json.dumps(value, ensure_ascii=False, default=str)
    text = as_text(value).strip()
    final = _FINAL_LINE.search(text)
    return final[1].strip() if final else text


def as_text(value: Any) -> str:
    """A cell as a person would type it: 51.0 is `51`, and a null or NaN is empty."""
    if value is None or value is MISSING or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)

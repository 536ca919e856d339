"""Finds a row's prompt and label, whatever their columns are called."""

import re
from collections.abc import Mapping, Sequence

from jaxrl.data.cells import MISSING, as_json, as_plain, as_text
from jaxrl.data.types import Row
from jaxrl.errors import UserError

# In order of preference.
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "query", "conversations", "conversation")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "label", "target", "solution")

# The last line of a worked solution in GSM8K's two styles.
_FINAL_LINE = re.compile(r"(?:####(?!#)|\nA:)([^\n#]*)\Z")
# What pandas, R, databases and spreadsheets write where there is no value. Not `Na` or `None`, which are answers.
_NO_VALUE = re.compile(r"NaN|nan|NA|N/A|n/a|NULL|null|#N/A|#[A-Z/0]+[!?]")


def canonical_name(column: str) -> str:
    """A column's name as it is compared: `Final Answer` is `final_answer`."""
    return "_".join(column.lower().replace("-", " ").split())


def lookup(row: object, key: str) -> object:
    """The value under `key`, in any spelling of the same canonical name, or MISSING. Dots reach into nested columns."""
    if not isinstance(row, Mapping):
        return MISSING
    if key in row:
        return row[key]
    wanted = canonical_name(key)
    for column, value in row.items():
        if canonical_name(str(column)) == wanted:
            return value
    outer, dot, inner = key.partition(".")
    return lookup(lookup(row, outer), inner) if dot else MISSING


def find_column(row: Row, names: Sequence[str]) -> str | None:
    """The first of `names` that the row has."""
    return next((name for name in names if lookup(row, name) is not MISSING), None)


def require_column(row: Row, names: Sequence[str], place: str, advice: str = "") -> str:
    """The first of `names` that the row has. If it has none, the error lists its columns and ends with `advice`."""
    if column := find_column(row, names):
        return column
    raise _no_column(row, names, place, advice)


def _no_column(row: Row, names: Sequence[str], place: str, advice: str = "") -> UserError:
    wanted = " or ".join(f"`{name}`" for name in names)
    return UserError(f"{place}: no column {wanted}. The columns are: {', '.join(row):.300}. {advice}".strip())


def read_cell(row: Row, column: str, place: str) -> object:
    """The value in a column that the row must have."""
    value = lookup(row, column)
    if value is MISSING:
        raise _no_column(row, [column], place)
    return as_plain(value)


def read_label(row: Row, column: str | None, place: str, *, required: bool) -> str:
    """The label as text, empty if there is none.

    `required` is for the built-in rewards, which need the column and one value in it. The user's own reward may go
    without a label, and gets a list or a dict as JSON.
    """
    if not column:
        return ""
    if required:
        return _label_for_built_in_reward(read_cell(row, column, place), column, place)
    return _label_for_user_reward(as_plain(lookup(row, column)), place)


def _label_for_built_in_reward(value: object, column: str, place: str) -> str:
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise UserError(f"{place}: the label in `{column}` must be text or a number; got {value!r:.60}.")
    text = as_text(value, place).strip()
    if final_line := _FINAL_LINE.search(text):
        return final_line[1].strip()
    return "" if _NO_VALUE.fullmatch(text) else text


def _label_for_user_reward(value: object, place: str) -> str:
    if isinstance(value, list | dict):
        return as_json(value, place)
    text = as_text(value, place).strip()
    if final_line := _FINAL_LINE.search(text):
        return final_line[1].strip()
    # pandas saves a column of whole numbers with a gap in it as 51.0. The built-in rewards allow for that themselves.
    return text.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", text) else text

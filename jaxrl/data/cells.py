"""Turns the value in one cell of a row into text, the same way for every kind of source."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from numbers import Real

from jaxrl.config.values import has_memory_address
from jaxrl.errors import UserError

MISSING = object()  # stands for the cell of a column that the row does not have


def as_plain(value: object) -> object:
    """The value as JSON would hold it. Rows in memory may have tuples, sets, and NumPy's arrays and numbers."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_plain, value), key=repr)  # A set's own order differs between processes.
    if hasattr(value, "tolist"):
        plain = value.tolist()
        if isinstance(plain, float) and isinstance(value, Real):
            return float(str(value))  # `tolist` turns a float32's 0.1 into 0.10000000149.
        return as_plain(plain)
    return value


def as_text(value: object, place: str) -> str:
    """A cell as a person would type it: 51.0 is `51`, and a null or NaN is empty."""
    if isinstance(value, str):
        return value
    if value is None or value is MISSING:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise UserError(f"{place}: a cell's bytes are not UTF-8 text, near {near_bad_byte(error)}.") from None
    return _text_of_object(value, place)


def as_json(value: object, place: str) -> str:
    """A cell that is a list or a dict, as JSON."""
    try:
        return json.dumps(value, ensure_ascii=False, default=partial(_text_of_object, place=place))
    except TypeError as error:  # a key that JSON cannot have
        raise UserError(f"{place}: a cell cannot be written as JSON ({error}).") from None


def near_bad_byte(error: UnicodeDecodeError) -> str:
    """The bytes around the one that could not be decoded, in quotes."""
    return repr(error.object[max(0, error.start - 30) : error.end + 10]).removeprefix("b")


def _text_of_object(value: object, place: str) -> str:
    text = str(value)
    # Such a text would change the data's fingerprint in every process, and the run could not resume.
    if has_memory_address(text):
        raise UserError(
            f"{place}: a prompt or label holds a value of type {type(value).__name__}, which has no text. "
            "Put it in a column of another name, which a reward finds in `row`."
        )
    return text

"""Texts as the page holds them."""

import json

LONGEST_TEXT = 8000  # characters
SHORTEST_TEXT = 125  # Where room is short, texts are cut down to this before whole ones are left out.

Text = list[str | int]  # [text], or [its start, the number of characters left out, its end]


def clip(value: object, limit: int) -> Text:
    """Shortens a long text by its middle, since the answer is usually at the end."""
    text = as_text(value)
    half = limit // 2
    return [text] if len(text) <= limit else [text[:half], len(text) - 2 * half, text[len(text) - half :]]


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def script_json(value: object) -> str:
    """Returns JSON that is safe inside a script element: with no `<`, nothing in it can open a comment or a tag."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def page_size(value: object) -> int:
    """Returns the bytes that `value` takes in the page."""
    return len(script_json(value).encode(errors="replace"))


def as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

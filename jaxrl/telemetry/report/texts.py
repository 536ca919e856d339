"""Texts as the page holds them."""

import json

Text = list[str | int]  # [text], or [its start, the number of characters left out, its end]


def clip(value: object, limit: int) -> Text:
    """Shortens a long text by its middle, since the answer is usually at the end."""
    text = as_text(value)
    half = limit // 2
    return [text] if len(text) <= limit else [text[:half], len(text) - 2 * half, text[len(text) - half :]]


def as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

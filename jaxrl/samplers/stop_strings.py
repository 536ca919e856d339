"""Finds where a stop string ends a response. Both samplers use it, so they cut at the same token."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CONTEXT_TOKENS = 4  # a piece of text can decode differently at its start: half a character, or a lost space


class StopString(NamedTuple):
    string: str
    tokens: int  # of the response, up to and including the one that completes the string


def find_stop_string(
    response: np.ndarray, strings: tuple[str, ...], text_of: Callable[[np.ndarray], str], checked: int = 0
) -> StopString | None:
    """The first of `strings` to be completed. The first `checked` tokens are known to complete none."""
    if not strings:
        return None
    # A token holds at least one byte, which bounds how far back a new match can begin.
    start = max(0, checked - max(len(string.encode()) for string in strings) - _CONTEXT_TOKENS)
    old_text = text_of(response[start:checked])

    def completed(end: int) -> str | None:
        text = text_of(response[start:end])
        return next((string for string in strings if text.count(string) > old_text.count(string)), None)

    if completed(len(response)) is None:
        return None
    end = bisect_left(range(len(response)), True, lo=checked, key=lambda end: completed(end) is not None)
    return StopString(completed(end) or "", end)

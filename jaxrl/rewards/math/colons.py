"""Compares times of day and ratios. math-verify reads each colon as a division, so that 6:30 is 2:10."""

import re
from fractions import Fraction
from typing import NamedTuple

from jaxrl.rewards.math.latex import without_markup

_TIME = re.compile(
    r"(?P<hour>\d{1,2})(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?)? ?(?:(?P<half>[ap])\.? ?m\.?|o'clock)?",
    re.IGNORECASE,
)
_TERM = r"\d{1,50}(?:\.\d{1,50})?"
_RATIO = re.compile(rf"{_TERM}(?::{_TERM})+")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}|(\d+) ?/ ?(\d+)")


class _Time(NamedTuple):
    hour: int
    seconds: int  # past the hour
    half: str  # "a", "p", or empty


def compare_with_colons(answer: str, label: str) -> bool | None:
    """Whether a time or a ratio is the label. None if neither is one, or it may be read as a division."""
    given, wanted = _plain(answer), _plain(label)
    given_time, wanted_time = _time(given), _time(wanted)
    if _as_ratio(answer) == wanted or given == _as_ratio(label):  # 9:16 may be either.
        return True
    if wanted_time and not wanted.isdigit():
        return given_time is not None and _same_time(given_time, wanted_time)
    if _RATIO.fullmatch(given) and _RATIO.fullmatch(wanted):
        return _in_proportion(given, wanted)
    if given_time and not given.isdigit():
        if wanted_time is not None and _same_time(given_time, wanted_time):
            return True
        if not _RATIO.fullmatch(given):
            return False
    return False if any(_RATIO.fullmatch(each) and each.count(":") > 1 for each in (given, wanted)) else None


def _plain(latex: str) -> str:
    return re.sub(r" ?(?::|\\colon|\uff1a) ?|(?<=\d) to (?=\d)", ":", without_markup(latex).replace("\\!", ""))


def _as_ratio(latex: str) -> str | None:
    found = _FRACTION.fullmatch(latex)
    return ":".join(filter(None, found.groups())) if found else None


def _time(text: str) -> _Time | None:
    found = _TIME.fullmatch(text)
    if not found or int(found["hour"]) > 24:
        return None
    seconds = 60 * int(found["minute"] or 0) + int(found["second"] or 0)
    return _Time(int(found["hour"]), seconds, (found["half"] or "").lower())


def _same_time(a: _Time, b: _Time) -> bool:
    """`a.m.` or `p.m.` may be left out, as a unit may."""
    is_left_out = a.hour == b.hour and not (a.half and b.half)
    return a.seconds == b.seconds and (is_left_out or _hour_of_day(a) == _hour_of_day(b))


def _hour_of_day(time: _Time) -> int:
    return time.hour % 12 + 12 * (time.half == "p") if time.half else time.hour


def _in_proportion(a: str, b: str) -> bool:
    first, second = ([Fraction(term) for term in ratio.split(":")] for ratio in (a, b))
    if len(first) != len(second) or not (sum(first) and sum(second)):
        return first == second
    return all(x * sum(second) == y * sum(first) for x, y in zip(first, second, strict=True))

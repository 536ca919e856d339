"""Decides the `math` reward. It has no time limit, so it runs in a worker that can be killed."""

import functools
import re
from fractions import Fraction

import sympy
from math_verify import LatexExtractionConfig, StringExtractionConfig, parse, verify

from jaxrl.rewards.spellings import plain_number

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
_BETWEEN_BOXES = re.compile(r"[\s$]*(?:,|,?\s*(?:and|or))[\s$]*")
_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![0-9A-Za-z)}])-(?:\\?\$)?)?    # Not the minus of `27-4`.
    (?: \\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}
      | (?P<over>\d+)/(?P<under>\d+)(?!\.?\d)
      | (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    )
    (?P<percent>\s?\\?%)?
    """,
    re.VERBOSE,
)
# What makes a number part of something larger, such as 2^3, \sqrt{3} or 3\pi.
_EXPRESSION_BEFORE = re.compile(r"(?:[\^_√]|\\?sqrt|\}\{)[{(]?\Z")
_EXPRESSION_AFTER = re.compile(r"\^(?!\{?\\circ)|\s?(?:\\pi|\\sqrt|π|√)")
_RATIONAL = re.compile(r"(-?)(?:([0-9]{1,100})|\\[dt]?frac\{([0-9]{1,100})\}\{([1-9][0-9]{0,99})\})")
_CHOICES = StringExtractionConfig(tuple("ABCDEFGHJ"), lowercase=False)  # Not I, which is a word.
# The exponent of `cm^2` is not the response's last number.
_UNIT_POWER = re.compile(r"\b(cm|mm|km|m|ft|in|units?)(\}?)\^\{?[23]\}?")


def is_correct(text: str, label: str) -> bool:
    """Whether the response's answer equals the label. The answer is the last box, or else the last number."""
    boxed = last_box(text)
    given = _RATIONAL.fullmatch(boxed or "")
    wanted = _RATIONAL.fullmatch(label)
    if given and wanted:
        return _rational(given) == _rational(wanted)  # The usual case, which needs no parser.
    gold = _parse_label(label)
    if boxed is not None:
        guess = _parse_latex(boxed)
    elif gold and isinstance(gold[0], sympy.Number):
        # math-verify would work out `27 - 4`, and so pay a model for repeating the question.
        guess = _parse_latex(last_number(text))
    elif label in _CHOICES.strings:
        return parse(text, [_CHOICES], parsing_timeout=None)[:1] == [label]
    elif text.strip() == label:
        guess = gold
    else:
        guess = parse(text, parsing_timeout=None)
    return not _clearly_differ(gold, guess) and verify(gold, guess, timeout_seconds=None)


def last_box(text: str) -> str | None:
    """What the last closed box holds. Boxes joined by commas, `and` or `or` are one list."""
    contents: list[str] = []
    end = 0
    for opening in _BOX.finditer(text):
        if opening.start() < end:  # a box within a box
            continue
        close = _closing_brace(text, opening.end())
        if close is None:
            continue
        if not _BETWEEN_BOXES.fullmatch(text, end, opening.start()):
            contents = []
        contents.append(text[opening.end() : close])
        end = close + 1
    return ", ".join(dict.fromkeys(contents)) if contents else None


def last_number(text: str) -> str:
    """The last number as LaTeX, or nothing if it is only part of an expression."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(r",\!", ",")
    text = _UNIT_POWER.sub(r"\1\2", text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return ""
    found = numbers[-1]
    if _EXPRESSION_BEFORE.search(text[: found.start()][-8:]) or _EXPRESSION_AFTER.match(text, found.end()):
        return ""
    if found["digits"]:
        number = found["digits"].replace(",", "")
    else:
        top = found["top"] or found["over"]
        bottom = found["bottom"] or found["under"]
        if len(top + bottom) > 1000 or int(bottom) == 0 or int(top) % int(bottom) == 0:
            return ""  # `92/4` is a division that is still to be done.
        number = rf"\frac{{{top}}}{{{bottom}}}"
    sign = "-" if found["minus"] else ""
    percent = r"\%" if found["percent"] else ""
    return sign + number + percent


def _rational(found: re.Match[str]) -> Fraction:
    sign, whole, top, bottom = found.groups()
    return Fraction(int(sign + (whole or top)), int(bottom or 1))


def _clearly_differ(gold: list[sympy.Basic | str], guess: list[sympy.Basic | str]) -> bool:
    """Whether both are sums and products of fractions, square roots and pi, with clearly different values.

    math-verify would come to the same verdict, after trying to simplify their difference.
    """
    if not (gold and guess and _is_surd(gold[0]) and _is_surd(guess[0])):
        return False
    a, b = sympy.N(gold[0], 30), sympy.N(guess[0], 30)
    return bool(a.is_Float and b.is_Float and abs(a - b) > 1e-3 * max(1, abs(a)))


def _is_surd(value: sympy.Basic | str) -> bool:
    """Whether the value is made of fractions, square roots and pi, by sums and products."""
    if isinstance(value, sympy.Pow):
        return value.exp in (-1, sympy.S.Half) and _is_surd(value.base)
    if isinstance(value, sympy.Add | sympy.Mul):
        return all(map(_is_surd, value.args))
    return isinstance(value, sympy.Rational) or value is sympy.pi


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)  # An escaped brace counts for nothing.
        if depth == 0:
            return brace.start()
    return None


def _parse_label(label: str) -> list[sympy.Basic | str]:
    return _parse_latex(last_box(label) or label)  # A label may be a whole worked solution.


@functools.lru_cache(maxsize=4096)
def _parse_latex(latex: str) -> list[sympy.Basic | str]:
    """math-verify's readings of the text: an expression if it finds one, then the text itself."""
    latex = re.sub(r"(?<!\\)\$|\\[()]", "", latex).strip()
    if not latex:
        return []
    latex = plain_number(latex) or latex  # LaTeX misreads 025, 1 000, 1e3 and digits of other scripts.
    return parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)

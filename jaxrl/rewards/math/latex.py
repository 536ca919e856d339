"""Reads the outer structure of an answer's LaTeX: its boxes, its parts and its markup."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|operatorname)\s*"
SPACE = r"(?:\s|~|\\[ ,;:]|\\q?quad)"
_PIECE = re.compile(
    rf"""
    (?P<opens>\\begin\b|\\?[({{\[]|\\langle) | (?P<closes>\\end\b|\\?[)}}\]]|\\rangle)
    | (?<![\d.])\d{{1,3}}(?:,\d{{3}})+(?!\d)    # 1,000 is one number.
    | (?P<separates>(?:[,;]\s*)?(?:{TEXT_COMMAND}\{{\s*(?:and|or)\s*\}}|\b(?:and|or)\b)|[,;])
    | \\[a-zA-Z]+ | \\. | \d+
    """,
    re.VERBOSE,
)


class Claim(NamedTuple):
    """An answer that a response gives, and where."""

    answer: str
    start: int
    end: int


def boxes_in(text: str) -> list[Claim]:
    """The closed boxes, other than those within another."""
    closings: dict[int, int] = {}
    paired_until = 0
    boxes: list[Claim] = []
    for opening in _BOX.finditer(text):
        brace = opening.end() - 1
        if brace >= paired_until:  # A long response has thousands of braces outside its boxes.
            closings = dict(_brace_pairs(text, brace))
            paired_until = closings.get(brace, len(text))
        close = closings.get(brace)
        if close is not None and not (boxes and opening.start() < boxes[-1].end):
            boxes.append(Claim(text[opening.end() : close], opening.start(), close + 1))
    return boxes


def tidy(latex: str) -> str:
    """Without the marks of maths mode, inner boxes, and the ways to set a thousands comma or a minus sign."""
    latex = re.sub(r"(?<!\\)\$|(?<!\\)\\[()\[\]]|\\displaystyle", "", _BOX.sub("{", latex))
    latex = latex.replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    return _trimmed(re.sub(r",\\! ?(?=\d)", ",", latex))


def parts_of(latex: str) -> list[str]:
    """The items of a list such as `2, 7` or `x = 2 \\text{ or } x = 7`. A tuple, a set or an interval is one."""
    parts = []
    depth = 0
    start = 0
    for piece in _PIECE.finditer(latex):
        depth += bool(piece["opens"]) - bool(piece["closes"])
        if piece["separates"] and depth == 0:
            parts.append(latex[start : piece.start()])
            start = piece.end()
    return list(filter(None, map(_trimmed, [*parts, latex[start:]])))


def without_markup(latex: str) -> str:
    """The text as it reads, for answers that are no mathematics: a choice or a time."""
    latex = re.sub(rf"{TEXT_COMMAND}|\\(?:left|right|bf|rm)\b|[{{}}*]", "", latex)
    return re.sub(f"{SPACE}+", " ", latex).strip()


def _trimmed(latex: str) -> str:
    return re.sub(rf"\\\\|({SPACE}+)", lambda found: " " if found[1] else found[0], latex).strip()


def _brace_pairs(text: str, first: int) -> Iterator[tuple[int, int]]:
    """From the opening brace at `first`, until that one is closed."""
    opened = []
    for brace in _BRACE.finditer(text, first):  # An escaped brace counts for nothing.
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}":
            yield opened.pop(), brace.start()
            if not opened:
                return

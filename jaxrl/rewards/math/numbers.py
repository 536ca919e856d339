"""Finds the numbers that a response gives in prose, each with its scale and its unit."""

import re
from collections.abc import Iterator

from jaxrl.rewards.math.hedging import offered_beside
from jaxrl.rewards.math.latex import Claim
from jaxrl.rewards.math.quantities import scale_of
from jaxrl.rewards.math.units import is_unit

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![0-9A-Za-z)}])-(?:\\?\$)?)?    # Not the minus of `27-4`.
    (?: \\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}
      | (?P<over>\d+)/(?P<under>\d+)(?!\.?\d)
      | (?P<colons>\d+(?::\d+)+(?!\.?\d))
      | (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
        (?:(?:[eE]|\s?(?:\\times|\\cdot|[x*\u00d7])\s?10\^[{(]?)(?P<power>[-+]?\d{1,3})(?!\d)[})]?)?
    )
    """,
    re.VERBOSE,
)
# What makes a number part of something larger, such as 2^3, \sqrt{3} or 3\pi.
_EXPRESSION_BEFORE = re.compile(r"(?:[\^_√]|\\?sqrt|\}\{)[{(]?\Z")
_EXPRESSION_AFTER = re.compile(r"\^(?!\{?\\circ)|\s?(?:\\pi|\\sqrt|π|√)")
_DENIAL = re.compile(r"(?:\bnot|n't(?: be)?|≠|\\neq?|\s!=)(?:[\s$*]|\\\()*\Z")
# The exponent of `cm^2` is not the response's last number.
_UNIT_POWER = re.compile(r"\b(cm|mm|km|m|ft|in|s|units?)(\}?)\^(?:\{([23])\}|([23]))")
_SIGN = re.compile(r"\s?\\?%|\^\{?\\circ\}?|°")
_NEXT_WORD = re.compile(r"(?P<gap>(?:[ $*]|\\[ ,)]|\\(?:text|mathrm)\{)*)(?P<word>[ap]\.m\.|/|[^\W\d_]+[²³]?)\}?")
_CONTINUES_A_UNIT = ("/", "per", "squared", "cubed")
_HALVES_OF_THE_DAY = ("am", "pm", "a.m.", "p.m.")

_MARKUP = r"(?:[\s$*]|\\[()\[\]$])*+"
_STATED = re.compile(rf"\banswer\b{_MARKUP}(?:is|should be|would be|:)+{_MARKUP}(?::{_MARKUP})?", re.IGNORECASE)
_WITH_A_WORD = (
    r"(?P<answer>(?>(?:\\\$)?-?(?:\d+(?:,\d{3})*(?:\.\d+)?(?:[/:]\d+)?|\\[dt]?frac\{\d+\}\{\d+\}))"
    r"(?:\s?\\?%| [a-zA-Z]++)?+)"
)
# A number on either side of `or`, unless it is only the end or the start of an expression.
_BEFORE_OR = re.compile(
    rf"(?:\A|\b(?:is|be|it's|either|maybe|perhaps|probably)\s|=|[:,.]\s){_MARKUP}{_WITH_A_WORD}{_MARKUP}[,.?]?[\s(]*\Z",
    re.IGNORECASE,
)
_NOUN = re.compile(r"[\s$*]*(?:\\\) )?(?!(?:or|and|if|is|as|but|when|depending|instead|too|maybe)\b)([a-zA-Z]{2,})")
_SUPPOSES = re.compile(r"\b(?:if|would|had|were|otherwise|unless)\b", re.IGNORECASE)
_RETRACTION = re.compile(
    r"\b(?:th(?:at|is)(?:'s| is| was) (?:wrong|incorrect)|I made an? (?:error|mistake))", re.IGNORECASE
)
_NEXT_QUESTION = re.compile(r"\n\W{0,4}(?:Question|Problem|Q)\b[ \d]*:")
_ENDS_A_LIST = re.compile(r"\b(?:is between|answers?(?: is| are|:))\s+(?:-?[\d.]+(?:, and|,| and) )+\Z", re.IGNORECASE)
_FORMULA = re.compile(r"(?:(?<=\$)|(?<=\\\())(?P<answer>[^$=\n]{1,60}?)(?:\$|\\\))")
_NOTHING = re.compile("(?!)")
_AFTER_OR = re.compile(rf"{_WITH_A_WORD}(?!\s?(?:[-+/^=\u00d7\d]|[x*]\s?\d|\\[a-zA-Z])|[a-z(])")


def plain_prose(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(r",\!", ",")
    return _UNIT_POWER.sub(lambda found: found[1] + "²³"[int(found[3] or found[4]) - 2] + found[2], text)


def last_number(text: str) -> Claim | None:
    """The last number that the text does not deny. Its answer is empty if it is only part of an expression."""
    for found in reversed(list(_NUMBER.finditer(text))):
        if not is_denied(text, found.start()):
            return _claim(text, found)
    return None


def stated_numbers(text: str) -> list[Claim]:
    """The numbers that follow `the answer is`, and are no start of a calculation."""
    starts = (stated.end() for stated in _STATED.finditer(text) if _AFTER_OR.match(text, stated.end()))
    claims = (_claim(text, found) for start in starts if (found := _NUMBER.match(text, start)))
    return [claim for claim in claims if claim.answer]


def number_in_its_place(rest: str) -> list[str]:
    """The number that replaces an answer in the `rest` of the response, if any, and then the response's last."""
    rest = _NEXT_QUESTION.split(rest, maxsplit=1)[0]  # A base model may go on to a question of its own.
    last = last_number(rest)
    if not last or not last.answer:
        return []
    if _RETRACTION.search(rest, 0, last.start):
        return [last.answer]
    for claim in stated_numbers(rest)[-1:]:
        sentence = re.split(r"[.!?]\s|\n", rest[: claim.start])[-1] + re.split(r"[.!?\n]", rest[claim.end :])[0]
        if not _SUPPOSES.search(sentence):
            return [claim.answer, last.answer]
    return []


def is_denied(text: str, start: int) -> bool:
    return bool(_DENIAL.search(text[max(0, start - 14) : start]))


def ends_a_list(text: str, claim: Claim) -> bool:
    """As 6 does in `The answer is between 5 and 6`."""
    return bool(_ENDS_A_LIST.search(text[max(0, claim.start - 200) : claim.start]))


def with_noun(answer: str, rest: str) -> str:
    """The answer with the word that follows it, unless it has a unit."""
    noun = _NOUN.match(rest)
    return rf"{answer}\text{{ {noun[1]}}}" if noun and not re.search(r"\\text|%", answer) else answer


def numbers_beside(text: str, claim: Claim) -> Iterator[str]:
    """The numbers and formulas that `or` and its like join to an answer."""
    for offered in offered_beside(text, claim, _BEFORE_OR, _AFTER_OR):
        prose = plain_prose(offered)
        if (found := _NUMBER.search(prose)) and (number := _claim(prose, found)).answer:
            yield prose[: found.start()] + with_noun(number.answer, prose[number.end :])
    yield from offered_beside(text, claim, _NOTHING, _FORMULA)


def _claim(text: str, found: re.Match[str]) -> Claim:
    is_part = _EXPRESSION_BEFORE.search(text[max(0, found.start() - 8) : found.start()])
    if is_part or _EXPRESSION_AFTER.match(text, found.end()) or not (number := _as_latex(found)):
        return Claim("", *found.span())
    unit, end = unit_at(text, found.end())
    return Claim(number + unit, found.start(), end)


def _as_latex(found: re.Match[str]) -> str:
    sign = "-" if found["minus"] else ""
    if found["digits"]:
        power = rf" \times 10^{{{int(found['power'])}}}" if found["power"] else ""
        return sign + found["digits"].replace(",", "") + power
    if found["colons"]:
        return sign + found["colons"]
    top = found["top"] or found["over"]
    bottom = found["bottom"] or found["under"]
    if len(top + bottom) > 1000 or int(bottom) == 0 or int(top) % int(bottom) == 0:
        return ""  # `92/4` is a division that is still to be done.
    return rf"{sign}\frac{{{top}}}{{{bottom}}}"


def unit_at(text: str, position: int) -> tuple[str, int]:
    """The signs, scale words and known units from `position` on, as LaTeX, and where they end."""
    sign = _SIGN.match(text, position)
    end = sign.end() if sign else position
    words: list[str] = []
    while (found := _NEXT_WORD.match(text, end)) and len(words) < 6:
        word = found["word"]
        if len(word) == 1 and word.isascii() and word.isalpha() and found.start("word") == position:
            return (r"\text{k}" if word == "k" else word), found.end()  # a variable, or a unit that the label allows
        is_scale = scale_of(word) is not None and word != "k"
        is_word = word in ("in", "A") and re.match(r" \w", text[found.end() : found.end() + 2])
        continues = words and word in _CONTINUES_A_UNIT
        if is_word or not (is_scale or continues or is_unit(word.rstrip("²³")) or word.lower() in _HALVES_OF_THE_DAY):
            break
        words.append(word)
        end = found.end()
    return (sign[0].strip() if sign else "") + (rf"\text{{ {' '.join(words)}}}" if words else ""), end

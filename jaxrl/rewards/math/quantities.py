"""Splits an answer into its value and its unit, and works scale words into the value."""

import re
from fractions import Fraction
from typing import NamedTuple

from jaxrl.rewards.math.latex import SPACE, TEXT_COMMAND
from jaxrl.rewards.math.units import Unit, is_unit, read_unit
from jaxrl.rewards.spellings import plain_number

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_SCALES = {word: Fraction(10**power) for word, power in _POWERS_OF_TEN.items()}
_SCALES |= {f"{word}ths": 1 / scale for word, scale in _SCALES.items()}
_SCALES |= {f"{word}s": _SCALES[word] for word in _POWERS_OF_TEN}  # Not `dozens`, which are what is counted.
_SCALES |= {"tenths": Fraction(1, 10), "dozen": Fraction(12), "bn": Fraction(10**9)}
_SCALES |= {"k": Fraction(1000), "万": Fraction(10**4), "亿": Fraction(10**8)}
_SCALES_OF_MONEY = {"K": "thousand", "M": "million", "B": "billion"}

# Words that make the number before them something else, or one of several.
_CHANGES_THE_VALUE = re.compile(
    r"(?:\A|[(,;/-]|\b(?:and|to|than))(?<!\^-)\s*\d|\A\s*(?:squared|cubed)"
    r"|\b(?:or|not|maybe|perhaps|possibly|plus|minus|negative|half(?!-)|halves|thirds|(?:four|fif|six|eigh)ths"
    r"|factorial|pi|root|least|most"
    r"|(?:and|to) (?:one|two|three|four|five|six|seven|eight|nine|ten))\b",
    re.IGNORECASE,
)
_CURRENCIES = {"\\$": "dollars", "€": "euros", "£": "pounds"}
_CURRENCY = re.compile(rf"(?<![\w}}])(\\\$|€|£){SPACE}*")
_NUMBER_IN_TEXT = re.compile(rf"{TEXT_COMMAND}\{{\s*(-?(?:\\\$)?\d(?:[\d.,/]*\d)?)([^{{}}]*)\}}")
_LETTER_IN_TEXT = re.compile(rf"{TEXT_COMMAND}\{{([a-zA-Z])\}}")
_ORDINAL = re.compile(
    rf"(?<=\d)(?:\^\{{{TEXT_COMMAND}\{{(?:st|nd|rd|th)\}}\}}|\^?{TEXT_COMMAND}\{{(?:st|nd|rd|th)\}}|(?:st|nd|rd|th))\Z"
)
_SIDE_BY_SIDE = re.compile(r"-?[\d.]+(?: [\d.]+)+")  # math-verify would add them up.
_LEAD_IN = re.compile(rf"\A(?:\\approx|{TEXT_COMMAND}\{{(?i:(?:the )?(?:final )?answer(?: is)?:? ?)\}})\s*")
_GREEK_UNIT = re.compile(rf"\\mu\s*{TEXT_COMMAND}\{{(\w+)\}}|(?:(?<=\\[, ])|(?<=[ ~]))\\Omega\Z")
_INNER_WORD = re.compile(r"(?<=\d) ([a-z]{2,}) (?=\d)")  # as in 2 hours 30 minutes
_BASE = re.compile(r"(?P<digits>\d+)_\{?(?P<base>\d{1,3})\}?")
_SIGNS = {
    r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|°|\\degree\b": "deg",
    r"\\?%": "percent",
}
_TEXT = rf"{TEXT_COMMAND}\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}"
_WORD = r"(?<![\\a-zA-Z])[^\W\d_]++"
_SIGN = "|".join(_SIGNS)
_FIRST_WORD = re.compile(rf"(?P<space>{SPACE}*)(?:(?P<text>{_TEXT}|{_SIGN})|(?P<word>{_WORD}))")
_UNIT_TO_THE_END = re.compile(rf"(?:{_TEXT}|{_SIGN}|{_WORD}|{SPACE}|[/.]|\\cdot|[\^_]-?\d|[\^_]\{{-?\d\}}|[²³])++\Z")
_ENDS_A_VALUE = re.compile(r"(?:[\d})\]]|\\pi|(?<![\\a-zA-Z])[a-zA-Z])\Z")
_LONGEST_UNIT = 120  # characters


class Quantity(NamedTuple):
    value: str  # LaTeX; empty if the words after it leave it in doubt
    unit: Unit = Unit()


def read_quantity(latex: str, expected: Unit = Unit()) -> Quantity:  # noqa: B008, since a Unit cannot change
    """A letter that touches a number is a variable, unless it is the `expected` unit."""
    latex = _NUMBER_IN_TEXT.sub(lambda found: found[1] + (rf"\text{{{found[2]}}}" if found[2].strip() else ""), latex)
    latex = _ORDINAL.sub("", latex.removesuffix(".") if not latex.endswith("..") else latex)
    if in_base := _BASE.fullmatch(latex):
        return Quantity(in_base["digits"], Unit(frozenset({("base", int(in_base["base"]))})))
    latex = _LEAD_IN.sub("", latex)
    latex = _GREEK_UNIT.sub(lambda found: rf"\text{{{'μ' + found[1] if found[1] else 'Ω'}}}", latex)
    latex = _INNER_WORD.sub(lambda found: rf"\text{{{found[0]}}}" if is_unit(found[1]) else found[0], latex)
    currency = _CURRENCY.search(latex)
    is_money = currency is not None
    latex = _CURRENCY.sub("", latex)
    latex = _LETTER_IN_TEXT.sub(lambda found: found[0] if _is_unit_or_scale(found[1], is_money) else found[1], latex)
    value, words = _split(latex, expected, is_money=is_money)
    if _CHANGES_THE_VALUE.search(words) or (_SIDE_BY_SIDE.fullmatch(value) and not plain_number(value)):
        return Quantity("")
    value = re.sub(_TEXT, _with_unit_as_symbol, value)  # as in 5 feet 3 inches
    scale = Fraction(1)
    others: list[str] = []
    for word in words.split():
        name = _SCALES_OF_MONEY.get(word, word) if currency else word
        factor = scale_of(name)
        if factor and not others:  # Not that of `5 per thousand`.
            scale *= factor
        else:
            others.append(word)
    if currency:
        others.insert(0, _CURRENCIES[currency[1]])
    return Quantity(scaled(value, scale), read_unit(" ".join(others)))


def scale_of(word: str) -> Fraction | None:
    return _SCALES.get(word if len(word) == 1 else word.lower())


def scaled(value: str, scale: Fraction) -> str:
    if scale == 1:
        return value
    name, equals, number = value.rpartition("=")
    number = plain_number(number.strip()) or number
    if re.fullmatch(r"-?[\d.]{1,100}", number) and number.count(".") < 2 and number.strip("-."):
        product = Fraction(number) * scale
        return rf"{name}{equals}\frac{{{product.numerator}}}{{{product.denominator}}}"
    return rf"{name}{equals}({number}) \cdot \frac{{{scale.numerator}}}{{{scale.denominator}}}"


def _is_unit_or_scale(word: str, is_money: bool) -> bool:
    is_scale = scale_of(word) is not None or (is_money and word in _SCALES_OF_MONEY)
    return is_scale or is_unit(word)


def _split(latex: str, expected: Unit, *, is_money: bool) -> tuple[str, str]:
    """The value, and the words that end the answer, as plain text."""
    for first in _FIRST_WORD.finditer(latex, max(1, len(latex) - _LONGEST_UNIT)):
        value = latex[: first.start()]
        if not _ENDS_A_VALUE.search(value[-20:]) or not _UNIT_TO_THE_END.match(latex, first.start()):
            continue
        is_word = first["text"] or _starts_a_unit(first["word"], value, expected, bool(first["space"]), is_money)
        if is_word and re.search(r"\d|\\pi", value):
            return value, _as_words(latex[first.start() :])
    return latex, ""


def _starts_a_unit(word: str, value: str, expected: Unit, is_apart: bool, is_money: bool) -> bool:
    """Whether letters that are not set as text are a word, and no product of variables."""
    has_variables = re.search(r"[a-zA-Z]", re.sub(rf"{_TEXT}|\\[a-zA-Z]+|\d[eE][-+]?\d", "", value.rpartition("=")[2]))
    if has_variables or re.search(r"\\(?:sin|cos|tan|cot|sec|csc|log|ln|sqrt)\Z", value):
        return False
    if not word.isascii():
        return not re.search("[\u0370-\u03ff]", word) or is_unit(word)  # Greek letters are variables.
    if len(word) == 1:
        is_expected = expected.measures and read_unit(word).measures & expected.measures
        return bool(is_expected) or (is_apart and is_unit(word)) or (is_money and _is_unit_or_scale(word, is_money))
    is_english = len(word) > 2 and re.search("[aeiou]", word) and list(word) != sorted(word)
    return _is_unit_or_scale(word, is_money) or bool(is_apart and is_english)


def _with_unit_as_symbol(text: re.Match[str]) -> str:
    unit = read_unit(_as_words(text[0]))
    if unit.nouns or len(unit.measures) != 1:
        return text[0]
    ((symbol, power),) = unit.measures
    return rf"\text{{{symbol}}}^{{{power}}}"


def _as_words(latex: str) -> str:
    for sign, name in _SIGNS.items():
        latex = re.sub(sign, f" {name} ", latex)
    latex = re.sub(rf"{TEXT_COMMAND}|{SPACE}|\\cdot", " ", latex).replace("{", "").replace("}", "")
    return re.sub(r"(?i)per cent\b|percentage( points?)?", "percent", latex.replace("²", "^2").replace("³", "^3"))

"""Compares two values. math-verify decides, but for the numbers that its rounding cannot tell apart."""

import functools
import itertools
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from jaxrl.rewards.spellings import plain_number

Readings = list[sympy.Basic | str]  # math-verify's: an expression if it finds one, and then the text itself

# Its own removal of units takes the variable off `4t`, and the scale off `3 \text{ million}`.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
_RATIONAL = re.compile(r"(-?)(?:([0-9]{1,100}(?:\.[0-9]{1,5})?)|\\[dt]?frac\{(-?[0-9]{1,100})\}\{([1-9][0-9]{0,99})\})")
_MULTIPLE_OF_A_ROOT = r"(?P<factor>[1-9][0-9]{0,8})? ?\\sqrt\{(?P<radicand>[1-9][0-9]{0,8})\}"
_SURDS = (
    re.compile(rf"(?P<minus>-?){_MULTIPLE_OF_A_ROOT}"),
    re.compile(rf"(?P<minus>-?)\\[dt]?frac\{{{_MULTIPLE_OF_A_ROOT}\}}\{{(?P<divisor>[1-9][0-9]{{0,8}})\}}"),
)
_DIGITS = 40
_ROUNDING = 2e-6  # Numbers further apart than this differ for math-verify too.
_FEWEST_DIGITS_OF_A_DECIMAL = 6  # that stands for a longer decimal
_FEWEST_DIGITS_OF_A_FRACTION = 4  # that stands for an endless one


def same_value(answer: str, label: str) -> bool:
    given, wanted = rational(answer), rational(label)
    if given is not None and wanted is not None:
        return given == wanted  # The usual case, which needs no parser.
    given, wanted = _signed_square(answer), _signed_square(label)
    if given is not None and wanted is not None:
        return given == wanted
    return same_readings(read_latex(answer), read_latex(label))


def same_readings(guess: Readings, gold: Readings) -> bool:
    if not (guess and gold):
        return False
    if _is_arithmetic(guess[0]) and _is_arithmetic(gold[0]):
        a, b = _number(guess[0]), _number(gold[0])
        if a is not None and b is not None and abs(a - b) > 1e-3 * max(1, abs(a)):
            return False  # math-verify would say so too, after trying to simplify their difference.
        if _exact(guess[0]).doit() == _exact(gold[0]).doit():
            return True
    if not verify(gold, guess, timeout_seconds=None):
        return False
    return not (_has_near_miss(guess[0], gold[0]) or (_is_false(guess[0]) and not _is_false(gold[0])))


def rational(latex: str) -> Fraction | None:
    """The value of a whole number, a fraction or a short decimal."""
    found = _RATIONAL.fullmatch(plain_number(latex) or latex)
    if not found:
        return None
    sign, number, top, bottom = found.groups()
    return (-1 if sign else 1) * Fraction(number or top) / int(bottom or 1)


def number_in(latex: str) -> float | None:
    """The value of LaTeX that is a real number."""
    readings = read_latex(latex)
    number = _number(readings[0]) if readings else None
    return None if number is None else float(number)


@functools.lru_cache(maxsize=4096)
def read_latex(latex: str) -> Readings:
    if not latex.strip():
        return []
    latex = plain_number(latex) or latex  # LaTeX misreads 025, 1 000, 1e3 and digits of other scripts.
    # With any other mode, a box that cannot be parsed is searched for a piece that can.
    return parse(rf"\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def read_prose(text: str) -> Readings:
    """The expression that math-verify takes for the text's answer."""
    return parse(text, [_LATEX, ExprExtractionConfig()], parsing_timeout=None)


def _signed_square(latex: str) -> Fraction | None:
    """x |x|, for a surd x such as `3\\sqrt{2}`. It is exact, and two surds are equal only if theirs are."""
    found = next(filter(None, (form.fullmatch(latex) for form in _SURDS)), None)
    if not found:
        return None
    factor = Fraction(int(found["factor"] or 1), int(found.groupdict().get("divisor", 1)))
    return (-1 if found["minus"] else 1) * factor**2 * int(found["radicand"])


def _is_arithmetic(value: sympy.Basic | str) -> bool:
    """Whether the value is made of numbers, square roots, pi and powers of ten, by sums and products."""
    if isinstance(value, sympy.Pow):
        is_power_of_ten = value.base == 10 and value.exp.is_Integer and abs(value.exp) < 1000
        return is_power_of_ten or (value.exp in (-1, sympy.S.Half) and _is_arithmetic(value.base))
    if isinstance(value, sympy.Add | sympy.Mul):
        return all(map(_is_arithmetic, value.args))
    return isinstance(value, sympy.Rational | sympy.Float) or value is sympy.pi


def _exact(value: sympy.Basic) -> sympy.Basic:
    """With each decimal as the fraction that was written."""
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)})


def _number(value: sympy.Basic | str) -> sympy.Float | None:
    """The real value of an expression, where each variable has some value that depends only on its name."""
    if not isinstance(value, sympy.Expr) or value.is_Matrix:
        return None
    point = {each: 1 + sympy.Rational(zlib.crc32(str(each).encode()), 2**32) for each in value.free_symbols}
    try:
        number = sympy.N(_exact(value).xreplace(point).doit(), _DIGITS)
    except Exception:  # SymPy raises all kinds for what it cannot work out.
        return None
    return sympy.Float(number, _DIGITS) if number.is_Float or number.is_zero else None


def _numbers(value: sympy.Basic | str) -> Iterator[sympy.Float]:
    """Those of an expression, or of the items of a tuple, a set, an interval, a matrix or an equation."""
    if isinstance(value, sympy.MatrixBase):
        yield from itertools.chain.from_iterable(map(_numbers, value))
    elif isinstance(value, sympy.Expr):
        if (number := _number(value)) is not None:
            yield number
    elif isinstance(value, sympy.Basic):
        yield from itertools.chain.from_iterable(map(_numbers, value.args))


def _has_near_miss(guess: sympy.Basic | str, gold: sympy.Basic | str) -> bool:
    """Whether a number in one is within math-verify's rounding of some number in the other, and yet is none of them."""
    if guess == gold:
        return False
    given, wanted = list(_numbers(guess)), list(_numbers(gold))
    for own, others in ((given, wanted), (wanted, given)):
        for number in own:
            near = [other for other in others if abs(number - other) < _ROUNDING]
            if near and not any(_rounds_to(number, other) or _rounds_to(other, number) for other in near):
                return True
    return False


def _rounds_to(number: sympy.Float, rounded: sympy.Float) -> bool:
    """Whether `rounded` is `number`, to enough significant digits."""
    if abs(number - rounded) <= abs(number) * 1e-25:
        return True
    short, long = (Decimal(str(each)).normalize().as_tuple() for each in (rounded, number))
    is_endless = len(long.digits) > 20
    fewest = _FEWEST_DIGITS_OF_A_FRACTION if is_endless else _FEWEST_DIGITS_OF_A_DECIMAL
    last_place = sympy.Rational(10) ** min(int(short.exponent), -6)
    digits = len(short.digits) + max(0, int(short.exponent) + 6) if rounded else 0  # 0.1 may have been 0.100000.
    return digits >= fewest and bool(abs(number - rounded) <= last_place / 2)


def _is_false(value: sympy.Basic | str) -> bool:
    """Whether it equates two different numbers, as in `5 = 6`, of which math-verify reads only the last."""
    equations = value.atoms(sympy.Eq) if isinstance(value, sympy.Basic) else ()
    for equation in equations:
        if all(map(_is_arithmetic, equation.args)):
            a, b = map(_number, equation.args)
            if a is not None and b is not None and abs(a - b) > 0.01 * abs(a):  # Models write 1/3 = 0.333.
                return True
    return False

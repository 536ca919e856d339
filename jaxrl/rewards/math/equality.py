"""Whether an answer is the label: in its value, and in its units where both have any."""

import re
from fractions import Fraction

from jaxrl.rewards.math.colons import compare_with_colons
from jaxrl.rewards.math.latex import parts_of, tidy
from jaxrl.rewards.math.quantities import Quantity, read_quantity, scaled
from jaxrl.rewards.math.units import read_unit
from jaxrl.rewards.math.values import rational, same_value

# Beside a label that is a plain number, the letter of `5m` or `30s` is far more often a unit than a variable.
_WRITTEN_CLOSE = read_unit("m g L s h V W J N K")


def same_answer(answer: str, label: str) -> bool:
    answer, label = tidy(answer), tidy(label)
    if rational(answer) is not None and rational(label) is not None:
        return same_value(answer, label)
    if answer and _without_spaces(answer) == _without_spaces(label):
        return True
    if (verdict := compare_with_colons(answer, label)) is not None:
        return verdict
    wanted = [read_quantity(part) for part in parts_of(label)]
    if not wanted:
        return False
    expected = _WRITTEN_CLOSE if rational(label) is not None else wanted[0].unit
    given = [read_quantity(part, expected) for part in parts_of(answer)]
    if not given or not all(each.value for each in (*given, *wanted)):
        return False
    if len(given) == len(wanted) == 1:
        return _same_quantity(given[0], read_quantity(parts_of(label)[0], given[0].unit))
    if len(wanted) == 1 and all(_same_quantity(each, wanted[0]) for each in given):  # 0.75 or 75%
        return True
    if not same_value(_listed(given), _listed(wanted)):
        return False
    in_other_units = (each for each in given if not all(each.unit.agrees_with(other.unit) for other in wanted))
    return all(any(_same_quantity(each, other) for other in wanted) for each in in_other_units)


def _same_quantity(given: Quantity, wanted: Quantity) -> bool:
    """25% is both 25 and 0.25, since labels have it either way."""
    if not given.unit.agrees_with(wanted.unit):
        return False
    if same_value(given.value, wanted.value):
        return True
    return given.unit.is_percent != wanted.unit.is_percent and same_value(_as_share(given), _as_share(wanted))


def _as_share(quantity: Quantity) -> str:
    return scaled(quantity.value, Fraction(1, 100)) if quantity.unit.is_percent else quantity.value


def _listed(quantities: list[Quantity]) -> str:
    return ", ".join(each.value for each in quantities)


def _without_spaces(latex: str) -> str:
    """But for those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(latex.split()))

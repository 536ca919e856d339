"""Decides the `math` reward. It has no time limit, so it runs in a worker that can be killed."""

import functools
import math
import re

import sympy

from jaxrl.data.thinking import after_last_thinking
from jaxrl.rewards.math.choices import choice_of_label, chosen_letter
from jaxrl.rewards.math.colons import compare_with_colons
from jaxrl.rewards.math.equality import same_answer
from jaxrl.rewards.math.hedging import final_answers
from jaxrl.rewards.math.latex import Claim, boxes_in, parts_of, tidy
from jaxrl.rewards.math.numbers import last_number, numbers_beside, plain_prose, stated_numbers, unit_at
from jaxrl.rewards.math.quantities import read_quantity
from jaxrl.rewards.math.values import number_in, rational, read_latex, read_prose, same_readings

_MOST_PARTS = 20  # of a label that is a worked solution
_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|\\[()]|and|or|[a-z]\s*=)*")
_SCIENTIFIC = re.compile(r"-?[\d.]+\s*\\(?:times|cdot)\s*10\^\{?-?\d+\}?")
_SMALLEST_CONVERSION = 1.5  # between two units


def is_correct(text: str, label: str) -> bool:
    """Whether the response ends on one answer, which equals the label. docs/rewards.md has the rules."""
    label = _answer_of_label(label)
    conclusion = after_last_thinking(text)
    if letter := choice_of_label(label):
        return (chosen_letter(conclusion) if conclusion.strip() else chosen_letter(text)) == letter
    if re.search(r"\d|\\boxed", conclusion):  # Otherwise its only answer is in the thinking.
        text = conclusion
    if boxes := boxes_in(text):
        return _is_boxed_right(text, boxes, label)
    if _is_one_number(label):
        # math-verify would work out `27 - 4`, and so pay a model for repeating the question.
        return _is_last_number_right(plain_prose(text), label)
    if tidy(text) == label:
        return True
    values = ", ".join(read_quantity(part).value for part in parts_of(label))
    return same_readings(read_prose(text), read_latex(values))


def _is_boxed_right(text: str, boxes: list[Claim], label: str) -> bool:
    last = boxes[-1]
    rest = plain_prose(text[last.end :])
    unit = unit_at(rest, 0)[0] if rest[:1] and not rest[0].isalpha() else ""  # which may follow the box
    parts = _count_parts(label) if len(boxes) > 1 else 1
    if parts == 1 or len(parts_of(tidy(last.answer))) >= parts:  # The last box is a whole answer by itself.
        parts = 1
        # A question may ask for a number of millions, and then the word stays outside the box.
        if not (same_answer(last.answer, label) or (unit and same_answer(last.answer + unit, label))):
            return False
    answers = final_answers(text, boxes, same_answer, parts)
    if len(answers) > parts or (parts > 1 and not same_answer(", ".join(answers), label)):
        return False
    if not read_quantity(f"1{unit}").unit.agrees_with(read_quantity(label).unit):
        return False
    others = [*numbers_beside(text, last), *(claim.answer for claim in stated_numbers(rest)[-1:])]
    own = [part + unit for answer in answers for part in parts_of(tidy(answer))]
    return not any(all(_is_rival(other, each) for each in own) for other in others)


def _is_last_number_right(text: str, label: str) -> bool:
    last = last_number(text)
    if not last or not same_answer(last.answer, label):
        return False
    others = list(numbers_beside(text, last))
    stated = stated_numbers(text)
    if stated and stated[-1].start == last.start:
        others += final_answers(text, stated, same_answer)[:-1]
    return not any(_is_rival(other, last.answer) for other in others)


def _is_rival(other: str, answer: str) -> bool:
    """Whether `other` is another answer, and not the same one in other units or with fewer digits."""
    if same_answer(other, answer):
        return False
    if compare_with_colons(other, answer) is False:
        return True
    first, second = read_quantity(answer), read_quantity(tidy(other))
    a, b = number_in(first.value), number_in(second.value)
    if a is None or b is None:
        return False
    has_another_unit = second.unit.measures and second.unit.measures != first.unit.measures
    if first.unit.is_percent != second.unit.is_percent:
        b = b / 100 if second.unit.is_percent else b * 100
    elif has_another_unit and max(abs(a), abs(b)) >= _SMALLEST_CONVERSION * min(abs(a), abs(b)):
        return False
    places = [len(found[1]) for each in (first, second) if (found := re.fullmatch(r"-?\d*\.(\d+)", each.value))]
    return not math.isclose(a, b, abs_tol=0.5 * 10.0 ** -min(places) if places else 0)


@functools.lru_cache(maxsize=4096)
def _answer_of_label(label: str) -> str:
    """A label may be a whole worked solution."""
    boxes = boxes_in(label)
    if not boxes:
        return tidy(label)
    joined = [boxes[-1]]
    for box in reversed(boxes[-_MOST_PARTS:-1]):
        if not _BETWEEN_PARTS.fullmatch(label, box.end, joined[0].start):
            break
        if not same_answer(box.answer, joined[0].answer):
            joined.insert(0, box)
    return tidy(", ".join(box.answer for box in joined))


def _is_one_number(label: str) -> bool:
    """Whether the label is a plain number, a time or a ratio, perhaps with a unit."""
    if rational(label) is not None or compare_with_colons(label, label) is not None:
        return True
    value = read_quantity(label).value
    readings = read_latex(value)
    return bool(_SCIENTIFIC.fullmatch(value) or (readings and isinstance(readings[0], sympy.Number)))


def _count_parts(label: str) -> int:
    """How many boxes the label may take: one for each item of a list, a set, a tuple or a plus-or-minus."""
    if len(parts := parts_of(label)) > 1 or rational(label) is not None:
        return len(parts)
    readings = read_latex(label)
    if readings and isinstance(readings[0], sympy.FiniteSet | sympy.Tuple | sympy.Interval):
        return 2 if isinstance(readings[0], sympy.Interval) else len(readings[0].args)
    return 1

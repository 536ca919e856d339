"""Decides the `math` reward. It has no time limit, so it runs in a worker that can be killed."""

import functools
import math
import re

import sympy

from jaxrl.data.thinking import after_last_thinking
from jaxrl.rewards.math.choices import choice_of_label, chosen_letter, without_choice
from jaxrl.rewards.math.colons import compare_with_colons
from jaxrl.rewards.math.equality import same_answer
from jaxrl.rewards.math.hedging import final_answers
from jaxrl.rewards.math.latex import Claim, boxes_in, parts_of, tidy, without_markup
from jaxrl.rewards.math.numbers import (
    ends_a_list,
    is_denied,
    last_number,
    number_in_its_place,
    numbers_beside,
    plain_prose,
    stated_numbers,
    unit_at,
    with_noun,
)
from jaxrl.rewards.math.quantities import read_quantity
from jaxrl.rewards.math.units import Unit
from jaxrl.rewards.math.values import number_in, rational, read_latex, read_prose, same_readings

_MOST_PARTS = 20  # of a label that is a worked solution
_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|\\[()]|and|or|[a-z]\s*=)*")
_PLACEHOLDER = re.compile(r"[.?\u2026 ]*|\\[lc]?dots|<?(?:your |final )*answer(?: here)?>?", re.IGNORECASE)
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
    if boxes := _boxed_answers(text, label):
        return _is_boxed_right(text, boxes, label)
    if _is_one_number(label):
        # math-verify would work out `27 - 4`, and so pay a model for repeating the question.
        return _is_last_number_right(plain_prose(text), label)
    if tidy(text) == label:
        return True
    values = ", ".join(read_quantity(part).value for part in parts_of(label))
    return same_readings(read_prose(text), read_latex(values))


def _boxed_answers(text: str, label: str) -> list[Claim]:
    """The boxes, less those that echo the prompt's, name a choice for a value, or only round their neighbour."""
    boxes = [box for box in boxes_in(text) if not _PLACEHOLDER.fullmatch(without_markup(box.answer))]
    values = [box._replace(answer=without_choice(box.answer)) for box in boxes]
    if values != boxes and _is_one_number(label):
        boxes = [box for box in values if box.answer] or boxes
    if len(boxes) > 1:
        for rounded, exact in ((-1, -2), (-2, -1)):
            if _is_rounding(boxes[rounded].answer, boxes[exact].answer) and same_answer(boxes[exact].answer, label):
                return [*boxes[:-2], boxes[-1]._replace(answer=boxes[exact].answer, start=boxes[-2].start)]
    return boxes


def _is_rounding(decimal: str, exact: str) -> bool:
    """Whether `decimal` stands for a fraction, a root or the like, to two places or more."""
    if not re.fullmatch(r"-?\d*\.\d{2,}", tidy(decimal)) or "\\" not in exact:
        return False
    return number_in(tidy(exact)) is not None and not _is_rival(decimal, tidy(exact))


def _is_boxed_right(text: str, boxes: list[Claim], label: str) -> bool:
    last = boxes[-1]
    if is_denied(text, last.start):
        return False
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
    own = [with_noun(part + unit, rest) for answer in answers for part in parts_of(tidy(answer))]

    def is_rival(other: str) -> bool:
        return all(_is_rival(other, each) for each in own)

    later = number_in_its_place(rest)
    return not any(map(is_rival, numbers_beside(text, last))) and not (later and all(map(is_rival, later)))


def _is_last_number_right(text: str, label: str) -> bool:
    last = last_number(text)
    if not last or not same_answer(last.answer, label) or ends_a_list(text, last):
        return False
    others = list(numbers_beside(text, last))
    stated = stated_numbers(text)
    if stated and stated[-1].start == last.start:
        others += final_answers(text, stated, same_answer)[:-1]
    return not any(_is_rival(other, with_noun(last.answer, text[last.end :])) for other in others)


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
    if first.unit.is_percent != second.unit.is_percent:  # a share of a whole that is not known here
        return False
    if second.unit != Unit() and second.unit != first.unit:
        is_far = max(abs(a), abs(b)) >= _SMALLEST_CONVERSION * min(abs(a), abs(b))
        if is_far or not second.unit.agrees_with(first.unit):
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

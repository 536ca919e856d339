"""What the `math` reward pays for, kind by kind, and a seeded search for answers that it gets wrong."""

import json
import random
import re
from decimal import Decimal
from pathlib import Path

import pytest

from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.math.verdict import is_correct
from jaxrl.rewards.types import Response

# Each line is a label, and then responses that are right (+) or wrong (-) for it.
CASES = r"""
12
+ \boxed{11}. Wait, I dropped a one. It is \boxed{12}.
+ The answer is \boxed{11}. Checking that, 11 fails. The answer is \boxed{12}.
+ Half is \boxed{6}, so the whole is \boxed{12}.
+ It is \boxed{11} or \boxed{12}. Final answer: \boxed{12}
+ <think>\boxed{11} or \boxed{13}</think>\boxed{12}
+ <think>It is \boxed{12}.</think>Done.
+ \boxed{11}<|im_end|><|im_start|>user Sure?<|im_end|><|im_start|>assistant \boxed{12}
+ \boxed{12}, that is, \boxed{\frac{24}{2}}
+ \boxed{12} or \boxed{12.0}
+ $4 \times 3$, or $\boxed{12}$
+ \boxed{12} hours, or 720 minutes
+ \boxed{12}, or 3 \times 4
+ \boxed{12}. The answer is 12.
+ \boxed{\boxed{12}}
+ The answer is 11. Oops, the answer is 12.
+ It is 12, not 13.
+ 4 times 3, or 12
+ It is 720 minutes, or 12 hours.
+ 12 in all
+ $2 \cdot 3!=\boxed{12}$
+ I must use \boxed{}. The answer is \boxed{12}, in \boxed{...} as asked.
+ \boxed{12}. If zero counted, the answer would be 13.
+ \boxed{12}. Hm, the answer is 13. No, 12 stands.
+ \boxed{12} pupils, or 30% of them
+ \boxed{12} eggs, or 2 cartons
+ \boxed{12} cents, or \$0.12
+ $x = \boxed{12}$ or $x = -2$, which we reject.
+ The width is \boxed{4} m. The perimeter is \boxed{12} m.
+ \boxed{\textbf{(D) } 12}
+ The answer is \boxed{D} \boxed{12}.
+ \boxed{12 \text{ T}}
+ \boxed{12\,\Omega}
+ \boxed{12\,\mu\text{s}}
+ \boxed{12 \text{ pages in 3 days}}
+ \boxed{\text{The answer is } 12}
+ It lasts 12s.
- It is between 11 and 12.
- The answers are 10, 11, 12
- \boxed{12}, though 13 is also possible.
- \boxed{12}. That is wrong, as it should be 13.
- It is not $\boxed{12}$.
- \boxed{11} and also \boxed{12}
- \boxed{11}, though \boxed{12} is also possible.
+ \boxed{12} hours, or 11 hours 60 minutes
+ There are 12 third graders.
+ \boxed{12} million
+ \boxed{\approx 12}
+ $\boxed{12}$, or $2^2 \cdot 3$
- $\boxed{12}$, or $6\sqrt{3}$
- \boxed{5 \quad 7}
- \boxed{12 \text{ fifths}}
+ So $2x = 24$, or $x = \boxed{12}$.
+ She needs 12 dozens of eggs.
+ It weighs 12g.
+ \boxed{\,12\ }
+ \boxed{x = 12}
+ \boxed{7 + 5 = 12}
+ \boxed{12 \text{ more apples}}
+ \boxed{12 apples}
+ \boxed{\textbf{12 km}}
+ \boxed{12\,m}
+ \boxed{12cm^2}
+ \boxed{12^{\text{th}}}
+ \boxed{\$12.00}
+ \boxed{1 \text{ dozen}}
+ \boxed{12 \text{ per thousand}}
- \(\boxed{11}\) or \(\boxed{12}\)
- \boxed{11} \boxed{12}
- \boxed{11} \boxed{12} \boxed{12}
- The answer is \boxed{11}. The answer is \boxed{12}.
- \boxed{11}. Wait, or maybe \boxed{12}.
- \boxed{11}, but it could also be \boxed{12}.
- If n is odd, then \boxed{11}. If n is even, then \boxed{12}.
- \boxed{11}. Alternatively, counting the ends, we get \boxed{12}.
- \boxed{12} or 13
- $\boxed{12}$ (or perhaps $13$)
- \boxed{12} apples, or 13 apples
- It is 11 or $\boxed{12}$.
- \boxed{12}. No, the answer is 13.
- <think>\boxed{12}</think>It is 13.
- \boxed{11 \text{ or } 12}
- \boxed{12 \text{ or 13}}
- \boxed{12 \text{ (or thirteen)}}
- \boxed{12 \text{ and a half}}
- \boxed{12 \text{ squared}}
- \boxed{\text{not } 12}
- \boxed{11 = 12}
- \boxed{12 \pm 1}
- \boxed{?? \frac{1}{2} ?? \frac{24}{2}}
- 11 or 12
- It is 11, or possibly 12.
- The answer is 11. The answer is 12.
- It is not 12.
- \boxed{12t}
- \boxed{12\mathrm{i}}
- \boxed{12 xy}
- \boxed{12k}
- \boxed{12 \text{ thousand}}
- \boxed{12 \text{ tenths}}
- \boxed{\$12M}
- \boxed{12万}
- It is 12 million.
- It is 1e12
- At 3:12
5h
+ \boxed{5 h}
+ \boxed{h \cdot 5}
+ It is $5h$.
- \boxed{5d}
- \boxed{5}
- It is $5d$.
- $\boxed{5h}$ or $6h$
8 \text{ cm}^2
+ \boxed{8}
+ \boxed{8 \text{ square centimetres}}
+ \boxed{8\,\mathrm{cm^{2}}}
+ It is 8 cm^2.
- \boxed{8 \text{ cm}}
- \boxed{8 \text{ m}^2}
- \boxed{8 \text{ apples}}
- \boxed{8} m^2
- It is 8 square feet.
60 km/h
+ \boxed{60 \text{ kilometers per hour}}
+ \boxed{60\ \text{km}\cdot\text{h}^{-1}}
- \boxed{60 \text{ mph}}
- \boxed{60\%}
6 \text{ m}
+ \boxed{6m}
- \boxed{6s}
\$40
+ \boxed{40 \text{ dollars}}
+ \boxed{\$40 \text{ per day}}
- \boxed{\$40} or \$41
- \boxed{40 \text{ cents}}
20^\circ C
+ \boxed{20 \text{ degrees}}
+ It is 20°C.
- \boxed{20^{\circ}\text{F}}
5 \text{ ft } 3 \text{ in}
+ \boxed{5 \text{ feet } 3 \text{ inches}}
+ \boxed{5 feet 3 inches}
- \boxed{5 \text{ m } 3 \text{ inches}}
31_4
+ \boxed{31_{4}}
+ \boxed{31}
- \boxed{31_5}
2500000
+ \boxed{2.5 \text{ million}}
+ \boxed{\$2.5M}
+ \boxed{25 \text{ hundred thousand}}
+ \boxed{2\frac{1}{2} \text{ million}}
+ About 2.5 million people.
+ \boxed{2.5} million
+ \boxed{2,\!500,\!000}
- \boxed{2.5 \text{ billion}}
7 million
+ \boxed{7000000}
- \boxed{7}
4.2 \times 10^{-15}
+ \boxed{4.20 \cdot 10^{-15}}
+ \boxed{42 \times 10^{-16} \text{ J}}
+ It is 4.2e-15.
- \boxed{4.3 \times 10^{-15}}
- \boxed{4.21 \times 10^{-15}}
- \boxed{0}
- \boxed{x = 4.2 \times 10^{-16}}
- It is $4.2 \times 10^{-18}$.
0
- \boxed{10^{-30}}
- \boxed{0.0000001}
(1, 2^{-70})
+ \boxed{(1, 4^{-35})}
- \boxed{(1, 2^{-71})}
10^{-20} x
- \boxed{10^{-21} x}
6.02 \times 10^{23}
+ \boxed{602 \times 10^{21}}
\frac{2}{3}
+ \boxed{0.666667}
+ \boxed{2:3}
+ \boxed{10:15}
+ \boxed{\frac{2}{3}}, or 67%
+ \boxed{\frac{2}{3}}, or 2:3
+ \boxed{\frac{2}{3}}, or 2 out of 3
+ \boxed{\frac{2}{3}}, or 2 in 3
+ \boxed{\frac{2}{3}} or \boxed{0.67}
- \boxed{\frac{2}{3}} or \boxed{0.68}
+ \boxed{\frac{2}{3}} or 0.67
- \boxed{0.67}
- \boxed{0.6666668}
- \boxed{\frac{2}{3}} or 3/4
3:45
+ \boxed{03:45}
+ \boxed{3\!:\!45 \text{ p.m.}}
+ We meet at 3:45.
- \boxed{1:15}
- \boxed{\frac{1}{15}}
- 3:15 or 3:45
8:20 \text{ p.m.}
+ \boxed{20:20}
+ \boxed{\text{8:20 PM}}
- \boxed{8:20\ \text{am}}
- At 8:20 a.m.
2:5
+ \boxed{4 : 10}
+ \boxed{\frac{2}{5}}
+ \boxed{2 \text{ to } 5}
- \boxed{5:2}
1:2:3
+ \boxed{2:4:6}
- \boxed{1:3:2}
- \boxed{\frac{1}{6}}
-1, 4
+ $x = \boxed{4}$ or $x = \boxed{-1}$
+ \[x_1 = \boxed{-1}\] \[x_2 = \boxed{4}\]
+ The discriminant is \boxed{25}, so x is \boxed{-1} and \boxed{4}.
+ One root is \boxed{4}. Dividing then gives \boxed{-1}.
+ \boxed{x = -1} and \boxed{x = 4}
+ \boxed{-1} and \boxed{4}, that is, \boxed{-1, 4}. So \boxed{4, -1}
+ \boxed{-1 \text{ m}, 4 \text{ m}}
- \boxed{4}
- \boxed{-1}, \boxed{4} and \boxed{5}
- \boxed{-1}. Wait, that is wrong: \boxed{4}
- \boxed{-1, 5} or \boxed{-1, 4}
- \boxed{-1} and \boxed{4}, or maybe 5
1 \pm \sqrt{2}
+ \boxed{1 + \sqrt{2}} and \boxed{1 - \sqrt{2}}
C
+ C
+ (C)
+ **C.** 40
+ The answer is (C).
+ **Answer:** C
+ The correct option is C, because A is too small.
+ A quick look shows that C is correct.
+ A is too small, and B too large. I choose C.
+ The answer is A. Wait, no. The answer is C.
+ Answer: (c)
+ <answer>C</answer>
+ {"answer": "C"}
+ #### C
+ Correct choice: **C**
+ The answer to this question is plainly C.
+ The answer would therefore be C.
+ Answer: C. Answer A ignores drag, and it is B that ignores mass.
+ It is \boxed{40}, which is option C.
- Option C is wrong.
- We can rule out (C).
- The answer is C, but D is possible too.
+ \boxed{\textbf{(C) }40}
+ \boxed{\text{Option C}}
+ \boxed{C: \text{both A and B}}
+ \boxed{c}
+ It is \boxed{40}, which is \boxed{C}.
- The answer is C or D.
- The answer is (B) or (C).
- The answer is C, D.
- The answer is C/D.
- The answer is C. Or maybe D.
- B or C is correct.
- The answer is B. The answer is C.
- The answer is not C.
- (A) 10 (B) 20 (C) 40
- Vitamin C helps.
- \boxed{C \text{ or } D}
- \boxed{C, D}
- \boxed{CD}
- \boxed{(C) 40 \quad (D) 50}
- \boxed{B} \boxed{C}
- \boxed{C}, or D
\text{(A)}
+ The answer is A because it fits.
+ \boxed{A}
- A close reading finds nothing.
- The answer is A bit unclear.
(B), (D)
+ \boxed{B, D}
- \boxed{B}
E. coli
- \boxed{E}
I
+ The answer is I.
- Answer: I do not know.
37.5
+ \boxed{37.5\%}
+ \boxed{37.5 \text{ percent}}
+ It is 37.5%.
- \boxed{0.375\%}
37.5\%
+ \boxed{37.5}
+ \boxed{\frac{3}{8}}
+ \boxed{0.375}, or 37.5%
- \boxed{0.375\%}
- \boxed{3750}
"""


def cases():
    label = ""
    for line in CASES.strip().splitlines():
        if line[:2] in ("+ ", "- "):
            yield line[2:], label, line[0] == "+"
        else:
            label = line


def test_each_kind_of_answer():
    assert [case for case in cases() if is_correct(*case[:2]) != case[2]] == []


@pytest.mark.parametrize("review", ["A) ignores drag.", "(A) ignores drag."])
def test_the_other_choices_may_be_reviewed_below_the_answer(review):
    assert is_correct(f"\\boxed{{C}}\n\n{review}", "C") and is_correct(f"**Answer: C**\n\n{review}", "C")


def test_the_reported_rows(shared_data):
    file = shared_data.parent / "cases" / "grading.jsonl"
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else pytest.skip(f"{file.name} is absent")
    assert [row for row in rows if is_correct(row["response"], row["answer"]) != row["expected"]] == []


def test_the_manuals_tables():
    manual = (Path(__file__).parents[2] / "docs" / "rewards.md").read_text()

    def rows(heading):
        lines = manual.partition(heading)[2].partition("\n#")[0].splitlines()
        return [line.split(" | ") for line in lines if line.startswith("| ")][1:]

    def quoted(cell):
        return re.findall("`(.*?)`", cell)

    shown = [(text, "6", row[1] == "Yes") for row in rows("### Hedging") for text in quoted(row[0])]
    for _, _, label, right, wrong in rows("### Equality"):
        shown += [(text, quoted(label)[0], cell is right) for cell in (right, wrong) for text in quoted(cell)]
    assert len(shown) > 40
    assert [case for case in shown if is_correct(*case[:2]) != case[2]] == []
    rewards = [(text, int(row[1])) for row in rows("## `dapo_math`") for text in quoted(row[0])]
    assert len(rewards) > 10
    assert [(text, dapo_math(Response(text, [], "stop", "310", {}))) for text, _ in rewards] == rewards


def test_nothing_without_the_labels_digits_is_paid():
    pieces = [
        r"\boxed{",
        r"\boxed{}",
        r"\text{",
        "}",
        " or ",
        ",",
        ":",
        ".",
        r"\%",
        " million",
        " cm",
        "=",
        "$",
        "x",
        "1",
    ]
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choice(["%s", r"\boxed{%s}"]) % "".join(rng.choices(pieces, k=rng.randint(0, 4)))
        label = rng.choice(["0", "47", "4, 7", "4:07", "47 cm", r"47\%", "4x", "(4, 7)", "D"])
        assert not is_correct(text, label), (text, label)


@pytest.mark.parametrize("repeated", [r"\boxed{", r"\boxed{7} ", "7 or ", "The answer is 7. ", "or ", " ", "(A) ", "$"])
@pytest.mark.parametrize("label", ["7", "B"])
def test_a_response_that_repeats_itself_is_graded(repeated, label):
    """A pattern that took more than linear time would not end."""
    assert is_correct("The answer" + repeated * 5000 + rf". Final answer: \boxed{{{label}}}", label)


UNITS = [("cm", "centimeters"), ("km", "kilometres"), ("kg", "kilograms"), ("min", "minutes"), ("ft", "feet")]
BOXED = [r"\boxed{%s}", r"So it is $\boxed{%s}$.", r"We add 2 and 3. \[\boxed{%s}\]", r"**Answer:** \(\boxed{%s}\)"]
UNBOXED = ["%s", "The answer is %s.", "Adding 2 and 3 to it, we get **%s**"]
HEDGES = [
    r"\boxed{%s} or \boxed{%s}",
    r"It is \(\boxed{%s}\), or maybe \(\boxed{%s}\).",
    "\\boxed{%s}\n\n\\boxed{%s}",
    r"The answer is \boxed{%s}. The answer is \boxed{%s}.",
    r"\boxed{%s \text{ or } %s}",
]


def with_a_changed_digit(rng, text):
    place = rng.choice([index for index, character in enumerate(text) if character.isdigit()])
    return text[:place] + rng.choice([digit for digit in "12345" if digit != text[place]]) + text[place + 1 :]


def random_answer(rng):
    """A label, its right forms and its wrong ones, and whether they can be read without a box."""
    n = rng.randint(11, 9999)
    (unit, spelled), (other_unit, _) = rng.sample(UNITS, 2)
    match rng.choice(["whole", "decimal", "fraction", "unit", "scale", "tiny", "time", "percent", "variable"]):
        case "whole":
            return str(n), [f"{n:,}", f"{n}.0", f"{n} {spelled}"], [f"-{n}", f"{n}0", f"{n} thousand"], True
        case "decimal":
            label = str(Decimal(n) / 100)
            return label, [f"{n / 100:.3f}"], [str(n), f"{label} million"], True
        case "fraction":
            top, bottom = rng.randint(1, 9), rng.choice([11, 13, 17])
            forms = [f"{top}/{bottom}", rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}"]
            return rf"\frac{{{top}}}{{{bottom}}}", forms, [f"{bottom}/{top}"], True
        case "unit":
            forms = [str(n), f"{n} {spelled}", rf"{n}\,\mathrm{{{unit}}}"]
            return rf"{n} \text{{ {unit}}}", forms, [f"{n} {other_unit}", rf"{n} \text{{ {unit}}}^2"], True
        case "scale":
            return f"{n}000000", [f"{n} million", rf"{n} \text{{ million}}"], [str(n), f"{n} billion"], True
        case "tiny":
            digits, power = Decimal(rng.randint(11, 99)) / 10, rng.randint(7, 40)
            forms = [f"{digits}e-{power}", rf"{digits:.2f} \cdot 10^{{-{power}}}"]
            return rf"{digits} \times 10^{{-{power}}}", forms, ["0", f"{digits}e-{power + 1}"], True
        case "time":
            hour, minute = rng.randint(1, 5), rng.randint(10, 29)
            forms = [f"{hour}:{minute} PM", f"{hour + 12}:{minute}"]
            return f"{hour}:{minute} p.m.", forms, [f"{hour}:{minute} a.m.", f"{2 * hour}:{2 * minute}"], True
        case "percent":
            share = Decimal(n) / 100
            return rf"{share}\%", [f"{share} percent", str(share), str(share / 100)], [rf"{share / 100}\%"], True
    letter, other = rng.sample("stdhmg", 2)
    return f"{n}{letter}", [rf"{n} \cdot {letter}"], [f"{n}{other}", str(n)], False


@pytest.mark.parametrize("seed", range(3))
def test_a_right_answer_passes_in_each_form_and_any_change_or_rival_fails(seed):
    rng = random.Random(seed)
    for _ in range(60):
        label, right, wrong, reads_unboxed = random_answer(rng)
        wrong.append(with_a_changed_digit(rng, label))
        frames = BOXED + UNBOXED * reads_unboxed
        for answer in [label, *right, *wrong]:
            response = rng.choice(frames) % answer
            assert is_correct(response, label) == (answer not in wrong), (response, label)
        answer, rival = rng.choice([label, *right]), wrong[-1]
        for pair in ((answer, rival), (rival, answer)):
            response = rng.choice(HEDGES) % pair
            assert not is_correct(response, label), (response, label)
        corrected = rf"\boxed{{{rival}}}. Wait, that is wrong. It is \boxed{{{answer}}}."
        assert is_correct(corrected, label), (corrected, label)


def test_a_choice_passes_in_each_form_and_any_other_or_a_rival_fails():
    frames = ["%s", "The answer is %s.", "Answer: %s", r"\boxed{%s}", r"So $\boxed{\text{%s}}$."]
    rng = random.Random(0)
    for _ in range(200):
        letter, other = rng.sample("ABCDEFGHIJ", 2)
        label = rng.choice(["%s", "(%s)", r"\text{(%s)}"]) % letter
        frame, form = rng.choice(frames), rng.choice(["%s", "(%s)", "%s) 14", "(%s) 14", "%s. 14"])
        assert is_correct(frame % (form % letter), label), (frame, form, letter)
        for answer in (form % other, f"{form % letter} or {form % other}", f"{form % other} or {form % letter}"):
            assert not is_correct(frame % answer, label), (frame % answer, label)

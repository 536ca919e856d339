"""The `dapo_math` reward (arXiv 2503.14476): the last `Answer:` line, compared with the label as text."""

import re

from jaxrl.rewards.spellings import plain_number
from jaxrl.rewards.types import Response

_LAST_ANSWER = re.compile(r".*answer\s*:\s*([^\n]*)", re.IGNORECASE | re.DOTALL)
_SEARCHED_CHARS = 300  # at the end of the response
# Deleted in this order. The words are Minerva's (arXiv 2206.14858), odd ones included, so that scores compare.
_DELETED = (
    *("an ", "a ", r"\$", r"\ ", " "),
    *("square", "ways", "integers", "dollars", "mph", "inches", "hours", "km", "units", "sue", "points", "feet"),
    *("minutes", "digits", "cents", "degrees", "cm", "gm", "pounds", "meters", "meals", "edges", "students"),
    *("childrentickets", "multiples", r"\text{s}", r"\text{.}", r"\text{}^2", r"\text{}^3", r"\text{}", r"\mathrm{th}"),
    *(r"^\circ", r"^{\circ}", r"\ldots", r"\dots", r"\;", r",\!", "{,}", '"'),
)


def dapo_math(response: Response) -> float:
    """1 if the answer and the label are the same text once normalised, and otherwise -1."""
    found = _LAST_ANSWER.match(response.graded_text[-_SEARCHED_CHARS:])
    label = normalise(response.answer)
    # Data sets and spreadsheets store 25 as 025, 25.0 or 2.5E+01.
    accepted = {label, plain_number(label)} - {""}
    return 1.0 if found and normalise(found[1]) in accepted else -1.0


def normalise(answer: str) -> str:
    """Strips an answer of all up to its last `=`, and of spaces, units, LaTeX wrappers and thousands commas."""
    answer = answer.rpartition("=")[2]
    for piece in _DELETED:
        answer = answer.replace(piece, "")
    if span := re.search(r"\$(.*?)\$", answer):
        answer = span[1]
    answer = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", answer)
    answer = re.sub(r"\\boxed\{(.*)\}", r"\1", answer)
    answer = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", answer)
    answer = re.sub(r"sqrt([^{])", r"sqrt{\1}", answer)
    answer = answer.replace("$", "").strip()
    digits = answer.replace(",", "")
    return digits if digits.isdigit() else answer

"""Tells a response that ends on one answer from one that offers several.

Only a response's last answer is ever compared with the label. So words that pass a hedge off as a correction gain a
policy nothing, and these rules can give a real correction the benefit of the doubt.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto

from jaxrl.rewards.math.latex import Claim

_CORRECTION = re.compile(
    r"\b(?:wait|no|not (?:right|correct|it)|oops|sorry|actually|hmm+|wrong|incorrect|mistakes?|errors?|forgot"
    r"|correct(?:ion|ed|ing)|I meant?|scratch that|hold on|second thought|instead|rather|however|but|again"
    r"|should (?:be|have)|overlook\w*|double.counted"
    r"|mis(?:read|calculat|count|sed)\w*|re-?(?:check|consider|calculat|comput|do|evaluat|examin|think|vis)\w*"
    r"|check\w*|verif\w+)\b|不对|等等|错|重新|更正"
    r"|<[|\uff5c]\w+|</s>|\[/INST\]|<start_of_turn>",  # A later turn has the last word.
    re.IGNORECASE,
)
_CONCLUSION = re.compile(
    r"\b(?:so|thus|hence|therefore|then|next|finally|step|answer|total|gives?|giving|get|which)\b|所以|因此|答案"
    r"|[\d)}]\s*=",
    re.IGNORECASE,
)
_DOUBT = r"(?:or|alternatively|maybe|perhaps|possibly|otherwise|(?:could|might|may|can) (?:also |well )?be)\b|或者?"
_FILLER = (
    r"(?:or|maybe|perhaps|possibly|else|also|even|rather|it(?:'s)?|is|be|could|might|may|the|answer|option|choice)\b"
    r"|[a-z]\s*="
)
_MARKUP = r"(?:[\s$*,:(]|\\[()\[\],;! ]|\\q?quad|\\text\s*\{|\})"
# Stands between two answers that are offered side by side.
_OR = rf"(?:{_DOUBT})(?:{_MARKUP}|{_FILLER})*"
_ENDS_IN_OR = re.compile(rf"(?<![a-z]){_OR}\Z", re.IGNORECASE)
_STARTS_WITH_OR = re.compile(
    rf"(?:{_MARKUP}|[.;?)])*(?:[a-z]+{_MARKUP}+)??(?:(?:but|though|although|it|the answer)\s+)*{_OR}", re.IGNORECASE
)
_OTHER_CASE = re.compile(
    r"\b(?:alternative(?:ly)?|another (?:possib|answer|option|interpretation)\w*|otherwise)\b"
    r"|(?:\A|[.;,\n])\s*(?:but |and |or )?if\b(?:[^.\n]|\.\d)*\Z",
    re.IGNORECASE,
)
_ADMISSION = re.compile(r"\b(?:wait|oops|wrong|incorrect|mistakes?|errors?|actually|final answer)\b", re.IGNORECASE)
_STARTS_WITH_BUT = re.compile(rf"(?:{_MARKUP}|[.;)])*(?:but|though|although|however){_MARKUP}+", re.IGNORECASE)
_IS_POSSIBLE_TOO = re.compile(
    r"[\w$*)\\ ]{0,20}?\b(?:also (?:be )?(?:possible|correct|valid|works)|(?:possible|works) too)"
)
_IS_DISMISSED = re.compile(r"[^.\n]*\b(?:extraneous|reject|discard|invalid|impossible|not valid|cannot|must be)")
_NEW_WORD = re.compile(r"(?<![\\a-z])(?!also|either|even|possib|quad)[a-z]{4,}")
_SENTENCE_END = re.compile(r"[.!?]\s")
_MOST_CLAIMS = 32  # that are compared, since each may need the parser
_NEARBY = 80  # characters
_LONG_WORK = 300  # characters between two answers, which are then no longer side by side


class _Link(Enum):
    """What a later answer is to the one before it."""

    RIVAL = auto()  # or another part of the same answer
    NEXT_STEP = auto()
    CORRECTION = auto()


def final_answers(text: str, claims: list[Claim], same: Callable[[str, str], bool], parts: int = 1) -> list[str]:
    """The different answers that the response ends on, in order. `parts` is how many the label has.

    It stops at one more than that, which is already wrong.
    """
    claims = claims[-_MOST_CLAIMS:]
    answers = [claims[-1].answer]
    for index in range(len(claims) - 2, -1, -1):
        earlier = claims[index]
        lead_in = text[max(claims[index - 1].end if index else 0, earlier.start - _NEARBY) : earlier.start]
        link = _link(_SENTENCE_END.split(lead_in)[-1], text[earlier.end : claims[index + 1].start])
        if len(answers) > parts or link is _Link.CORRECTION or (link is _Link.NEXT_STEP and len(answers) == parts):
            break
        if not any(earlier.answer == answer or same(earlier.answer, answer) for answer in answers):
            answers.insert(0, earlier.answer)
    return answers


def offered_beside(text: str, claim: Claim, before: re.Pattern[str], after: re.Pattern[str]) -> Iterator[str]:
    """What `or` and its like join to a claim. Each pattern has the group `answer`, and `before` ends the text."""
    lead_in = text[max(0, claim.start - 2 * _NEARBY) : claim.start]
    joint = _ENDS_IN_OR.search(lead_in)
    # `2x = 6, or x = 3` is a step of the working.
    if joint and "=" not in joint[0] and (found := before.search(lead_in[: joint.start()])):
        yield found["answer"]
    rest = text[claim.end : claim.end + 2 * _NEARBY]
    joint = _STARTS_WITH_OR.match(rest)
    if joint and (found := after.match(rest, joint.end())) and not _IS_DISMISSED.match(rest, found.end()):
        yield found["answer"]
    joint = _STARTS_WITH_BUT.match(rest)
    if joint and (found := after.match(rest, joint.end())) and _IS_POSSIBLE_TOO.match(rest, joint.end()):
        yield found["answer"]


def _link(lead_in: str, between: str) -> _Link:
    """`lead_in` is the start of the earlier answer's sentence."""
    if _ENDS_IN_OR.search(between[-_NEARBY:]) and len(between) < _LONG_WORK:
        return _Link.RIVAL
    if _STARTS_WITH_BUT.fullmatch(between):
        return _Link.RIVAL
    if _OTHER_CASE.search(between[-_LONG_WORK:]) and not _ADMISSION.search(between):
        return _Link.RIVAL
    if _CORRECTION.search(between) or ("final" in between.lower() and "final" not in lead_in.lower()):
        return _Link.CORRECTION
    was_the_answer = "answer" in lead_in.lower()
    has_another_subject = any(word not in lead_in.lower() for word in _NEW_WORD.findall(between.lower()))
    if len(between) >= _LONG_WORK or (not was_the_answer and (has_another_subject or _CONCLUSION.search(between))):
        return _Link.NEXT_STEP
    return _Link.RIVAL

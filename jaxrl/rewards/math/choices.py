"""Reads the letter that answers a multiple-choice question."""

import operator
import re

from jaxrl.rewards.math.hedging import final_answers, offered_beside
from jaxrl.rewards.math.latex import Claim, boxes_in, tidy, without_markup

# B, (B), B., or one of the last two and then the option's text.
_CHOICE = re.compile(
    r"(?:(?i:option|choice|answer):? )?"
    r"(?:[(\[] ?(?P<within>[A-Ja-j]) ?[)\]][.:]?|(?P<bare>[A-Ja-j])(?:\Z|[):]|\.(?![a-zA-Z]\.)|(?= \()| [-\u2013] ))"
    r" ?(?P<option>.*)",
    re.DOTALL,
)
_CHOICE_IN_FRONT = re.compile(r"\A\s*(\\\w+\{\s*)?\(?[A-J](?:[).:]|\Z|(?=\}))(?:\s|\\ )*(?(1)\})(?:\s|\\[ ,;])*")
_ANOTHER_CHOICE = re.compile(
    r"\A[,/ ]*[A-J]\W*\Z|(?<![\w(])\(?[A-J]\)|\b[A-J][.:] \S|\b(?i:or|maybe|perhaps) \(?[A-J]\b"
)
_MARKUP = r"(?:[\s*$_\"'`{(\[]|\\[(\[]|\\text(?:bf)?\{|\\math(?:rm|bf)\{)*+"
_CLOSING = r"(?:[*$_\"'`})\]]|\\[)\]])*"
# `A` and `I` are also words, and then another word follows.
_LETTER = (
    r"(?P<answer>[B-HJ]|[AI](?! (?!(?:is|or|and|because|since|as)\b)[a-z])|(?<=\()[a-j](?=\))|[a-j](?=\.?\s*\Z))"
    r"(?![\w']|\.[a-zA-Z]\.| ?[-+=^] ?\d)"
)
_IS = r"(?:(?:would|should|must|will) (?:\w+ )?be|is)(?: (?:therefore|thus|then|indeed|most likely|\w+ly),?)?"
_THEN_THE_LETTER = rf"[\s*\"]*+[:>=\uff1a]?{_MARKUP}(?i:option |choice )?{_MARKUP}{_LETTER}{_CLOSING}"
_STATED = re.compile(
    rf"(?i:\b(?:answer(?: to (?:the|this) \w+)?|option|choice)\b[\s*]*+{_IS}|\banswer\b(?! \(?[A-J]\)? [a-z])"
    r"|\b(?:correct|best|right) (?:option|choice)|\bfinal(?=:)|####"
    rf"|\bI(?:'ll| will| would|'d)? (?:choose|pick|select|go with)|答案[是为]?|选){_THEN_THE_LETTER}"
)
_IMPLIED = re.compile(rf"(?i:\bit(?: is|'s)){_THEN_THE_LETTER}")
_REJECTS = re.compile(
    r"\b(?:not|incorrect|wrong|false|rules? out|ruled out|eliminat\w+|exclud\w+)\b|n't", re.IGNORECASE
)
_CALLED_CORRECT = re.compile(rf"(?<!\w){_LETTER}{_CLOSING} is (?:the )?(?:correct|right|best|answer)\b")
_MENTIONED = re.compile(rf"(?:(?i:option|choice) \(?|(?<!\w)\(){_LETTER}\)?")
_BEFORE_OR = re.compile(rf"(?<!\w)(?P<answer>[A-J]){_CLOSING}(?:[.:]? [^\n.]{{1,20}}?)?[\s,.(]*\Z")
_AFTER_OR = re.compile(_MARKUP + _LETTER)
_OPTION = r"(?:(?!\b(?:not|neither|because|since|than|[A-J])\b)[^\n]){0,25}?"
_LISTED_NEXT = re.compile(rf"(?:(?:\s*(?:[,/&]|and\b))+|{_OPTION}\bor){_MARKUP}{_LETTER}(?! (?:is|are)\b)| *\(?[A-J]\)")
_LISTED_BEFORE = re.compile(rf"(?<!\w)[A-J]{_CLOSING}\s*(?:[,/&]|and){_MARKUP}\Z")


def choice_of_label(label: str) -> str | None:
    """The label's letter, if it is a choice. A small letter needs its brackets, or it is a variable."""
    found = _CHOICE.fullmatch(without_markup(label))
    if not found or (found["bare"] or "").islower():
        return None
    if _ANOTHER_CHOICE.search(found["option"]) or (found["bare"] and found["option"][:1].islower()):  # as in E. coli
        return None
    is_algebra = found["option"] and not (found["within"] or "").isupper() and found[0][1] not in ".)"
    return None if is_algebra else (found["within"] or found["bare"]).upper()


def without_choice(answer: str) -> str:
    """The value in an answer such as `\\textbf{(B)} 18`. Empty if it is only a choice."""
    return _CHOICE_IN_FRONT.sub("", answer).strip() if _letter_of(tidy(answer)) else answer


def chosen_letter(text: str) -> str | None:
    """The one choice that a response ends on, if there is one."""
    # A box with the option's value may stand beside the one with its letter.
    claims = [box._replace(answer=letter) for box in boxes_in(text) if (letter := _letter_of(tidy(box.answer)))]
    if claims:
        claims += [claim for claim in _claims(_STATED, text) if claim.start >= claims[-1].end]
    elif not any(_ANOTHER_CHOICE.search(without_markup(box.answer)) for box in boxes_in(text)):
        claims = sorted([*_claims(_STATED, text), *_claims(_CALLED_CORRECT, text)], key=operator.attrgetter("start"))
        claims = claims or _claims(_IMPLIED, text) or _bare_claims(text)
    if not claims:
        return None
    last = claims[-1]
    letters = {*final_answers(text, claims, operator.eq), *offered_beside(text, last, _BEFORE_OR, _AFTER_OR)}
    is_listed = _LISTED_NEXT.match(text, last.end) or _LISTED_BEFORE.search(text[: last.start][-20:])
    return last.answer if {letter.upper() for letter in letters} == {last.answer} and not is_listed else None


def _letter_of(answer: str) -> str | None:
    found = _CHOICE.fullmatch(without_markup(answer))
    if not found or _ANOTHER_CHOICE.search(found["option"]):
        return None
    return (found["within"] or found["bare"]).upper()


def _claims(pattern: re.Pattern[str], text: str) -> list[Claim]:
    return [Claim(found["answer"].upper(), found.start("answer"), found.end()) for found in pattern.finditer(text)]


def _bare_claims(text: str) -> list[Claim]:
    """For a response that states no answer: the lines that are a choice, or else the choices that it names."""
    lines = re.finditer(r"[^\n]+", text)
    claims = [Claim(letter, *line.span()) for line in lines if (letter := _letter_of(tidy(line[0])))]
    if not claims:
        sentences = [each for each in re.finditer(r"[^.\n]+", text) if not _REJECTS.search(each[0])]
        named = (found for each in sentences for found in _MENTIONED.finditer(text, *each.span()))
        claims = [Claim(found["answer"].upper(), *found.span()) for found in named]
    return claims if len({claim.answer for claim in claims}) == 1 else []

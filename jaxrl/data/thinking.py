"""Tells a model's thinking from its answer. Each family's marks are its own, so no template is needed to find them."""

import re
from typing import NamedTuple

from jaxrl.data.control_tokens import any_of

# What opens thinking, and what closes it.
TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}  # most; Gemma 4; Mistral

# gpt-oss's format, harmony, makes a turn of several messages: <|start|>assistant HEADER <|message|> BODY <|end|>
_START = "<|start|>assistant"
_ANALYSIS = "<|channel|>analysis<|message|>"
_FINAL = "<|channel|>final<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")
_HARMONY_OPENING = re.compile(r"<\|start\|>assistant(?:<\|channel\|>\w*(?:<\|message\|>)?)?\Z")

_MARKS = (*TAGS, *TAGS.values(), *_ENDS, "<|channel|>", "<|message|>")
_MARK = any_of(_MARKS)
_END_OF_MESSAGE = any_of(_ENDS)
_ENDS_OF_THINKING = (*TAGS.values(), _FINAL)  # In a long text, `find` is many times faster than a pattern.


class Split(NamedTuple):
    thinking: str  # with the marks that the model wrote
    answer: str
    reasoning: str  # the thinking without them


def opening_of(prompt: str, prefill: str = "") -> str:
    """The mark at the end of a prompt that has begun the model's turn, such as `<think>`. Plain prefill may follow."""
    prompt = prompt.removesuffix(_MARK.split(prefill)[-1]).rstrip()
    if header := _HARMONY_OPENING.search(prompt):
        return header[0]
    return next((tag for tag in TAGS if prompt.endswith(tag)), "")


def split_thinking(text: str, opening: str = "") -> Split:
    """Splits a turn that follows the mark `opening`."""
    if opening.startswith(_START) or text.startswith("<|channel|>"):
        return _split_channels(text, opening)
    tag = opening or next((tag for tag in TAGS if text.lstrip().startswith(tag)), "")
    if not tag:
        return Split("", text, "")
    thought, _, answer = text.partition(TAGS[tag])
    answer = answer.lstrip()
    return Split(text[: len(text) - len(answer)], answer, thought.lstrip().removeprefix(tag).strip())


def split_unfinished(text: str, opening: str = "") -> Split:
    """As `split_thinking`, but holds back whatever more text could still make part of a mark."""
    text = without_start_of(text, _MARKS)
    if opening.startswith(_START) and "<|message|>" not in opening + text:
        return Split("", "", "")
    return split_thinking(text, opening)


def without_start_of(text: str, marks: tuple[str, ...]) -> str:
    """`text` without an ending that is the start of one of `marks`."""
    cut = max((size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size])), default=0)
    return text[: len(text) - cut]


def after_first_thinking(text: str) -> str | None:
    """What follows the first end of thinking, or None if there is none."""
    ends = [start + len(mark) for mark in _ENDS_OF_THINKING if (start := text.find(mark)) >= 0]
    return text[min(ends) :] if ends else None


def after_last_thinking(text: str) -> str:
    """What follows the last end of thinking, or all the text if there is none."""
    ends = [start + len(mark) for mark in _ENDS_OF_THINKING if (start := text.rfind(mark)) >= 0]
    return text[max(ends, default=0) :]


def starts_thinking(text: str) -> bool:
    return text.lstrip().startswith((*TAGS, _ANALYSIS))


def _split_channels(text: str, opening: str) -> Split:
    """The answer has the bodies of the messages to the user, and the whole of each message to a tool."""
    if "<|message|>" not in opening + text and "<|channel|>" not in text:  # not harmony at all
        return Split("", text, "")
    thoughts = []
    answers = []
    for message in _END_OF_MESSAGE.split(opening + text):
        header, has_body, body = message.removeprefix("assistant").partition("<|message|>")
        if not has_body:
            continue
        if "to=" in header:
            answers.append(f"{_START}{header}<|message|>{body}<|call|>")
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        else:
            answers.append(body)
    reasoning = "\n\n".join(thoughts).strip()
    thinking = f"{_ANALYSIS}{reasoning}<|end|>{_START}{_FINAL}" if thoughts else ""
    return Split(thinking, "\n\n".join(answers), reasoning)

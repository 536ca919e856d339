"""Writes a turn's thinking in a template's own marks, where the template would drop it or its prompt opens it."""

from typing import NamedTuple

from jaxrl.data.supervised.rows import THINKING_KEYS
from jaxrl.data.thinking import TAGS, after_first_thinking, opening_of, split_thinking, starts_thinking
from jaxrl.data.types import Message

_THINK = "<think>"
_HARMONY = "<|channel|>"
_FORMS = {
    _THINK: "<think>\n{}\n</think>\n\n",
    "<|channel>thought": "<|channel>thought\n{}\n<channel|>",
    "[THINK]": "[THINK]{}[/THINK]",
    _HARMONY: "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
}
_PROMPT_END = 64  # characters that can hold its last mark


class Thinking(NamedTuple):
    words: str
    as_written: str = ""  # with its marks and the white space after them, if it came from the message's content


class ThinkingStyle:
    """How the template with this `source` marks thinking. One that has no marks gets `<think>`."""

    def __init__(self, source: str, *, is_enabled: bool) -> None:
        self._tag = next((tag for tag in _FORMS if tag in source), _THINK)
        self._is_enabled = is_enabled

    def for_template(self, message: Message) -> Message:
        """Moves thinking out of the content, unless it is in `<think>` and the template reads that."""
        content = message["content"]
        if message["role"] != "assistant" or after_first_thinking(content) is None:
            return message
        is_opened = starts_thinking(content) or content.startswith(_HARMONY)
        if self._tag == _THINK and (not is_opened or content.lstrip().startswith(_THINK)):
            return message
        # Without an opening mark of its own, it is a response whose prompt had one.
        opening = "" if is_opened else next((tag for tag in TAGS if TAGS[tag] in content), "")
        _, answer, reasoning = split_thinking(content, opening)
        return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})

    def separate(self, message: Message, prompt: str) -> tuple[Thinking | None, Message]:
        """Returns the message's thinking, and the message without it. `prompt` is what the message follows."""
        for key in THINKING_KEYS:
            if isinstance(text := message.get(key), str) and text.strip():
                return Thinking(text.strip()), {key: message[key] for key in message if key not in THINKING_KEYS}
        if TAGS[_THINK] not in message["content"]:
            return None, message
        as_written, answer, words = split_thinking(message["content"], _opened_by(prompt))
        return (Thinking(words, as_written), message | {"content": answer}) if as_written else (None, message)

    def is_off(self, prompt: str) -> bool:
        return not self._is_enabled or prompt[-_PROMPT_END:].rstrip().endswith(tuple(TAGS.values()))

    def to_write(self, thinking: Thinking | None, prompt: str) -> str:
        """What comes between `prompt` and the answer. Thinking that the prompt opens is always closed."""
        opened = _opened_by(prompt)
        if not opened:
            if thinking is None or self.is_off(prompt):
                return ""
            return thinking.as_written or _FORMS[self._tag].format(thinking.words)
        line_break = "\n" if prompt.endswith("\n") else ""
        if thinking and thinking.as_written.lstrip().startswith(opened):
            return thinking.as_written.partition(opened)[2].removeprefix(line_break)
        if thinking and thinking.as_written:
            return thinking.as_written
        after = 2 * line_break if opened == _THINK else ""
        return f"{thinking.words if thinking else ''}{line_break}{TAGS[opened]}{after}"


def _opened_by(prompt: str) -> str:
    opening = opening_of(prompt[-_PROMPT_END:])
    return opening if opening in TAGS else ""

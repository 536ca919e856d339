"""A turn's thinking, for the templates that would drop it or that open it in their generation prompt."""

from typing import NamedTuple

from jaxrl.data.supervised.rows import THINKING_KEYS
from jaxrl.data.types import Message

_OPEN = "<think>"
_CLOSE = "</think>"
_PROMPT_END = 64  # characters that can hold its last tag


class Thinking(NamedTuple):
    text: str
    is_closed: bool  # it came from the message's content, with its `</think>` and the white space after that

    @property
    def words(self) -> str:
        """What a template that keeps the thinking has to show."""
        return self.text.strip().removeprefix(_OPEN).removesuffix(_CLOSE).strip() or _CLOSE


def separate_thinking(message: Message, prompt: str) -> tuple[Thinking | None, Message]:
    """Returns the message's thinking, and the message without it. `prompt` is what the message follows."""
    for key in THINKING_KEYS:
        if isinstance(text := message.get(key), str) and text.strip():
            return Thinking(text.strip(), False), {key: message[key] for key in message if key not in THINKING_KEYS}
    content = message["content"]
    if _CLOSE not in content or not (_ends_with(prompt, _OPEN) or content.lstrip().startswith(_OPEN)):
        return None, message
    answer = content.partition(_CLOSE)[2].lstrip()
    return Thinking(content[: len(content) - len(answer)], True), message | {"content": answer}


def thinking_is_off(prompt: str) -> bool:
    return _ends_with(prompt, _CLOSE)


def thinking_to_write(thinking: Thinking | None, prompt: str) -> str:
    """What comes between `prompt` and the answer. Thinking that the prompt opens is closed, even if there is none."""
    if thinking_is_off(prompt):
        return ""
    if not _ends_with(prompt, _OPEN):
        if thinking is None:
            return ""
        return thinking.text if thinking.is_closed else f"{_OPEN}\n{thinking.text}\n{_CLOSE}\n\n"
    line_break = "\n" if prompt.endswith("\n") else ""
    if thinking and thinking.is_closed:
        _, opened, rest = thinking.text.partition(_OPEN)
        return rest.removeprefix(line_break) if opened and thinking.text.lstrip().startswith(_OPEN) else thinking.text
    return f"{thinking.text if thinking else ''}{line_break}{_CLOSE}{2 * line_break}"


def _ends_with(prompt: str, tag: str) -> bool:
    return prompt[-_PROMPT_END:].rstrip().endswith(tag)

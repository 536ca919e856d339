"""The chat template as episodes use it: the tokens of a prompt or a reply, and the calls in the model's turn."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.data.messages import for_template, read_message
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.text import text_of
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.tool_formats import FORMATS, ParsedTurn, ToolCall, ToolFormat, read_calls, split_thinking

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

# Placeholders for two messages, to find what the template puts around them.
_SAID = "\0said\0"
_REPLIED = "jaxrl-replied"
_EARLIER_TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAID}]
_PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "jaxrl_probe", "description": "A probe.", "parameters": _PROBE_PARAMETERS},
}
_PROBE_CALL = ToolCall("probe_0", "jaxrl_probe", {"key": "value"})

# Goes inside the spelling of a token that is to stay text. The two sides are then tokenised apart.
_BREAK = "\ufdd0"
_ROLE_MARKER = re.compile("<[|\uff5c].*[|\uff5c]>")  # DeepSeek's are not declared as special
_OPENING_TOKENS = 8  # at the end of a prompt, that can hold its `<think>`


@dataclass
class Chat:
    """Earlier turns are never rendered again: a template may drop parts of them, and the cost would grow with them."""

    tokenizer: "PreTrainedTokenizerBase"
    renderer: PromptRenderer
    _shown_roles: dict[str, bool] = field(default_factory=dict)

    def prompt_tokens(self, messages: list[Message], tools: list[ToolSchema] | None = None) -> list[int]:
        """Returns the tokens of a new prompt. Special tokens in `messages` and `tools` stay text."""
        text = self.renderer.render(self._as_text(messages), "a prompt", _broken(tools, self._special_tokens))
        first, *others = text.split(_BREAK)
        return self.renderer.encode([first])[0] + self._encode(others)

    def reply_tokens(self, messages: list[Message], after: int | None) -> list[int]:
        """Returns the tokens that close the model's turn, give `messages`, and open the model's next.

        `after` is the stop token that the model wrote, which the template is not to repeat.
        """
        for message in messages:
            self.check_second_turn(message["role"])
        text = self._render_reply(self._as_text(messages))
        ended = "" if after is None else self.tokenizer.decode([after])
        if ended and not text.startswith(ended) and self.tool_format and ended == self.tool_format.end_tokens[0]:
            ended = self.tool_format.end_tokens[1]
        return self._encode(text.removeprefix(ended).split(_BREAK))

    def shows_reply(self, role: str) -> bool:
        """Whether the template can show a message of this role after a turn of the model's."""
        if role not in self._shown_roles:
            try:
                shown = _REPLIED in self._render_reply([{"role": role, "content": _REPLIED, "tool_call_id": "0" * 9}])
            except UserError:
                shown = False
            self._shown_roles[role] = shown
        return self._shown_roles[role]

    def check_second_turn(self, role: str = "user") -> None:
        """Refuses a template that cannot show a reply to the model."""
        if not self.shows_reply(role):
            self._render_reply([{"role": role, "content": _REPLIED}])  # for the template's own error, if it has one
            raise UserError(
                f"The chat template cannot show a second turn with a `{role:.40}` message. "
                "Give one that can in data.chat_template."
            )

    def check_tools(self) -> ToolFormat:
        """Refuses a template that cannot do function calling."""
        if not self._shows_tools:
            raise UserError("The chat template does not show tools to the model. Give one in data.chat_template.")
        if not self.tool_format:
            raise UserError(
                "The chat template writes tool calls in a format that jaxrl cannot read. It reads those of Qwen, "
                "Hermes, Llama 3 and DeepSeek-V4."
            )
        return self.tool_format

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format that reads back a call which the template wrote, if any does."""
        called = ParsedTurn("", "", "", [_PROBE_CALL]).message()
        messages = [{"role": "user", "content": _SAID}, *for_template([read_message(called)])]
        try:
            text = self.renderer.render(messages, "a tool call", [_PROBE_TOOL]).partition(_SAID)[2]
        except UserError:
            return None
        # Where the model's own text starts and ends is not known, so try each stretch between special tokens.
        stretches = re.split(f"(?:{self._special_tokens.pattern})", text)
        for form in FORMATS.values():
            if any(read_calls(stretch, form, "probe")[1] == [_PROBE_CALL] for stretch in [text, *stretches]):
                return form
        return None

    def parse_turn(
        self, text: str, given: np.ndarray, id_prefix: str, tools: list[ToolSchema] | None = None, *, calls: bool = True
    ) -> ParsedTurn:
        """Reads the model's `text`, which followed the tokens `given`. With `calls` off, it looks for none."""
        opened = text_of(self.tokenizer, given[-_OPENING_TOKENS:]).rstrip().endswith("<think>")
        thinking, answer = split_thinking(text, opened=opened)
        if not calls or not self.tool_format:
            return ParsedTurn(thinking, answer, answer, [])
        return ParsedTurn(thinking, answer, *read_calls(answer, self.tool_format, id_prefix, tools))

    def partial_turn(self, text: str, given: np.ndarray, *, calls: bool = True) -> tuple[str, str]:
        """The reasoning and the content of an unfinished turn that are safe to send already.

        Both only grow with `text`, and are prefixes of the `reasoning` and the message's `content` that `parse_turn`
        gives for the whole turn.
        """
        marks = ["<think>", "</think>"]
        turn = self.parse_turn(_without_start_of(text.rstrip("\ufffd"), marks), given, "", calls=False)
        content = turn.answer
        if calls and self.tool_format:
            openings = ["<tool_call>", "<|python_tag|>", "<\uff5cDSML\uff5c"]
            content = re.split("|".join(map(re.escape, openings)), content)[0]
            content = "" if content.lstrip().startswith("{") else _without_start_of(content, openings)
        return turn.reasoning, content.rstrip()

    def _render_reply(self, messages: list[Message]) -> str:
        """The template's text from the end of the model's turn to the start of its next."""
        # Some tokenizers have a template of its own for conversations with tools.
        tools = [_PROBE_TOOL] if any(message["role"] == "tool" for message in messages) else None
        return self.renderer.render([*_EARLIER_TURNS, *messages], "a second turn", tools).partition(_SAID)[2]

    def _encode(self, texts: list[str]) -> list[int]:
        return [token for text in texts for token in self.tokenizer.encode(text, add_special_tokens=False)]

    def _as_text(self, messages: list[Message]) -> list[Message]:
        return [
            _broken(message, self._template_tokens if message["role"] == "tool" else self._special_tokens)
            for message in for_template(messages)
        ]

    @cached_property
    def _shows_tools(self) -> bool:
        return _PROBE_CALL.name in self.renderer.render(_EARLIER_TURNS[:1], "a prompt with tools", [_PROBE_TOOL])

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Those that no message may spell. A prompt may still name tags such as `<think>`."""
        return _any_of(self._added_tokens(""))

    @cached_property
    def _template_tokens(self) -> re.Pattern[str]:
        """Those that a tool may not spell: also every token that the template has, such as `</tool_response>`."""
        return _any_of(self._added_tokens(self.renderer.template_source))

    def _added_tokens(self, also_in: str) -> Iterable[str]:
        for token in self.tokenizer.added_tokens_decoder.values():
            text = token.content
            if len(text.strip()) > 1 and (token.special or _ROLE_MARKER.fullmatch(text) or text in also_in):
                yield text


def _without_start_of(text: str, marks: list[str]) -> str:
    cut = max((size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size])), default=0)
    return text[: len(text) - cut]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _broken(value: Any, tokens: re.Pattern[str]) -> Any:
    """`value`, with a break inside each of `tokens` that any text in it spells."""
    if isinstance(value, str):
        value = value.encode(errors="replace").decode()  # The tokenizer refuses half of a character.
        count = 1
        while count:  # One token's spelling may hold another's.
            value, count = tokens.subn(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        return value
    if isinstance(value, dict):
        return {_broken(key, tokens): _broken(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, tokens) for item in value]
    return value

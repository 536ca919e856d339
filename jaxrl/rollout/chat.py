"""The chat template as episodes use it: the tokens of a prompt or a reply, and the calls in the model's turn."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.data.control_tokens import control_tokens
from jaxrl.data.dialects import PROBE_TOOL
from jaxrl.data.messages import for_template, read_message
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.text import text_of
from jaxrl.data.thinking import opening_of, split_thinking, split_unfinished
from jaxrl.data.token_checks import TokenChecks
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.tool_formats import FORMATS, ParsedTurn, ToolCall, ToolFormat, before_calls, read_calls

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

# Placeholders for two messages, to find what the template puts around them.
_SAID = "\0said\0"
_REPLIED = "jaxrl-replied"
_EARLIER_TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SAID}]
_PROBE_CALL = ToolCall("probe_0", "jaxrl_probe", {"key": "value"})

# Goes inside the spelling of a token that is to stay text. The two sides are then tokenised apart.
_BREAK = "\ufdd0"
_OPENING_TOKENS = 32  # at the end of a prompt, that can hold a mark such as `<think>`


@dataclass
class Chat:
    """Earlier turns are never rendered again: a template may drop parts of them, and the cost would grow with them."""

    tokenizer: "PreTrainedTokenizerBase"
    renderer: PromptRenderer
    vocab_size: int | None = None  # of the model. Text with a token beyond it is refused.
    _shown_roles: dict[str, bool] = field(default_factory=dict)

    def prompt_tokens(self, messages: list[Message], tools: list[ToolSchema] | None = None) -> list[int]:
        """Returns the tokens of a new prompt. Special tokens in `messages` and `tools` stay text."""
        text = self.renderer.render(self._as_text(messages), "a prompt", _broken(tools, self._special_tokens))
        first, *others = text.split(_BREAK)
        return self._checked(self.renderer.encode([first])[0] + self._encode(others), "a prompt")

    def reply_tokens(self, messages: list[Message], after: int | None, calls: Sequence[ToolCall] = ()) -> list[int]:
        """Returns the tokens that close the model's turn, give `messages`, and open the model's next.

        `after` is the stop token that the model wrote, which the template is not to repeat. `calls` are those of
        that turn, whose names and ids some templates print beside the results.
        """
        for message in messages:
            self.check_second_turn(message["role"])
        text = self._render_reply(self._as_text(_answering(messages, calls)))
        ended = "" if after is None else self.tokenizer.decode([after])
        if ended and not text.startswith(ended) and self.tool_format and ended in self.tool_format.end_tokens:
            ended = next(filter(text.startswith, self.tool_format.end_tokens), "")
        return self._checked(self._encode(text.removeprefix(ended).split(_BREAK)), "a reply")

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
                "Hermes, Llama 3, DeepSeek, GLM, Gemma 4, gpt-oss, Kimi K2, Mistral and Olmo 3."
            )
        return self.tool_format

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format that reads back a call which the template wrote, if any does."""
        called = ParsedTurn("", "", "", [_PROBE_CALL]).message()
        messages = [{"role": "user", "content": _SAID}, *for_template([read_message(called)])]
        try:
            text = self.renderer.render(messages, "a tool call", [PROBE_TOOL]).partition(_SAID)[2]
        except UserError:
            return None
        # Where the model's own text starts and ends is not known, so try each stretch between special tokens.
        edges = {0, len(text), *(edge for token in self._special_tokens.finditer(text) for edge in token.span())}
        stretches = [text[start:end] for start, end in itertools.combinations(sorted(edges), 2)]
        for form, stretch in itertools.product(FORMATS.values(), stretches):
            read = [(call.name, call.arguments) for call in read_calls(stretch, form, "probe")[1]]
            if read == [(_PROBE_CALL.name, _PROBE_CALL.arguments)]:
                return form
        return None

    def parse_turn(
        self, text: str, given: np.ndarray, id_prefix: str, tools: list[ToolSchema] | None = None, *, calls: bool = True
    ) -> ParsedTurn:
        """Reads the model's `text`, which followed the tokens `given`. With `calls` off, it looks for none."""
        thinking, answer, reasoning = split_thinking(text, self._opening(given))
        if not calls or not self.tool_format:
            return ParsedTurn(thinking, answer, answer, [], reasoning)
        return ParsedTurn(thinking, answer, *read_calls(answer, self.tool_format, id_prefix, tools), reasoning)

    def partial_turn(self, text: str, given: np.ndarray, *, calls: bool = True) -> tuple[str, str]:
        """The reasoning and the content of an unfinished turn that are safe to send already.

        Both only grow with `text`, and are prefixes of the `reasoning` and the message's `content` that `parse_turn`
        gives for the whole turn.
        """
        opening = self._opening(given)
        _, content, reasoning = split_unfinished(text.rstrip("\N{REPLACEMENT CHARACTER}"), opening)
        # The end of a call in harmony is not the model's own text, and moves as the call grows.
        if self.tool_format and (calls or self.tool_format is FORMATS["harmony"]):
            content = before_calls(content, self.tool_format)
        return reasoning, content.rstrip()

    def _opening(self, given: np.ndarray) -> str:
        prefill = self.renderer.prefill
        return opening_of(text_of(self.tokenizer, given[-_OPENING_TOKENS - len(prefill.encode()) :]), prefill)

    def _render_reply(self, messages: list[Message]) -> str:
        """The template's text from the end of the model's turn to the start of its next."""
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", messages))
        if results and self.tool_format and self.tool_format.before_results:
            return self._render_results(results, messages[len(results) :], self.tool_format.before_results)
        conversation = [*_EARLIER_TURNS, *messages]
        if any(message["role"] == "tool" for message in messages):
            # Some tokenizers have a template of its own for conversations with tools.
            text = self.renderer.render(conversation, "a second turn", [PROBE_TOOL]).partition(_SAID)[2]
            if _PROBE_CALL.name not in text:  # Mistral's lists the tools before the last question.
                return text
        return self.renderer.render(conversation, "a second turn").partition(_SAID)[2]

    def _render_results(self, results: list[Message], later: list[Message], end_of_calls: str) -> str:
        """For a template that shows a result only after its call."""
        calls = [
            {"id": str(i), "type": "function", "function": {"name": result.get("name") or "unknown", "arguments": {}}}
            for i, result in enumerate(results)
        ]
        conversation: list[Message] = [
            {"role": "user", "content": _SAID},
            {"role": "assistant", "content": "", "tool_calls": calls},
            *(result | {"tool_call_id": str(i)} for i, result in enumerate(results)),
            *later,
        ]
        text = self.renderer.render(conversation, "a second turn", [PROBE_TOOL], as_written=True).partition(_SAID)[2]
        return "".join(text.partition(end_of_calls)[1:])

    def _checked(self, tokens: list[int], place: str) -> list[int]:
        TokenChecks(self.tokenizer, self.vocab_size).refuse_unknown(tokens, place)
        return tokens

    def _encode(self, texts: list[str]) -> list[int]:
        return [token for text in texts for token in self.tokenizer.encode(text, add_special_tokens=False)]

    def _as_text(self, messages: list[Message]) -> list[Message]:
        return [
            _broken(message, self._template_tokens if message["role"] == "tool" else self._special_tokens)
            for message in for_template(messages)
        ]

    @cached_property
    def _shows_tools(self) -> bool:
        return _PROBE_CALL.name in self.renderer.render(_EARLIER_TURNS[:1], "a prompt with tools", [PROBE_TOOL])

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Those that no message may spell. A prompt may still name tags such as `<think>`."""
        return control_tokens(self.tokenizer)

    @cached_property
    def _template_tokens(self) -> re.Pattern[str]:
        """Those that a tool may not spell: also every token that the template has, such as `</tool_response>`."""
        return control_tokens(self.tokenizer, also_in=self.renderer.template_source)


def _answering(messages: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """Gives each result its call's name and id. Those whose id is no call's answer the others in order."""
    by_id = {call.id: call for call in calls}
    claimed = {str(message.get("tool_call_id")) for message in messages}
    others = (call for call in calls if call.id not in claimed)

    def answering(result: Message) -> Message:
        call = by_id.get(str(result.get("tool_call_id"))) or next(others, None)
        return result | {"tool_call_id": call.id, "name": call.name or result.get("name", "")} if call else result

    return [answering(message) if message["role"] == "tool" else message for message in messages]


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

"""Finds the assistant's turns in the text that a chat template gives.

Each turn is learned after exactly the prompt that it would be sampled from: the earlier messages, rendered with the
generation prompt. Turns share one text for as long as each prompt continues the text before it. Nothing is found by
searching for a message's words, and a template's `{% generation %}` marks are not needed.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from jaxrl.config import DataConfig
from jaxrl.data.messages import for_template, tool_name
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.supervised.thinking import ThinkingStyle
from jaxrl.data.supervised.types import Continuation, Conversation, Span
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")

# Placeholders, to find what the template puts around a message.
_ASKED = "jaxrl-asked"
_SAID = "jaxrl-said"
_BEFORE_RESULTS = "<|observation|>"  # GLM's, which has no end-of-turn token and stops at the next speaker's


class MarkedText(NamedTuple):
    text: str
    trained: list[Span]


class _Frame(NamedTuple):
    """What a template puts around a turn of the assistant's."""

    prompt_token: str = ""  # a special token that its prompts have
    lead: str = ""  # white space between the generation prompt and the turn's words
    closing: str = ""  # all that follows them
    through_end_token: str = ""  # the closing up to its end-of-turn token; empty if it has none
    next_speaker: str = ""  # the stop token that opens the user's next turn, where the closing is empty


class TurnMarker:
    """`stop_tokens` are the ids that end a response, and `now` is the time that templates see."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: "PreTrainedTokenizerBase",
        stop_tokens: Sequence[int],
        now: datetime | None = None,
    ) -> None:
        self._config = config
        self._with_settings = PromptRenderer(config, tokenizer, now).with_settings
        self.renderer = PromptRenderer(replace(config, prompt_template="{prompt}", system_prompt=""), tokenizer, now)
        self._warned: set[str] = set()
        stops = [tokenizer.decode([token]) for token in stop_tokens]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._frame = self._probe(stops, special) if config.chat else _Frame()
        own_end = self._frame.through_end_token or self._frame.next_speaker
        self._end_of_turn = own_end or tokenizer.eos_token or next(iter(stops), "")
        self._end_of_calls = _BEFORE_RESULTS if _BEFORE_RESULTS in stops else self._end_of_turn
        is_enabled = config.template_args.get("enable_thinking") is not False
        self._thinking = ThinkingStyle(self.renderer.template_source if config.chat else "", is_enabled=is_enabled)
        if not self._end_of_turn:
            raise UserError("The model has no token that ends a response. Name one in rollout.stop_tokens.")

    def mark(self, content: Conversation | Continuation, place: str) -> list[MarkedText]:
        """The texts that hold the turns to learn, each with its end-of-turn token."""
        if isinstance(content, Continuation):
            return [self._mark_continuation(content, place)]
        messages = list(map(self._thinking.for_template, for_template(content.messages)))
        first = content.trained[0]
        if not content.has_prompt_settings:
            messages = [*self._with_settings(messages[:first]), *messages[first:]]
        added = len(messages) - len(content.messages)  # a system message
        texts: list[MarkedText] = []
        for position in content.trained:
            *before, message = messages[: position + added + 1]
            prompt = self.renderer.render(before, place, content.tools)
            turn = self._turn(before, message, content.tools, prompt, place)
            self._check_tools(message, content.tools, prompt, turn, place)
            earlier = texts.pop().trained if texts and prompt.startswith(texts[-1].text) else []
            texts.append(MarkedText(prompt + turn, [*earlier, (len(prompt), len(prompt) + len(turn))]))
        return texts

    def _turn(self, before: list[Message], message: Message, tools: list[ToolSchema], prompt: str, place: str) -> str:
        """What the model has to write after `prompt` to say `message`."""

        def rendered(last: Message) -> str:
            return self.renderer.apply_template([*before, last], place, tools, add_generation_prompt=False)

        thinking, bare = self._thinking.separate(message, prompt)
        if not self._config.chat:
            answer = bare["content"].removeprefix(self._config.prefill).removesuffix(self._end_of_turn)
            return self._thinking.to_write(thinking, prompt) + answer + self._end_of_turn
        whole = rendered(message)
        without_thinking = rendered(bare) if thinking else whole
        words = (thinking.words or "</think>") if thinking else ""
        shows_thinking = not thinking or whole.count(words) > without_thinking.count(words)
        if whole.startswith(prompt) and shows_thinking:
            return self._ended(whole[len(prompt) :], message)
        # The template writes a finished turn in another way than it prompts for one, as DeepSeek's do.
        if thinking and self._thinking.is_off(prompt):
            self._warn_once("thinking", f"{place}: the prompt turns thinking off, so the row's is not learned.")
        head = rendered({"role": "assistant", "content": _SAID}).rpartition(_SAID)[0].removesuffix(self._frame.lead)
        start = len(os.path.commonprefix([head, without_thinking]))  # noqa: RUF071 (they are no paths)
        return self._thinking.to_write(thinking, prompt) + self._ended(without_thinking[start:], message)

    def _ended(self, turn: str, message: Message) -> str:
        """Makes the end-of-turn token the last. A turn with tool calls may have an ending of its own."""
        closing = self._frame.closing
        if not self._frame.through_end_token:
            return turn.removesuffix(closing) + (self._end_of_calls if "tool_calls" in message else self._end_of_turn)
        return turn.removesuffix(closing.removeprefix(self._end_of_turn))

    def _mark_continuation(self, content: Continuation, place: str) -> MarkedText:
        if self._frame.prompt_token not in content.prompt:
            raise UserError(
                f"{place}: this prompt was saved only as text, and from another chat template than this model's."
            )
        text = content.prompt + content.response + self._end_of_turn
        return MarkedText(text, [(len(content.prompt), len(text))])

    def _check_tools(self, message: Message, tools: list[ToolSchema], prompt: str, turn: str, place: str) -> None:
        for call in message.get("tool_calls", ()):
            if tool_name(call) not in turn:
                raise UserError(
                    f"{place}: the chat template leaves out the call of `{tool_name(call)}`. "
                    "Give one that shows tool calls in data.chat_template."
                )
        if "tool_calls" in message and message["content"].rpartition("</think>")[2].strip() not in turn:
            self._warn_once("text", f"{place}: the chat template leaves out the text beside a tool call.")
        if tools and tool_name(tools[0]) not in prompt:
            self._warn_once("tools", f"{place}: the prompt does not show the row's `tools`. Set data.chat_template.")

    def _probe(self, stops: list[str], special: list[str]) -> _Frame:
        place = "A conversation of two messages"
        question = [{"role": "user", "content": _ASKED}]
        prompt = self.renderer.apply_template(question, place)
        exchange = [*question, {"role": "assistant", "content": _SAID}]
        whole = self.renderer.apply_template(exchange, place, add_generation_prompt=False)
        head, said, closing = whole.rpartition(_SAID)
        if not said:
            raise UserError("The chat template does not show the assistant's messages. Set data.chat_template.")
        lead = head.removeprefix(prompt)
        stop = _first_in(closing, stops)
        end = stop or _first_in(closing, special)
        if end and not stop:
            log.warning(f"The template ends a turn with {end}, which ends no response. Set rollout.stop_tokens={end}")
        following = ""
        if not closing.strip():
            following = self.renderer.apply_template([*exchange, *question], place).rpartition(_SAID)[2].lstrip()
        return _Frame(
            next_speaker=next((token for token in stops if token and following.startswith(token)), ""),
            prompt_token=_first_in(prompt, special),
            lead=lead if lead.isspace() else "",
            closing=closing,
            through_end_token=closing[: closing.index(end) + len(end)] if end else "",
        )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message)


def _first_in(text: str, tokens: Iterable[str]) -> str:
    return min((token for token in tokens if token and token in text), key=text.index, default="")

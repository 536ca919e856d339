"""Turns a list of messages into the prompt's text and tokens."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.config import DataConfig
from jaxrl.data.dates import at_time, prints_date
from jaxrl.data.dialects import Dialect
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_QUESTION = "jaxrl-question"


class PromptRenderer:
    """Applies the prompt settings of `data` and the chat template to messages, and tokenises the result.

    `now` is the time for a template that prints the date. None gives it the real one.
    """

    def __init__(self, config: DataConfig, tokenizer: "PreTrainedTokenizerBase", now: datetime | None = None) -> None:
        if "{prompt}" not in config.prompt_template:
            raise UserError("data.prompt_template must contain {prompt}, which stands for the question.")
        if not config.chat and (config.chat_template or config.template_args):
            raise UserError("data.chat_template and data.template_args have no effect when data.chat is off.")
        if config.chat and not (config.chat_template or tokenizer.chat_template):
            raise UserError("The tokenizer has no chat template. Set data.chat=False, or give data.chat_template.")
        try:
            self._template = Path(config.chat_template).read_text("utf-8-sig") if config.chat_template else None
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read data.chat_template: {error}") from None
        self._config = config
        self._tokenizer = tokenizer
        self._now = now if now and config.chat and prints_date(self.template_source) else None
        self._bos = tokenizer.bos_token_id
        # Some tokenizers name a BOS token that their model never saw at the start of plain text.
        self._adds_bos = tokenizer("a")["input_ids"][0] == self._bos

    @property
    def max_prompt_tokens(self) -> int:
        return self._config.max_prompt_tokens

    @property
    def prefill(self) -> str:
        return self._config.prefill

    @cached_property
    def end_of_prompt(self) -> str:
        """What the chat template puts after a question."""
        try:
            return self.apply_template([{"role": "user", "content": _QUESTION}], "").partition(_QUESTION)[2]
        except UserError:  # A row will meet the same error, and be named.
            return ""

    @property
    def template_source(self) -> str:
        return self._template or str(self._tokenizer.chat_template or "")

    def with_settings(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with `data.prompt_template` and `data.system_prompt` applied."""
        config = self._config
        chat = [dict(message) for message in messages]
        if question := next((message for message in reversed(chat) if message["role"] == "user"), None):
            question["content"] = config.prompt_template.replace("{prompt}", str(question["content"]))
        if config.system_prompt and all(message["role"] != "system" for message in chat):
            chat.insert(0, {"role": "system", "content": config.system_prompt})
        return chat

    def render(
        self,
        messages: Sequence[Message],
        place: str,
        tools: list[ToolSchema] | None = None,
        *,
        as_written: bool = False,
    ) -> str:
        """The text that the model continues. `place` names the row in an error.

        `as_written` gives the template the calls as they are, and not in its own dialect.
        """
        chat = self.with_settings(messages)
        if not self._config.chat:
            return "\n\n".join(str(message["content"]) for message in chat) + self.prefill
        if as_written:
            return self._apply(chat, {"tools": tools} if tools else {}, place) + self.prefill
        return self.apply_template(chat, place, tools) + self.prefill

    def apply_template(
        self,
        messages: Sequence[Message],
        place: str,
        tools: list[ToolSchema] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The chat template's text, without the prompt settings. Each call's `arguments` must be a dict."""
        adapted, arguments = self._dialect.adapt(list(messages), tools)
        return self._apply(adapted, arguments, place, add_generation_prompt=add_generation_prompt)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, with one BOS token if the tokenizer or the template adds any, and no EOS token."""
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self.with_one_bos(tokens) for tokens in encoded["input_ids"]]

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        if self._adds_bos:
            tokens = [self._bos, *tokens]
        while tokens[:2] == [self._bos, self._bos]:
            tokens = tokens[1:]
        return tokens

    def _apply(
        self, messages: list[Message], arguments: dict[str, Any], place: str, *, add_generation_prompt: bool = True
    ) -> str:
        template = self._template
        try:
            if self._now:
                template = at_time(self._tokenizer.get_chat_template(template, arguments.get("tools")), self._now)
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._config.template_args | arguments,
            )
        except Exception as error:  # A template can raise anything.
            raise UserError(f"{place}: the chat template failed: {error}") from None
        if not text:
            raise UserError(f"{place}: the chat template gave no text.")
        return text

    @cached_property
    def _dialect(self) -> Dialect:
        render = partial(self._apply, place="a probe", add_generation_prompt=False)
        return Dialect(render, self.template_source, lambda text: text in self._tokenizer.get_added_vocab())

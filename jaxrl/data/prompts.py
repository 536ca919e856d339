"""Turns a list of messages into the prompt's text and tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.config import DataConfig
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PromptRenderer:
    """Applies the prompt settings of `data` and the chat template to messages, and tokenises the result."""

    def __init__(self, config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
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
        self._bos = tokenizer.bos_token_id
        # Some tokenizers name a BOS token that their model never saw at the start of plain text.
        self._adds_bos = tokenizer("a")["input_ids"][0] == self._bos

    @property
    def max_prompt_tokens(self) -> int:
        return self._config.max_prompt_tokens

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

    def render(self, messages: Sequence[Message], place: str, tools: list[ToolSchema] | None = None) -> str:
        """The text that the model continues. `place` names the row in an error."""
        config = self._config
        chat = self.with_settings(messages)
        if not config.chat:
            return "\n\n".join(str(message["content"]) for message in chat) + config.prefill
        try:
            text = self._tokenizer.apply_chat_template(
                chat,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
                **config.template_args | ({"tools": tools} if tools else {}),
            )
        except Exception as error:  # A template can raise anything.
            raise UserError(f"{place}: the chat template failed: {error}") from None
        if not text:
            raise UserError(f"{place}: the chat template gave no text.")
        return text + config.prefill

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The tokens of each text, with one BOS token if the tokenizer or the template adds any, and no EOS token."""
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._with_one_bos(tokens) for tokens in encoded["input_ids"]]

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        if self._adds_bos:
            tokens = [self._bos, *tokens]
        while tokens[:2] == [self._bos, self._bos]:
            tokens = tokens[1:]
        return tokens

"""The chat template's tokens between two of the model's turns."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.types import Message
from jaxrl.errors import UserError

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

# Placeholders for the two messages, to find what the template puts around them.
_SAID = "\0said\0"
_REPLIED = "\0replied\0"


@dataclass
class Chat:
    """Renders a user's reply. Earlier turns are not rendered again, since a template may drop parts of them."""

    tokenizer: "PreTrainedTokenizerBase"
    renderer: PromptRenderer

    def prompt_tokens(self, messages: list[Message], tools: list[dict] | None = None) -> list[int]:
        return self.renderer.encode([self.renderer.render(messages, "a prompt", tools)])[0]

    def reply_tokens(self, text: str, after: int | None) -> list[int]:
        """Returns the tokens that close the model's turn, give `text` as the user's, and open the model's next.

        `after` is the stop token that the model wrote, which the template is not to repeat.
        """
        before, behind = self._around_reply
        ended = "" if after is None else self.tokenizer.decode([after])
        encode = self.tokenizer.encode
        return [
            *encode(before.removeprefix(ended), add_special_tokens=False),
            # A tool's output that spells a special token stays text.
            *encode(text, add_special_tokens=False, split_special_tokens=True),
            *encode(behind, add_special_tokens=False),
        ]

    def check_second_turn(self) -> None:
        """Refuses a template that cannot show a reply to the model."""
        _ = self._around_reply

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """The template's text from the end of the model's turn to the reply, and from there to its next turn."""
        turns = (("user", "?"), ("assistant", _SAID), ("user", _REPLIED))
        text = self.renderer.render([{"role": role, "content": content} for role, content in turns], "a second turn")
        before, found, behind = text.partition(_SAID)[2].partition(_REPLIED)
        if not found:
            raise UserError("The chat template cannot show a second turn. Give one that can in data.chat_template.")
        return before, behind

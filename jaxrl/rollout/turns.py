"""The sampler as one episode sees it. docs/episodes.md describes it for users."""

import dataclasses
import itertools
from collections.abc import Sequence as Many
from typing import Any

import numpy as np

from jaxrl.data.text import text_of
from jaxrl.errors import UserError
from jaxrl.samplers.types import Sampler, Sampling, Sequence

_SAID, _REPLIED = "\0said\0", "\0replied\0"


class Turns:
    """Numbers the episode's requests, so that each has its own random numbers."""

    def __init__(self, sampler: Sampler, sampling: Sampling, key: tuple[int, ...], chat: "Chat") -> None:
        self.tokenizer, self.max_new_tokens = chat.tokenizer, sampling.max_new_tokens
        self._sampler, self._sampling, self._key, self._chat = sampler, sampling, key, chat
        self._turns = itertools.count()

    async def generate(self, prompt: Many[int] | np.ndarray, max_new_tokens: int | None = None) -> Sequence:
        """Continues `prompt`, by at most the run's `max_new_tokens`."""
        prompt = np.asarray(prompt, np.int32)
        most = self.max_new_tokens if max_new_tokens is None else min(max_new_tokens, self.max_new_tokens)
        if prompt.ndim != 1 or not len(prompt) or most < 1:
            raise ValueError("generate() needs a flat list of token ids, and room for at least one more")
        sampling = dataclasses.replace(self._sampling, max_new_tokens=most)
        return await self._sampler.generate(prompt, sampling, (*self._key, next(self._turns)))

    async def extend(self, sequence: Sequence, tokens: Many[int] | np.ndarray) -> Sequence:
        """Appends `tokens` outside the loss and samples on. With no room left, `sequence` comes back as cut off."""
        given = np.asarray(tokens, np.int32)
        room = self.max_new_tokens - len(sequence.response) - len(given)
        if room < 1:
            return dataclasses.replace(sequence, finish_reason="length")
        more = await self.generate(np.concatenate([sequence.prompt, sequence.response, given]), room)

        def joined(name: str, filler: Any) -> np.ndarray:
            before, after = getattr(sequence, name), getattr(more, name)
            return np.concatenate(
                [before, np.broadcast_to(filler, len(given)), after], dtype=before.dtype, casting="unsafe"
            )

        routes = None
        if sequence.routes is not None and more.routes is not None:
            routes = np.concatenate([sequence.routes, more.routes[len(sequence.routes) :]])
        return Sequence(
            sequence.prompt,
            joined("response", given),
            joined("logprobs", 0),
            joined("loss_mask", False),
            joined("versions", more.versions[0]),
            more.finish_reason,
            routes,
        )

    async def reply(self, sequence: Sequence, text: str) -> Sequence:
        """`extend` with `text` as the user's next message."""
        stop_token = int(sequence.response[-1]) if sequence.finish_reason == "stop" else None
        return await self.extend(sequence, self._chat.reply_tokens(text, after=stop_token))

    def last_turn(self, sequence: Sequence) -> str:
        """The text that the model wrote since it was last given any, without its stop token."""
        given = np.flatnonzero(~sequence.loss_mask)
        tokens = sequence.response[given[-1] + 1 if len(given) else 0 :]
        return text_of(self.tokenizer, tokens[:-1] if sequence.finish_reason == "stop" else tokens)


@dataclasses.dataclass
class Chat:
    """The tokens between two of the model's turns. Earlier turns are not rendered again, which could drop parts."""

    tokenizer: Any
    render: Any  # from messages and a place to text, as for a prompt
    _frame: tuple[str, str] | None = None

    def reply_tokens(self, text: str, after: int | None) -> list[int]:
        """`after` is the stop token that the model wrote, which the template is not to repeat."""
        before, behind = self.frame()
        ended = "" if after is None else self.tokenizer.decode([after])
        encode = self.tokenizer.encode
        return [
            *encode(before.removeprefix(ended), add_special_tokens=False),
            # A tool's output that spells a special token stays text.
            *encode(text, add_special_tokens=False, split_special_tokens=True),
            *encode(behind, add_special_tokens=False),
        ]

    def frame(self) -> tuple[str, str]:
        if self._frame is None:
            turns = (("user", "?"), ("assistant", _SAID), ("user", _REPLIED))
            text = self.render([{"role": role, "content": content} for role, content in turns], "a second turn")
            before, found, behind = text.partition(_SAID)[2].partition(_REPLIED)
            if not found:
                raise UserError("The chat template cannot show a second turn. Give one that can in data.chat_template.")
            self._frame = before, behind
        return self._frame

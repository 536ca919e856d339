"""The part of an unfinished answer that a stream may show."""

from collections.abc import Callable

import numpy as np

from jaxrl.rollout.chat import Chat
from jaxrl.rollout.endpoint.protocol import ChatRequest, Draft

_CONTEXT_TOKENS = 4  # a piece of text can decode differently at its start


class GrowingText:
    """Decodes a response as it grows, at a cost that does not grow with it."""

    def __init__(self, text_of: Callable[[np.ndarray], str]) -> None:
        self.text = ""
        self._text_of = text_of
        self._context = np.zeros(0, np.int32)  # the last tokens of `text`
        self._held = np.zeros(0, np.int32)  # later ones, which end within a character

    def extend(self, tokens: np.ndarray) -> None:
        tokens = np.concatenate([self._held, tokens])
        before = self._text_of(self._context)
        for count in range(len(tokens), max(0, len(tokens) - _CONTEXT_TOKENS), -1):
            window = np.concatenate([self._context, tokens[:count]])
            text = self._text_of(window)
            if not text.endswith("\ufffd"):
                self.text += text[len(before) :]
                self._context = tokens[:count]
                tokens = tokens[count:]
                break
        self._held = tokens


def draft_of(text: str, prompt: np.ndarray, request: ChatRequest, chat: Chat) -> Draft:
    """Leaves out whatever may turn out to be a stop string, a marker or a tool call."""
    safe = max(0, len(text) - max(map(len, request.stop), default=1) + 1)
    for stop in request.stop:
        if stop in text:
            safe = min(safe, text.index(stop))
    return Draft(*chat.partial_turn(text[:safe], prompt, calls=request.most_calls != 0))

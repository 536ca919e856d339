"""A response that is still token ids. A reward's worker decodes it, and sends the text back with the score."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxrl.data.text import Decoder
from jaxrl.data.types import Message
from jaxrl.rewards.types import Response, Subject


class Encoding(NamedTuple):
    """What a worker makes a response's text, tokens and last message from."""

    ids: np.ndarray
    text_ids: int  # how many of them the text has: all but a stop token
    call_mark: str  # A text with this in it may have tool calls, which only the trainer can read. Empty if none can.


class EncodedResponse(Response):
    """A response of one turn. If its text is read before a worker has sent it, this process decodes it.

    Only the built-in rewards see one. A user's function gets `decoded(response)`.
    """

    blank: Response  # without the text and the tokens, and with only the prompt's messages
    encoding: Encoding
    decoder: Decoder
    _own_messages: Callable[[str], list[Message]]

    @staticmethod
    def of(
        blank: Response, encoding: Encoding, decoder: Decoder, own_messages: Callable[[str], list[Message]]
    ) -> "EncodedResponse":
        """`own_messages` makes the messages after the prompt's from the text."""
        response = object.__new__(EncodedResponse)
        vars(response).update(vars(blank), blank=blank, encoding=encoding, decoder=decoder, _own_messages=own_messages)
        for name in ("text", "tokens", "messages"):
            del vars(response)[name]
        return response

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return self.decoder(self.encoding.ids[: self.encoding.text_ids])

    @cached_property
    def tokens(self) -> list[int]:  # type: ignore[override]
        return self.encoding.ids.tolist()

    @cached_property
    def messages(self) -> list[Message]:  # type: ignore[override]
        return [*self.blank.messages, *self._own_messages(self.text)]

    def take_text(self, text: str) -> None:
        vars(self).setdefault("text", text)


def still_encoded(responses: Sequence[Response]) -> list[EncodedResponse]:
    """All of `responses` if none has been decoded, and otherwise none."""
    encoded = [each for each in responses if isinstance(each, EncodedResponse) and "text" not in vars(each)]
    return encoded if len(encoded) == len(responses) else []


def decoded(subject: Subject) -> Subject:
    """The same, as plain `Response`s."""
    return [_plain(response) for response in subject] if isinstance(subject, list) else _plain(subject)


def filled(blank: Response, encoding: Encoding, text: str) -> Response:
    """The response as the trainer would have made it, if the text has no tool call."""
    messages = [*blank.messages, {"role": "assistant", "content": text}]
    return dataclasses.replace(blank, text=text, tokens=encoding.ids.tolist(), messages=messages)


def _plain(response: Response) -> Response:
    if not isinstance(response, EncodedResponse):
        return response
    return Response(**{field.name: getattr(response, field.name) for field in dataclasses.fields(Response)})

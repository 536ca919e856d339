"""One sequence of a chat, with the messages that it stands for. Decides whether a request extends it."""

from dataclasses import dataclass
from typing import Any

from jaxrl.data.messages import for_template, read_message
from jaxrl.data.thinking import split_thinking
from jaxrl.data.types import Message
from jaxrl.rollout.endpoint.protocol import ApiError
from jaxrl.samplers.types import Sequence


@dataclass(eq=False)
class Conversation:
    sequence: Sequence
    tools: list[Any]  # as they were sent
    history: list[Any]  # the last request's messages, as they were sent
    answer: Message  # to that request
    is_busy: bool = False  # another request is extending it
    is_full: bool = False  # the last request to extend it found no room

    def first_difference(self, messages: list[Any]) -> int | None:
        """The index of the first message that is not this conversation's, or None if `messages` extend it."""
        count = len(self.history)
        # Clients mostly send the same again, and then none of it has to be read.
        if messages[:count] != self.history:
            for index, (old, new) in enumerate(zip(self.history, messages, strict=False)):
                if old != new and _gist(read_sent(old, index)) != _gist(read_sent(new, index)):
                    return index
        if len(messages) <= count + 1:
            return min(count, len(messages))
        # A client may put back the stop string that the answer left out.
        with_stop = self.answer | {"content": self.answer["content"] + (self.sequence.stop_string or "")}
        return None if _gist(read_sent(messages[count], count)) in (_gist(self.answer), _gist(with_stop)) else count


def read_sent(message: object, index: int) -> Message:
    """A request's message, checked."""
    try:
        read = read_message(message)
    except ValueError as error:
        raise ApiError(f"messages[{index}]: {error}.", f"messages[{index}]") from None
    if read["role"] == "developer":  # OpenAI's newer name
        read["role"] = "system"
    if read["role"] not in ("system", "user", "assistant", "tool"):
        raise ApiError(f"messages[{index}]: there is no role `{read['role']:.40}`.", f"messages[{index}].role")
    return read


def _gist(message: Message) -> object:
    """What a message says. Clients drop thinking, trim text, number calls anew and write their JSON in other ways."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [call["function"] for call in for_template([message])[0].get("tool_calls", [])]
    return "assistant", split_thinking(message["content"]).answer.strip(), calls

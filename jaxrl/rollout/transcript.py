"""An episode as messages, for rewards and logs."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxrl.data.text import text_of
from jaxrl.data.types import Message, ToolSchema
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.tool_formats import ParsedTurn
from jaxrl.samplers.types import Sequence

if TYPE_CHECKING:  # It imports this file.
    from jaxrl.rollout.types import Trajectory


def episode_messages(
    trajectory: "Trajectory", text: str, chat: Chat, tools: list[ToolSchema] | None = None
) -> list[Message]:
    """The messages after the prompt, with one of the assistant's for each turn. `text` is what the reward sees.

    An assistant's `content` keeps its thinking, and loses only the calls that are in its `tool_calls`.
    """
    sequences = trajectory.sequences
    if not any(sequence.replies for sequence in sequences):
        if trajectory.shown is not None:
            return [{"role": "assistant", "content": text}]
        if len(sequences) == 1 and not (chat.tool_format and chat.tool_format.mark in text):
            return [{"role": "assistant", "content": text}]  # the common case, which needs no decoding
    messages = list(_messages_of(sequences[0], chat, tools))
    for sequence in sequences[1:]:
        asked = itertools.takewhile(lambda message: message["role"] != "assistant", reversed(sequence.prompt_messages))
        messages += [*reversed(list(asked)), *_messages_of(sequence, chat, tools)]
    return messages


def text_without_tool_results(sequence: Sequence, chat: Chat) -> str | None:
    """The response with a line break in place of each reply of tools. None if it has no such reply."""
    results = [reply for reply in sequence.replies if any(message["role"] == "tool" for message in reply.messages)]
    if not results:
        return None
    starts = [0, *(reply.end for reply in results)]
    ends = [
        *(reply.start - reply.after_stop_token for reply in results),
        len(sequence.response) - sequence.ends_with_stop_token,
    ]
    return "\n".join(
        text_of(chat.tokenizer, sequence.response[start:end]) for start, end in zip(starts, ends, strict=True)
    )


def read_turn(
    sequence: Sequence,
    chat: Chat,
    turn: int = -1,
    tools: list[ToolSchema] | None = None,
    *,
    calls: bool = True,
    keep_stop_string: bool = True,
) -> ParsedTurn:
    """Reads one of the model's turns, by default its last. A turn that was cut off has no calls."""
    replies = sequence.replies
    turn %= len(replies) + 1
    start = replies[turn - 1].end if turn else 0
    if turn < len(replies):
        end = replies[turn].start - replies[turn].after_stop_token
        is_whole = replies[turn].after_whole_turn
    else:
        end = len(sequence.response) - sequence.ends_with_stop_token
        is_whole = sequence.finish_reason == "stop"
    text = text_of(chat.tokenizer, sequence.response[start:end])
    if sequence.stop_string and not keep_stop_string:
        text = text.partition(sequence.stop_string)[0]
    given = sequence.response[:start] if start else sequence.prompt
    id_prefix = f"call_{len(sequence.prompt)}_{start}"
    return chat.parse_turn(text, given, id_prefix, tools, calls=calls and is_whole)


def tokens_of_reply(sequence: Sequence, messages: list[Message], chat: Chat) -> list[int]:
    """The tokens that give `messages` after the sequence's last turn."""
    stop_token = int(sequence.response[-1]) if sequence.ends_with_stop_token else None
    has_results = any(message["role"] == "tool" for message in messages)
    return chat.reply_tokens(messages, stop_token, read_turn(sequence, chat).calls if has_results else ())


def _messages_of(sequence: Sequence, chat: Chat, tools: list[ToolSchema] | None) -> Iterator[Message]:
    for turn, reply in enumerate([*sequence.replies, None]):
        parsed = read_turn(sequence, chat, turn, tools)
        message = parsed.message()
        yield message | {"content": parsed.thinking + message["content"]}
        if reply and reply.messages:
            yield from reply.messages
        elif reply and reply.start < reply.end:
            yield {"role": "user", "content": text_of(chat.tokenizer, sequence.response[reply.start : reply.end])}

"""Lays an episode's messages, or an example's spans, out as the passages that the page shows, one below the other."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl.telemetry.report.texts import as_text, clip

_TEXTS_OF_ROOM = 4  # An episode gets the room of this many plain responses.
_CHARACTERS_FOR_A_PASSAGE = 160  # of that room, on average. Beyond that, whole passages are left out.
_LONGEST_TITLE = 100


@dataclass(frozen=True)
class _Passage:
    """A message's text, its reasoning, or one of its tool calls."""

    kind: str  # "model", "reasoning", "call", "result", "given" or "trained"
    title: str
    text: str
    reward: float | None = None  # of the turn that it starts


def count_turns(messages: Sequence[Mapping[str, Any]]) -> int:
    return sum(message.get("role") == "assistant" for message in messages)


def passages(messages: Sequence[Mapping[str, Any]], rewards: Sequence[float], limit: int) -> list[dict[str, object]]:
    """Returns the passages as `groups.js` reads them. `rewards` is empty, or has one for each of the model's turns.

    `limit` is the most characters of one text. A long episode loses its middle, and `missing` marks the place.
    """
    return _shorten(list(_passages(messages, rewards)), limit)


def span_passages(spans: Sequence[object], limit: int) -> list[dict[str, object]]:
    """Returns the passages of a supervised example, whose `spans` are in the loss and outside it by turns."""
    kinds = itertools.cycle([("trained", "In the loss"), ("given", "Not in the loss")])
    return _shorten([_Passage(*next(kinds), as_text(span)) for span in spans], limit)


def _shorten(found: list[_Passage], limit: int) -> list[dict[str, object]]:
    room = _TEXTS_OF_ROOM * limit
    half = max(1, room // _CHARACTERS_FOR_A_PASSAGE // 2)
    missing = len(found) - 2 * half
    kept = found[:half] + found[-half:] if missing > 0 else found
    longest = min(limit, _longest_within([len(passage.text) for passage in kept], room))
    shown: list[dict[str, object]] = [
        {"kind": each.kind, "title": each.title[:_LONGEST_TITLE], "text": clip(each.text, longest)}
        | ({} if each.reward is None else {"reward": each.reward})
        for each in kept
    ]
    if missing > 0:
        shown.insert(half, {"missing": missing})
    return shown


def _passages(messages: Sequence[Mapping[str, Any]], rewards: Sequence[float]) -> Iterator[_Passage]:
    turn = 0
    tools: dict[str, str] = {}  # the names of the tools that were called, by the call's id
    for message in messages:
        role = as_text(message.get("role"))
        content = _content(message.get("content"))
        if role == "tool":
            name = as_text(message.get("name")) or tools.get(as_text(message.get("tool_call_id")))
            yield _Passage("result", f"Result of {name}" if name else "Tool result", content)
        elif role == "assistant":
            calls = list(_calls(message))
            tools |= {identifier: name for identifier, name, _ in calls}
            reasoning = as_text(message.get("reasoning_content"))
            parts = [("reasoning", "Reasoning", reasoning)] if reasoning else []
            if content or not calls:
                parts.append(("model", "", content))
            parts += [("call", f"Call to {name}", arguments) for _, name, arguments in calls]
            (kind, title, text), *rest = parts
            title = " · ".join(filter(None, (f"Turn {turn + 1}", title)))
            yield _Passage(kind, title, text, rewards[turn] if rewards else None)
            yield from (_Passage(*part) for part in rest)
            turn += 1
        else:
            yield _Passage("given", role.capitalize(), content)


def _calls(message: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields the id, the tool's name and the arguments of each call. One in another form is shown whole."""
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"function": {"name": name} as function}:
                yield as_text(call.get("id")), as_text(name), as_text(function.get("arguments"))
            case _:
                yield "", "a tool", as_text(call)


def _content(content: object) -> str:
    """A message's text. OpenAI's form also allows a list of parts."""
    if not isinstance(content, list):
        return as_text(content)
    return "".join(as_text(part.get("text", part) if isinstance(part, dict) else part) for part in content)


def _longest_within(lengths: list[int], room: int) -> int:
    """The largest limit on each length that keeps their sum within `room`, so that short texts stay whole."""
    for done, length in enumerate(sorted(lengths)):
        share = room // (len(lengths) - done)
        if length > share:
            return share
        room -= length
    return max(lengths, default=0)

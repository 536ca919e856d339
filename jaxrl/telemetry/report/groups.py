"""One problem's responses, as the page holds them."""

from typing import Any, TypedDict

from jaxrl.telemetry.report.response_files import Draw, Result
from jaxrl.telemetry.report.run import is_number
from jaxrl.telemetry.report.texts import Text, as_text, clip
from jaxrl.telemetry.report.turns import count_turns, passages, span_passages

MOST_RESPONSES = 64  # of a group


class Group(TypedDict):
    """As `groups.js` reads it."""

    label: str  # its status, or its evaluation set
    task: str  # empty outside a mixture
    draw: int
    row: str
    digest: str  # of the whole prompt
    prompt: Text
    answer: Text
    size: int
    result: Result
    reward: float | None
    responses: list[dict[str, object]]


def to_group(draw: Draw, records: list[dict[str, Any]], limit: int) -> Group:
    """`records` are the draw's lines, parsed. `limit` is the most characters of one text."""
    rewards = [record["reward"] for record in records if is_number(record.get("reward"))]
    describe = _example if draw.is_example else _response
    return {
        "label": draw.pile.label,
        "task": draw.pile.task,
        "draw": draw.number,
        "row": draw.problem.row,
        "digest": draw.problem.digest,
        "prompt": clip(draw.problem.prompt, limit),
        "answer": clip(draw.problem.answer, limit),
        "size": len(records),
        "result": draw.result,
        "reward": sum(rewards) / len(rewards) if rewards else None,
        "responses": [describe(record, limit) for record in records[:MOST_RESPONSES]],
    }


def _example(record: dict[str, Any], limit: int) -> dict[str, object]:
    """A supervised run's example. One that was dropped has only its place, and perhaps an error."""
    return {
        "place": as_text(record.get("place"))[:limit],
        **{key: record[key] for key in ("length", "trained_tokens") if is_number(record.get(key))},
        **({"error": clip(record["error"], limit)} if "error" in record else {}),
        "passages": span_passages(_list(record.get("spans")), limit),
    }


def _response(record: dict[str, Any], limit: int) -> dict[str, object]:
    sequences = record.get("sequences") or []
    parts = record.get("parts") or {}
    return {
        **{key: record[key] for key in ("sample", "reward", "correct", "length") if is_number(record.get(key))},
        **{key: record[key] for key in ("finish_reason", "versions") if key in record},
        **{key: clip(record[key], limit) for key in ("response", "error") if key in record},
        "parts": {name: value for name, value in parts.items() if is_number(value)},
        "sequences": [clip(text, limit // len(sequences)) for text in sequences],
        **_turns(record, limit),
    }


def _turns(record: dict[str, Any], limit: int) -> dict[str, object]:
    """Returns the episode's passages. Rewards that cannot be matched to its turns are listed by themselves."""
    messages = [each for each in _list(record.get("messages")) if isinstance(each, dict)]
    rewards = _list(record.get("turn_rewards"))
    if not all(map(is_number, rewards)):
        rewards = []
    matched = len(rewards) == count_turns(messages)
    shown = {
        "passages": passages(messages, rewards if matched else [], limit),
        "turn_rewards": [] if matched else rewards,
    }
    return {key: value for key, value in shown.items() if value}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []

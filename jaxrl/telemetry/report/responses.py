"""Picks the groups that the page shows, within bounds on the bytes read and the bytes kept."""

import io
import itertools
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypedDict

from etils import epath

from jaxrl.telemetry.chips import MIB
from jaxrl.telemetry.report.run import Run, is_number, parse
from jaxrl.telemetry.report.texts import Text, as_text, clip
from jaxrl.telemetry.report.turns import count_turns, passages

READ_BYTES = 480 * MIB  # of each run; more only if a source's first and last file need it
FILE_BYTES = 128 * MIB
MOST_STEPS = 40
MOST_RESPONSES = 64  # of a group
LONGEST_TEXT = 8000  # characters
_SHORTEST_TEXT = 125
_LEAST_FOR_A_STEP = 100_000  # bytes of the page


_StepFile = tuple[int, epath.Path]
_Pile = tuple[str, str]  # a status or an evaluation set, and a task


class _Group(TypedDict):
    """One problem's responses, as `groups.js` reads them."""

    label: str  # its status, or its evaluation set
    task: str  # empty outside a mixture
    draw: int
    row: str
    prompt: Text
    answer: Text
    size: int
    correct: int
    reward: float | None
    responses: list[dict[str, object]]


class _Step(TypedDict):
    step: int
    groups: list[_Group]
    total: int  # groups in the file
    tasks: list[tuple[str, int]]  # each task's name, and its groups in the file
    fault: str  # what could not be read


@dataclass(frozen=True)
class Source:
    """One kind of response file."""

    title: str
    folder: str
    pattern: str
    weight: int  # its share of the bounds, against the other sources'


_SOURCES = (
    Source("Training", "trajectories", r"step_(\d+)\.jsonl", 4),
    Source("Evaluation", "evaluations", r"step_(\d+)\.jsonl", 2),
    Source("jaxrl eval", "", r"eval_step_(\d+)\.jsonl", 1),
)


def sample_responses(run: Run, page_bytes: int) -> list[dict[str, object]]:
    """Returns some groups of some steps, for each source that has files, and notes on the run what is left out."""
    listed = {source: _files(run, source) for source in _SOURCES}
    found = {source: files for source, files in listed.items() if files}
    sampled: list[dict[str, object]] = []
    for source, files in found.items():
        share = source.weight / sum(each.weight for each in found)
        steps = _sample_steps(files, int(READ_BYTES * share), int(page_bytes * share))
        shown = sum(len(step["groups"]) for step in steps)
        total = sum(step["total"] for step in steps)
        if len(steps) < len(files) or shown < total:
            run.notes.append(
                f"{source.title} responses: {len(steps):,} of {len(files):,} steps, evenly spaced, "
                f"and {shown:,} of their {total:,} groups, drawn at random. Long texts lose their middle, where marked."
            )
        run.notes += [f"{source.title} responses of step {s['step']}: {s['fault']}" for s in steps if s["fault"]]
        sampled.append({"title": source.title, "steps": steps, "total": len(files)})
    return sampled


def _files(run: Run, source: Source) -> list[_StepFile]:
    folder = run.path / source.folder
    matches = (re.fullmatch(source.pattern, file.name) for file in (folder.iterdir() if folder.exists() else ()))
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)


def _sample_steps(files: list[_StepFile], read_bytes: int, page_bytes: int) -> list[_Step]:
    """Samples as many evenly spaced steps as both bounds allow, and at least the first and the last."""
    with ThreadPoolExecutor(4) as pool:  # a bucket is slow to answer
        most = max(2, min(MOST_STEPS, page_bytes // _LEAST_FOR_A_STEP))
        largest = max(pool.map(_size, (file for _, file in _spread(files, most))))
        affordable = read_bytes // max(1, min(largest, FILE_BYTES))
        chosen = _spread(files, max(2, min(most, affordable)))
        return list(pool.map(lambda each: _sample_step(each[0], each[1], page_bytes // len(chosen)), chosen))


def _size(file: epath.Path) -> int:
    try:
        return file.stat().length
    except FileNotFoundError:  # a resume has just rolled it back
        return 0


def _spread(files: list[_StepFile], count: int) -> list[_StepFile]:
    """Picks up to `count` evenly spaced files, with the first and the last."""
    return files if len(files) <= count else [files[i * (len(files) - 1) // (count - 1)] for i in range(count)]


def _sample_step(step: int, file: epath.Path, room: int) -> _Step:
    """Draws groups from one file until they fill `room` bytes of the page."""
    by_pile, fault = _read_groups(file)
    # The same order at every step, so that an evaluation's problems can be followed through the run.
    piles = [random.Random(0).sample(list(groups.values()), len(groups)) for groups in by_pile.values()]
    # Each task of each status and evaluation set gets one group, shortened if need be, before any gets a second.
    firsts = [pile[0] for pile in piles]
    limit = LONGEST_TEXT
    while limit > _SHORTEST_TEXT and sum(_cost(_group(lines, limit)) for lines in firsts) > room:
        limit //= 2
    kept = []
    for lines in filter(None, itertools.chain(*itertools.zip_longest(*piles))):
        group = _group(lines, limit)
        room -= _cost(group)
        if room < 0:
            break
        kept.append(group)
    labels = [label for label, _ in by_pile]
    kept.sort(key=lambda group: (labels.index(group["label"]), group["draw"]))
    totals: Counter[str] = Counter()
    for (_, task), groups in by_pile.items():
        totals[task] += len(groups)
    tasks = [(task, total) for task, total in totals.items() if task]
    return {"step": step, "groups": kept, "total": totals.total(), "tasks": tasks, "fault": fault}


def _read_groups(file: epath.Path) -> tuple[dict[_Pile, dict[int, list[bytes]]], str]:
    """Returns the lines of each draw, by pile, and a note of what could not be read."""
    try:
        with file.open("rb") as stream:
            content = stream.read(FILE_BYTES)
    except FileNotFoundError:
        return {}, "the file was removed while the report was made."
    groups: dict[_Pile, dict[int, list[bytes]]] = defaultdict(lambda: defaultdict(list))
    assert isinstance(content, bytes)
    last = None
    damaged = 0
    for line in io.BytesIO(content):
        record = parse(line)
        draw = record.get("draw")
        if isinstance(draw, int):
            pile = _pile(record)
            groups[pile][draw].append(line)
            last = pile, draw
        elif line.strip():
            damaged += 1
    if len(content) < FILE_BYTES:
        return groups, f"{damaged:,} damaged line(s) were skipped." if damaged else ""
    if last:  # the rest of this group may lie past the end
        pile, draw = last
        del groups[pile][draw]
    whole = {pile: draws for pile, draws in groups.items() if draws}
    return whole, f"only the first {FILE_BYTES / MIB:g} MiB of the file were read."


def _pile(record: Mapping[str, object]) -> _Pile:
    return str(record.get("status") or record.get("set") or ""), as_text(record.get("task"))


def _group(lines: list[bytes], limit: int) -> _Group:
    records = [parse(line) for line in lines]
    first = records[0]
    rewards = [record["reward"] for record in records if is_number(record.get("reward"))]
    label, task = _pile(first)
    return {
        "label": label,
        "task": task,
        "draw": first["draw"],
        "row": as_text(first.get("row")),
        "prompt": clip(first.get("prompt"), limit),
        "answer": clip(first.get("answer"), limit),
        "size": len(records),
        "correct": sum(bool(record.get("correct")) for record in records),
        "reward": sum(rewards) / len(rewards) if rewards else None,
        "responses": [_response(record, limit) for record in records[:MOST_RESPONSES]],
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


def _cost(group: _Group) -> int:
    """Returns the bytes that a group takes in the page."""
    return len(script_json(group).encode(errors="replace"))


def script_json(value: object) -> str:
    """Returns JSON that is safe inside a script element: with no `<`, nothing in it can open a comment or a tag."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")

"""Picks the groups that the page shows, within bounds on the bytes read and the bytes kept."""

import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import TypedDict

from etils import epath

from jaxrl.telemetry.chips import MIB
from jaxrl.telemetry.report.groups import Group, to_group
from jaxrl.telemetry.report.problems import Results, list_problems
from jaxrl.telemetry.report.response_files import FILE_BYTES, Draw, Pile, in_turn, read_responses
from jaxrl.telemetry.report.run import Run
from jaxrl.telemetry.report.texts import LONGEST_TEXT, SHORTEST_TEXT, counted, page_size

READ_BYTES = 480 * MIB  # of each run; more only if a source's first and last file need it
MOST_STEPS = 40
_LEAST_FOR_A_STEP = 100_000  # bytes of the page
_PROBLEM_LIST_SHARE = 1 / 3  # of the responses' room, which the list of held-out problems may take besides

_StepFile = tuple[int, epath.Path]


class _Step(TypedDict):
    """As `menus.js` reads it."""

    step: int
    file: str
    groups: list[Group]
    total: int  # groups in the file
    tasks: list[tuple[str, int]]  # each task's name, and its groups in the file


@dataclass(frozen=True)
class _Sample:
    """What is kept of one file."""

    shown: _Step
    fault: str  # what could not be read
    results: Results  # of every held-out problem
    counts: Counter[str]  # of the file's groups, by label


@dataclass(frozen=True)
class Source:
    """One kind of response file."""

    title: str
    folder: str
    pattern: str
    weight: int  # its share of the bounds, against the other sources'
    held_out: bool  # whether every step has the same problems


_EVALUATION = Source("Evaluation", "evaluations", r"step_(\d+)\.jsonl", 2, held_out=True)
_SOURCES = (
    Source("Training", "trajectories", r"step_(\d+)\.jsonl", 4, held_out=False),
    _EVALUATION,
    Source("jaxrl eval", "", r"eval_step_(\d+)\.jsonl", 1, held_out=True),
)


def sample_responses(run: Run, page_bytes: int) -> list[dict[str, object]]:
    """Returns some groups of some steps, for each source that has files.

    It also notes on the run what is left out, and how many problems its evaluations had.
    """
    listed = {source: _files(run, source) for source in _SOURCES}
    found = {source: files for source, files in listed.items() if files}
    list_bytes = int(page_bytes * _PROBLEM_LIST_SHARE / max(1, sum(source.held_out for source in found)))
    sampled: list[dict[str, object]] = []
    for source, files in found.items():
        share = source.weight / sum(each.weight for each in found)
        samples = _sample_steps(run, source, files, int(READ_BYTES * share), int(page_bytes * share))
        sets, unlisted = list_problems([sample.results for sample in samples], list_bytes)
        run.notes += _omissions(run, source, samples, len(files), unlisted)
        if source is _EVALUATION:
            run.problem_counts = {sample.shown["step"]: sample.counts for sample in samples if not sample.fault}
        steps = [sample.shown for sample in samples]
        sampled.append(
            {"title": source.title, "held_out": source.held_out, "steps": steps, "total": len(files), "sets": sets}
        )
    return sampled


def _omissions(run: Run, source: Source, samples: list[_Sample], steps: int, unlisted: int) -> list[str]:
    what, unit = ("examples", "saved example") if run.kind == "supervised" else ("responses", "group")
    title = f"{source.title} {what}"
    shown = sum(len(sample.shown["groups"]) for sample in samples)
    total = sum(sample.shown["total"] for sample in samples)
    notes = []
    if len(samples) < steps or shown < total:
        notes.append(
            f"{title}: {len(samples):,} of {counted(steps, 'step')}, evenly spaced, and {shown:,} of "
            f"their {counted(total, unit)}, drawn at random. Long texts lose their middle, where marked."
        )
    if unlisted:
        notes.append(f"{title}: the menus and the search lack {counted(unlisted, 'problem')}.")
    faults = [f"{title} of step {each.shown['step']}: {each.fault}" for each in samples if each.fault]
    return notes + faults


def _files(run: Run, source: Source) -> list[_StepFile]:
    folder = run.path / source.folder
    matches = (re.fullmatch(source.pattern, file.name) for file in (folder.iterdir() if folder.exists() else ()))
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)


def _sample_steps(run: Run, source: Source, files: list[_StepFile], read_bytes: int, page_bytes: int) -> list[_Sample]:
    """Samples as many evenly spaced steps as both bounds allow, and at least the first and the last."""
    with ThreadPoolExecutor(4) as pool:  # a bucket is slow to answer
        most = max(2, min(MOST_STEPS, page_bytes // _LEAST_FOR_A_STEP))
        largest = max(pool.map(_size, _spread(files, most)))
        affordable = read_bytes // max(1, min(largest, FILE_BYTES))
        chosen = _spread(files, max(2, min(most, affordable)))
        room = page_bytes // len(chosen)
        if not source.held_out:
            return list(pool.map(lambda each: _sample_step(run, source, each, room, {}), chosen))
        # The step with the longest responses has room for the fewest problems, so it chooses them for all the steps.
        sizes = dict(zip(chosen, pool.map(_size, chosen), strict=True))
        first, *rest = sorted(chosen, key=lambda each: sizes[each], reverse=True)
        longest = _sample_step(run, source, first, room, {})
        rows: dict[Pile, set[str]] = {}
        for group in longest.shown["groups"]:
            rows.setdefault(Pile(group["label"], group["task"]), set()).add(group["row"])
        others = pool.map(lambda each: _sample_step(run, source, each, room, rows), rest)
        return sorted([longest, *others], key=lambda sample: sample.shown["step"])


def _size(step_file: _StepFile) -> int:
    try:
        return step_file[1].stat().length
    except FileNotFoundError:  # a resume has just rolled it back
        return 0


def _spread(files: list[_StepFile], count: int) -> list[_StepFile]:
    """Picks up to `count` evenly spaced files, with the first and the last."""
    return files if len(files) <= count else [files[i * (len(files) - 1) // (count - 1)] for i in range(count)]


def _sample_step(run: Run, source: Source, step_file: _StepFile, room: int, rows: Mapping[Pile, set[str]]) -> _Sample:
    step, path = step_file
    file = read_responses(path, supervised=run.kind == "supervised")
    draws = [draw for pile in file.piles.values() for draw in pile]
    labels = [pile.label for pile in file.piles]
    groups = sorted(_fill(file.piles, room, rows), key=lambda group: (labels.index(group["label"]), group["draw"]))
    tasks = Counter(draw.pile.task for draw in draws if draw.pile.task)
    name = f"{source.folder}/{path.name}".lstrip("/")
    return _Sample(
        shown=_Step(step=step, file=name, groups=groups, total=len(draws), tasks=list(tasks.items())),
        fault=file.fault,
        results={(draw.pile, draw.problem): draw.result for draw in draws if source.held_out},
        counts=Counter(draw.pile.label for draw in draws),
    )


def _fill(piles: Mapping[Pile, list[Draw]], room: int, rows: Mapping[Pile, set[str]]) -> list[Group]:
    """Keeps groups until they fill `room` bytes of the page. Of a pile that is in `rows`, it keeps just those.

    Texts are shortened until those fit, with one group of each other pile, before any other pile gets a second.
    """
    needed = []
    optional = []
    for pile, draws in piles.items():
        if followed := [draw for draw in draws if draw.problem.row in rows.get(pile, ())]:
            needed.append(followed)
        else:
            needed.append(draws[:1])
            optional.append(draws[1:])
    parsed = [(draw, draw.records()) for draw in in_turn(needed)]
    limit = LONGEST_TEXT
    while limit > SHORTEST_TEXT and sum(page_size(to_group(*each, limit)) for each in parsed) > room:
        limit = max(SHORTEST_TEXT, limit * 3 // 4)
    kept = []
    for draw, records in chain(parsed, ((draw, draw.records()) for draw in in_turn(optional))):
        group = to_group(draw, records, limit)
        room -= page_size(group)
        if room < 0:
            break
        kept.append(group)
    return kept

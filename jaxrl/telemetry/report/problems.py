"""Lists every held-out problem with its results, so that one whose responses had no room can still be found."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

from jaxrl.telemetry.report.response_files import Pile, Problem, Result, in_turn
from jaxrl.telemetry.report.texts import LONGEST_TEXT, SHORTEST_TEXT, Text, clip, page_size

Results = Mapping[tuple[Pile, Problem], Result]  # of one step


class _Listed(TypedDict):
    row: str
    digest: str
    prompt: Text  # less its set's start and end
    answer: Text
    results: list[Result]  # for each of the page's steps


class ProblemSet(TypedDict):
    """As `menus.js` reads it."""

    label: str
    task: str
    start: str  # what all its prompts start with, such as a system prompt
    end: str
    problems: list[_Listed]


def list_problems(steps: Sequence[Results], room: int) -> tuple[list[ProblemSet], int]:
    """Fills at most `room` bytes, by shortening the prompts and then by leaving problems out. Also counts those."""
    piles: dict[Pile, list[Problem]] = defaultdict(list)
    for pile, problem in dict.fromkeys(key for results in steps for key in results):
        piles[pile].append(problem)
    sets = {pile: _empty_set(pile, problems) for pile, problems in piles.items()}
    room -= page_size(list(sets.values()))
    keys = list(in_turn([(pile, problem) for problem in problems] for pile, problems in piles.items()))

    def fill(limit: int) -> list[tuple[Pile, _Listed]]:
        listed = []
        left = room
        for pile, problem in keys:
            own = problem.prompt.removeprefix(sets[pile]["start"]).removesuffix(sets[pile]["end"])
            entry = _Listed(
                row=problem.row,
                digest=problem.digest,
                prompt=clip(own, limit),
                answer=clip(problem.answer, SHORTEST_TEXT),
                results=[results.get((pile, problem)) for results in steps],
            )
            left -= page_size(entry) + 1
            if left < 0:
                break
            listed.append((pile, entry))
        return listed

    limit = LONGEST_TEXT
    while len(listed := fill(limit)) < len(keys) and limit > SHORTEST_TEXT:
        limit //= 2
    for pile, entry in listed:
        sets[pile]["problems"].append(entry)
    return [each for each in sets.values() if each["problems"]], len(keys) - len(listed)


def _empty_set(pile: Pile, problems: Sequence[Problem]) -> ProblemSet:
    start = _shared_start([problem.prompt for problem in problems])
    end = _shared_start([problem.prompt.removeprefix(start)[::-1] for problem in problems])[::-1]
    return ProblemSet(label=pile.label, task=pile.task, start=start, end=end, problems=[])


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)[:LONGEST_TEXT]  # noqa: RUF071, since these are no paths

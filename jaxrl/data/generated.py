"""Problems that a user's function makes as they are needed, so that a task need never run out."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from jaxrl.config.values import FunctionSpec, function_name
from jaxrl.data.store import Problems
from jaxrl.data.types import Problem, Row
from jaxrl.errors import Stopped, UserError
from jaxrl.user_code import describe_error, load_function

HELD_OUT_ROWS = 200  # unless `eval.max_problems` says otherwise
_ROWS_AT_ONCE = 32
_MOST_DROPPED_IN_A_ROW = 1000
# Training's seeds count up, from a place that the run's seed chooses, and evaluation's count down. All fit in 31 bits.
_SEEDS_OF_A_RUN = 10**7
_RUN_SEEDS = 200
_LAST_SEED = 2**31 - 1

# Turns rows into problems. It gets their name for messages, and whether to log what it kept and dropped.
LoadRows = Callable[[list[Row], str, bool], Problems]


def held_out_rows(spec: FunctionSpec, count: int) -> list[Row]:
    return list(itertools.islice(_rows(spec, itertools.count(_LAST_SEED, -1), skip=0), count))


class GeneratedProblems:
    """An endless source. Ask for positions in rising order. The first few are made at once, to check the function."""

    def __init__(self, spec: FunctionSpec, run_seed: int, load: LoadRows) -> None:
        self._spec = spec
        self._first_seed = run_seed % _RUN_SEEDS * _SEEDS_OF_A_RUN
        self._load = load
        self._rows = _rows(spec, itertools.count(self._first_seed), skip=0)
        self._made = 0
        self._dropped_in_a_row = 0
        self.first = self._make_more(report=True)

    def at(self, position: int) -> Problem | None:
        """None if that row is dropped, as for too long a prompt. Raises `Stopped` if the function fails."""
        try:
            if position > self._made:  # after a resume
                self._rows = _rows(self._spec, itertools.count(self._first_seed + position), skip=position)
                self._made = position
            if position == self._made:
                self._make_more(report=False)
        except UserError as error:
            raise Stopped(f"Error: {error}") from None
        problem = self._latest.get(position)
        self._dropped_in_a_row = 0 if problem else self._dropped_in_a_row + 1
        if self._dropped_in_a_row > _MOST_DROPPED_IN_A_ROW:
            raise Stopped(f"Error: {function_name(self._spec)} makes only rows that are empty or too long.")
        return problem

    def _make_more(self, *, report: bool) -> Problems:
        start = self._made
        name = function_name(self._spec) + (f" from its row {start} on" if start else "")
        problems = self._load(list(itertools.islice(self._rows, _ROWS_AT_ONCE)), name, report)
        self._made += _ROWS_AT_ONCE
        self._latest = {start + each.index: dataclasses.replace(each, index=start + each.index) for each in problems}
        return problems


def _rows(spec: FunctionSpec, seeds: Iterator[int], skip: int) -> Iterator[Row]:
    """Calls a function with each seed. One that takes none yields its rows itself, and the first `skip` are passed."""
    function = load_function(spec)
    try:
        parameters = inspect.signature(function).parameters.values()
        if any(each.default is each.empty or each.name == "seed" for each in parameters):
            yield from map(function, seeds)
        else:
            yield from itertools.islice(_again_and_again(function), skip, None)
    except (Exception, SystemExit) as error:
        raise UserError(f"The generator {function_name(spec)} failed: {describe_error(error, spec)}") from None


def _again_and_again(function: Callable[[], object]) -> Iterator[Row]:
    while True:
        made = function()
        if isinstance(made, dict):
            raise TypeError("a function that returns one row must take a seed, so that a resume can make it again")
        rows = iter(cast(Iterable[Row], made))
        first = next(rows, None)
        if first is None:
            raise ValueError("it yields no rows")
        yield first
        yield from rows

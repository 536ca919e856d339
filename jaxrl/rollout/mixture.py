"""Which task's problem each draw names.

Tasks take turns in proportion to their weights. Each goes through its own problems in its own order, and the curriculum
may pass over one whose turn has come. A draw keeps its problem until it has been trained on or dropped.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np

from jaxrl.config import Config
from jaxrl.config.tasks import task_configs, task_weights
from jaxrl.data.generated import GeneratedProblems
from jaxrl.data.types import Problem
from jaxrl.rollout.curriculum import PassRates
from jaxrl.rollout.draws import Draws, problem_of
from jaxrl.rollout.types import Group

Source = Sequence[Problem] | GeneratedProblems


class SavedTask(TypedDict):
    turns: int  # how far it has come in its order of problems
    credit: float  # how many draws it is owed
    pass_rates: str


class SavedMixture(TypedDict):
    """What a checkpoint holds of a mixture, beside its `Draws`."""

    tasks: dict[str, SavedTask]
    unused: list[tuple[str, int]]  # the task and the turn of each of `Draws.unused`


class _Task:
    def __init__(self, name: str, source: Source, config: Config, saved: SavedTask) -> None:
        self.name = name
        self.turns = saved["turns"]
        self.credit = saved["credit"]
        self.skipped = 0
        size = 0 if isinstance(source, GeneratedProblems) else len(source)  # A generated problem never comes again.
        self.pass_rates = PassRates(size, config.curriculum, saved["pass_rates"])
        self._source = source
        self._config = config

    def take_turn(self) -> "_Drawn":
        while True:
            turn = self.turns
            self.turns += 1
            if self._is_skipped(turn):
                self.skipped += 1
            elif drawn := self.drawn_at(turn):
                return drawn

    def drawn_at(self, turn: int) -> "_Drawn | None":
        source = self._source
        problem = source.at(turn) if isinstance(source, GeneratedProblems) else source[self._position(turn)]
        return _Drawn(self, turn, dataclasses.replace(problem, task=self.name)) if problem else None

    def observe(self, turn: int, group: Group) -> None:
        if len(self.pass_rates.rates):
            self.pass_rates.add(self._position(turn), fmean(group.correct))

    def pass_rates_by_row(self) -> dict[int, float]:
        rates = self.pass_rates.rates
        if isinstance(self._source, GeneratedProblems):
            return {}
        scored = np.flatnonzero(~np.isnan(rates)).tolist()
        return {self._source[position].index: float(rates[position]) for position in scored}

    def _position(self, turn: int) -> int:
        return problem_of(turn, len(self.pass_rates.rates), self._config.seed, self._config.data)

    def _is_skipped(self, turn: int) -> bool:
        chance = self.pass_rates.chance(self._position(turn)) if len(self.pass_rates.rates) else 1.0
        if chance == 1:
            return False
        return np.random.default_rng([self._config.seed, turn, zlib.crc32(self.name.encode()), 1]).random() >= chance


class _Drawn(NamedTuple):
    task: _Task
    turn: int
    problem: Problem


class Mixture:
    """`sources` has each task's problems. `draws` and `saved` come from a checkpoint."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        config: Config,
        draws: Draws | None = None,
        saved: SavedMixture | None = None,
    ) -> None:
        self.start = draws or Draws()
        if saved is None:  # A new run; or one from e60d441, which has one task and skips nothing.
            at_start = SavedTask(turns=self.start.cursor, credit=0.0, pass_rates="")
            saved = SavedMixture(tasks=dict.fromkeys(sources, at_start), unused=[("", n) for n in self.start.unused])
        self._tasks = {
            name: _Task(name, sources[name], own, saved["tasks"][name]) for name, own in task_configs(config).items()
        }
        weights = task_weights(config)
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}
        self._has_curriculum = config.curriculum.enabled
        self._cursor = self.start.cursor
        self._drawn: dict[int, _Drawn] = {}
        for draw, (name, turn) in zip(self.start.unused, saved["unused"], strict=True):
            task = self._tasks[name]
            self._drawn[draw] = task.drawn_at(turn) or task.take_turn()

    def problem(self, draw: int) -> Problem:
        self._draw_until(draw + 1)
        return self._drawn[draw].problem

    def end_step(self, scored: Iterable[Group], draws: Draws) -> SavedMixture:
        """Adds a step's groups to the pass rates, and forgets the settled draws. Returns what to save with `draws`."""
        self._draw_until(draws.cursor)
        for group in sorted(scored, key=lambda group: group.draw):
            drawn = self._drawn[group.draw]
            drawn.task.observe(drawn.turn, group)
        self._drawn = {draw: self._drawn[draw] for draw in draws.unused}
        return SavedMixture(
            tasks={
                name: SavedTask(turns=task.turns, credit=task.credit, pass_rates=task.pass_rates.saved())
                for name, task in self._tasks.items()
            },
            unused=[(drawn.task.name, drawn.turn) for drawn in self._drawn.values()],
        )

    def take_metrics(self) -> dict[str, float | None]:
        """The curriculum's, since the last call."""
        if not self._has_curriculum:
            return {}
        tasks = self._tasks.values()
        problems = sum(len(task.pass_rates.rates) for task in tasks)
        skipped = sum(task.skipped for task in tasks)
        for task in tasks:
            task.skipped = 0
        return {
            "curriculum/solved": sum(task.pass_rates.count_solved() for task in tasks) / problems if problems else None,
            "curriculum/failed": sum(task.pass_rates.count_failed() for task in tasks) / problems if problems else None,
            "curriculum/skipped": skipped,
        }

    def pass_rates(self, task: str) -> dict[int, float]:
        """By the row's number in its source, for the problems that have been scored."""
        return self._tasks[task].pass_rates_by_row()

    def _draw_until(self, cursor: int) -> None:
        """Gives each new draw to the task that is owed the most, so that no task is ever far from its share."""
        while self._cursor < cursor:
            for name, share in self._shares.items():
                self._tasks[name].credit += share
            task = max((self._tasks[name] for name in sorted(self._shares)), key=lambda task: task.credit)
            task.credit -= 1
            self._drawn[self._cursor] = task.take_turn()
            self._cursor += 1

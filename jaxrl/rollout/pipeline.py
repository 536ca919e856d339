"""Gathers groups from a fleet, which samples for later steps while this one trains.

A group that starts under the weights of step v is due by step v + 1 + max_staleness. No more start than the steps
up to then can hold, and a step takes finished groups only if the rest can still be on time. So a straggler is
overtaken for as long as possible and then waited for: the bound on age drops nothing, and favours no short response.
"""

import asyncio
from dataclasses import dataclass

from jaxrl.config import Config
from jaxrl.rollout.collection import Collection, Collector
from jaxrl.rollout.groups import TaskRunners
from jaxrl.rollout.mixture import Mixture
from jaxrl.rollout.types import Group


@dataclass(eq=False)
class _Pending:
    """A group that has started, and that no step has taken yet."""

    draw: int
    due: int  # the last step that may train on it
    task: asyncio.Task[None] | None = None
    group: Group | None = None  # once it has finished


class Pipeline(Collector):
    """Keeps as many groups in flight as `rollout.max_staleness` allows, and hands each step the oldest finished."""

    def __init__(self, runner: TaskRunners, mixture: Mixture, config: Config) -> None:
        self._runner = runner
        self._mixture = mixture
        self._draws = mixture.start
        self._config = config
        self._pending: list[_Pending] = []  # in the order of starting, and so of being due
        self._next = Collection()  # the groups dropped since the last step took its own
        self._aborted_once: set[int] = set()  # draws
        self._version = 0  # of the weights under which new groups start
        self._collected_step = 0  # the last step that has taken its groups
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    async def collect(self, step: int) -> Collection:
        self._version = step - 1
        self._collected_step = step - 1
        self._start_groups()
        chosen = await self._wait_for_batch(step)

        collection = self._next
        self._next = Collection()
        self._collected_step = step
        collection.kept = [entry.group for entry in chosen if entry.group]
        rest = self._pending_except(chosen)
        late = [entry for entry in rest if entry.due <= step]
        self._pending = [entry for entry in rest if entry.due > step]
        self._give_up(late, collection)
        # A resume draws again whatever this step neither trains on nor drops.
        collection.draws = self._draws.give_back([entry.draw for entry in self._pending])
        collection.mixture = self._mixture.end_step(collection.scored, collection.draws)
        await _cancel(late)
        self._start_groups()
        return collection

    async def close(self) -> None:
        await _cancel(self._pending)

    async def _wait_for_batch(self, step: int) -> list[_Pending]:
        while not self._error:
            chosen = self._choose(step)
            if chosen is not None:
                return chosen
            self._changed.clear()
            await self._changed.wait()
        raise self._error

    def _choose(self, step: int) -> list[_Pending] | None:
        """Returns the oldest finished groups, if the step may go ahead with them. Only oversampled ones may be late."""
        wanted = self._config.rollout.prompts_per_step
        spare = self._config.rollout.oversample
        chosen = [entry for entry in self._pending if entry.group][:wanted]
        if len(chosen) < min(wanted, len(self._pending)):
            return None
        rest = self._pending_except(chosen)
        on_time = all(place < (entry.due - step) * wanted + spare for place, entry in enumerate(rest))
        return chosen if on_time else None

    def _pending_except(self, chosen: list[_Pending]) -> list[_Pending]:
        taken = set(chosen)
        return [entry for entry in self._pending if entry not in taken]

    def _give_up(self, late: list[_Pending], collection: Collection) -> None:
        """Gives back the draws that no later step may train on, except those that are aborted for the second time.

        Were those drawn again for ever, the slowest problems would come to fill all the spare places.
        """
        collection.surplus = [entry.group.without_routes() for entry in late if entry.group]
        collection.aborted = len(late) - len(collection.surplus)
        unfinished = {entry.draw for entry in late if not entry.group}
        twice = unfinished & self._aborted_once
        collection.slow = [Group(draw, self._mixture.problem(draw), (), ("aborted twice",)) for draw in sorted(twice)]
        logged = {group.draw for group in (*collection.kept, *collection.uniform, *collection.failed)}
        self._aborted_once = (self._aborted_once | unfinished) - twice - logged
        self._draws = self._draws.give_back([entry.draw for entry in late if entry.draw not in twice])

    def _start_groups(self) -> None:
        """Starts as many groups as the steps up to their due step can hold."""
        rollout = self._config.rollout
        due = min(self._version + 1 + rollout.max_staleness, self._config.steps)
        steps_left = due - self._collected_step
        room = steps_left * rollout.prompts_per_step + rollout.oversample - len(self._pending)
        if steps_left <= 0 or room <= 0 or self._out_of_refills():
            return
        taken, self._draws = self._draws.take(room)
        for draw in taken:
            entry = _Pending(draw, due)
            entry.task = asyncio.create_task(self._sample(entry, self._version))
            self._pending.append(entry)

    def _out_of_refills(self) -> bool:
        """A refill round stands for twice a batch, which is the most that one draws on the embedded sampler."""
        config = self._config
        return len(self._next.sampled) > 2 * config.rollout.prompts_per_step * config.algorithm.max_refills

    async def _sample(self, entry: _Pending, version: int) -> None:
        """Runs one group, and starts another in its place if it cannot be trained on."""
        config = self._config
        try:
            await self._runner.sampler.ready(version)
            problem = self._mixture.problem(entry.draw)
            (entry.group,) = await self._runner.run([(entry.draw, problem)], (config.seed, version + 1))
            if self._next.drop_if_unusable(entry.group, dynamic_sampling=config.algorithm.dynamic_sampling):
                self._pending.remove(entry)
                if not self._out_of_refills():
                    self._next.refills += 1
                self._start_groups()
        except Exception as error:
            self._error = error
        self._changed.set()


async def _cancel(entries: list[_Pending]) -> None:
    tasks = [entry.task for entry in entries if entry.task]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)

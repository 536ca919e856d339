"""A step's worth of groups, and the simplest way to gather one: in rounds, with nothing left running."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.rollout.draws import Draws
from jaxrl.rollout.groups import TaskRunners
from jaxrl.rollout.mixture import Mixture, SavedMixture
from jaxrl.rollout.types import Group


@dataclass
class Collection:
    """The groups that one step sampled, by what becomes of them."""

    draws: Draws = field(default_factory=Draws)  # after this step
    mixture: SavedMixture | None = None  # after this step
    kept: list[Group] = field(default_factory=list)  # to be trained on
    filtered: list[Group] = field(default_factory=list)  # dropped by the user's own loop
    uniform: list[Group] = field(default_factory=list)  # dropped by dynamic sampling
    failed: list[Group] = field(default_factory=list)  # dropped because a reward or an episode failed
    surplus: list[Group] = field(default_factory=list)  # not needed; drawn again later
    aborted: int = 0  # the same, but unfinished
    slow: list[Group] = field(default_factory=list)  # of those, dropped for being aborted a second time
    refills: int = 0

    @property
    def sampled(self) -> list[Group]:
        """Every group that finished."""
        return [*self.kept, *self.filtered, *self.uniform, *self.failed, *self.surplus]

    @property
    def scored(self) -> list[Group]:
        """Every group with a reward for each of its responses."""
        return [*self.kept, *self.filtered, *self.uniform, *self.surplus]

    @property
    def errors(self) -> list[str]:
        """The rewards' errors."""
        return [error for group in self.failed for error in group.errors]

    @property
    def failures(self) -> list[str]:
        """The episodes' errors."""
        return [failure for group in self.failed for failure in group.failures]

    def drop_if_unusable(self, group: Group, *, dynamic_sampling: bool) -> bool:
        """Adds a group that cannot be trained on to `failed` or `uniform`. Returns whether it did."""
        if group.errors or group.failures:
            self.failed.append(group.without_routes())
            return True
        # Not `losses.is_informative`, which would import JAX.
        if dynamic_sampling and len(set(group.correct)) == 1:
            self.uniform.append(group.without_routes())
            return True
        return False

    def keeping(self, groups: Iterable[Group]) -> "Collection":
        """Returns a copy that keeps `groups`, in their order, and counts the other kept ones as `filtered`.

        Each must be one of the kept groups, though its rewards may have changed.
        """
        if not isinstance(groups, Iterable):
            raise UserError(f"update() takes a list of the groups from collect(); got {type(groups).__name__}.")
        chosen = list(groups)
        if len(chosen) > len(self.kept):
            raise UserError(
                f"update() got {len(chosen)} groups, but collect() returned {len(self.kept)}. "
                "For a larger batch, raise rollout.prompts_per_step."
            )
        remaining = {group.draw: group for group in self.kept}
        for group in chosen:
            if not isinstance(group, Group):
                raise UserError(f"update() takes the groups from collect(); one is a {type(group).__name__}.")
            original = remaining.pop(group.draw, None)
            if original is None or original.problem is not group.problem:
                raise UserError(
                    f"update() got the group of draw {group.draw} twice, or from another collect() than the last. "
                    "Each is trained on once; algorithm.epochs makes more passes over a batch."
                )
            if not len(group.attempts) == len(group.scores) == len(original.attempts):
                raise UserError(
                    f"The group of draw {group.draw} has {len(group.scores)} scored responses, but "
                    f"rollout.samples_per_prompt is {len(original.attempts)}. Keep or drop whole groups."
                )
        return replace(self, kept=chosen, filtered=[group.without_routes() for group in remaining.values()])


class Collector(Protocol):
    """Gathers each step's groups from a sampler."""

    async def collect(self, step: int) -> Collection:
        """Returns the groups of `step`. The weights of the step before must have been published."""

    async def close(self) -> None:
        """Ends whatever is still being sampled."""
        return


class Rounds(Collector):
    """Samples until the batch is full or the refills run out. Selection follows draw order, never timing."""

    def __init__(self, runner: TaskRunners, mixture: Mixture, config: Config) -> None:
        self._runner = runner
        self._mixture = mixture
        self._draws = mixture.start
        self._config = config

    async def collect(self, step: int) -> Collection:
        algorithm = self._config.algorithm
        wanted = self._config.rollout.prompts_per_step
        collection = Collection(self._draws)
        round_size = wanted
        while True:
            taken, collection.draws = collection.draws.take(round_size)
            problems = [(draw, self._mixture.problem(draw)) for draw in taken]
            for group in await self._runner.run(problems, (self._config.seed, step)):
                if collection.drop_if_unusable(group, dynamic_sampling=algorithm.dynamic_sampling):
                    continue
                if len(collection.kept) < wanted:
                    collection.kept.append(group)
                else:
                    collection.surplus.append(group.without_routes())
            shortfall = wanted - len(collection.kept)
            if not shortfall or collection.refills == algorithm.max_refills:
                break
            collection.refills += 1
            round_size = 2 * shortfall if algorithm.dynamic_sampling else shortfall
        collection.draws = collection.draws.give_back([group.draw for group in collection.surplus])
        collection.mixture = self._mixture.end_step(collection.scored, collection.draws)
        self._draws = collection.draws
        return collection

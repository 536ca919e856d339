"""Batches of scored responses. Synchronous training is the case where the collector leaves nothing running."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.learner.batches import PackBatch, plan_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.losses import adapt_kl_coef
from jaxrl.rollout.collection import Collection, Collector
from jaxrl.rollout.mixture import Mixture
from jaxrl.rollout.types import Group
from jaxrl.runs.resume import Progress
from jaxrl.samplers.types import Sampler
from jaxrl.telemetry import summaries
from jaxrl.telemetry.alarms import Alarms
from jaxrl.telemetry.metrics import Line, Metrics, Response, number
from jaxrl.trainer.evaluation import Evaluator
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources.types import Evaluated, Source

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Rollout:
    """The first half of a step: its groups, and the times at which it reached each point."""

    groups: Collection
    curriculum: Mapping[str, float | None]  # its metrics
    started_at: float
    published_at: float
    sampled_at: float

    @property
    def kept(self) -> list[Group]:
        return self.groups.kept

    def keeping(self, chosen: Iterable[Group]) -> "Rollout":
        return replace(self, groups=self.groups.keeping(chosen))


@dataclass
class Rollouts(Source[Rollout]):
    config: Config
    control: RunControl
    tokenizer: "PreTrainedTokenizerBase"
    packing: PackingSpec
    sampler: Sampler
    mixture: Mixture
    collector: Collector
    evaluator: Evaluator

    def __post_init__(self) -> None:
        self._run = self.control.run
        self._alarms = Alarms(self.config, self._run.folder.metrics())

    @property
    def has_held_out_sets(self) -> bool:
        return bool(self.evaluator.sets)

    async def collect(self, step: int) -> Rollout:
        """Publishes the weights, and gathers the scored groups."""
        control = self.control
        started_at = time.monotonic()
        await control.enter_phase(step, "weight_sync")
        await control.unless_stopped(self.sampler.publish(step - 1))
        published_at = time.monotonic()
        await control.enter_phase(step, "rollout")
        groups = await control.unless_stopped(self.collector.collect(step))
        self._alarms.check_failures(groups.errors, groups.failures, len(groups.scored))
        await self.release_devices()
        return Rollout(groups, self.mixture.take_metrics(), started_at, published_at, sampled_at=time.monotonic())

    def plan_batches(self, collected: Rollout, step: int) -> tuple[Sequence[PackBatch], Metrics]:
        kl = self.config.kl
        kl_coef = kl.coef * self._run.progress.kl_factor if kl.target else kl.coef
        packers, penalty = plan_batches(collected.kept, step, self.config, self.packing, kl_coef)
        return packers, {"reward/overlong_penalty": penalty}

    def records(self, collected: Rollout, step: int) -> list[Response]:
        with_tokens = self.config.rollout.save_tokens
        return summaries.step_records(collected.groups, self.tokenizer, step, with_tokens=with_tokens)

    def progress_after(self, collected: Rollout, step: int, metrics: Metrics) -> Progress:
        groups = collected.groups
        kl_factor = self._next_kl_factor(metrics, len(groups.kept))
        metrics = metrics | self._rollout_metrics(step, collected)
        self._check_groups(step, metrics, groups)
        return Progress(step, groups.draws, metrics, kl_factor, groups.mixture)

    def take_metrics(self) -> Metrics:
        return {**self.sampler.take_metrics()}

    def check_metrics(self, line: Line) -> None:
        self._alarms.check_metrics(line)

    async def evaluate(self, step: int) -> Evaluated:
        await self.control.unless_stopped(self.sampler.publish(step))
        return await self.control.unless_stopped(self.evaluator.run(step))

    async def release_devices(self) -> None:
        await self.control.unless_stopped(self.sampler.release())

    def pass_rates(self, task: str) -> dict[int, float]:
        tasks = list(self.config.tasks) or [""]
        if task not in tasks:
            raise UserError(f"pass_rates() takes the name of a task, one of {tasks}; got {task!r}.")
        return self.mixture.pass_rates(task)

    async def close(self) -> None:
        await self.collector.close()

    def _next_kl_factor(self, metrics: Metrics, groups: int) -> float:
        """Moves the factor of `kl.coef` so that the KL approaches `kl.target`, if that is set."""
        kl = self.config.kl
        factor = self._run.progress.kl_factor
        measured = metrics.get("kl")
        if not kl.target or measured is None or metrics["skipped_updates"]:
            return factor
        samples = groups * self.config.rollout.samples_per_prompt
        return adapt_kl_coef(factor, measured, target=kl.target, samples=samples, horizon=kl.horizon)

    def _rollout_metrics(self, step: int, rollout: Rollout) -> Metrics:
        """Returns the metrics of the step's groups and of its times."""
        metrics = summaries.collection_metrics(rollout.groups, step) | dict(rollout.curriculum)
        metrics |= summaries.task_metrics(rollout.groups, self.config.tasks)
        seconds = time.monotonic() - rollout.started_at
        metrics["time/sample"] = rollout.sampled_at - rollout.started_at
        metrics["time/trainer_idle"] = rollout.sampled_at - rollout.published_at
        metrics["time/step"] = seconds
        metrics["time/tokens_per_second"] = number(metrics, "tokens/sampled") / seconds
        return metrics

    def _check_groups(self, step: int, metrics: Metrics, groups: Collection) -> None:
        # The warnings name settings to change, and no setting is to blame for what the user's own loop dropped.
        collected = len(groups.kept) + len(groups.filtered)
        line = {"step": step, **metrics, "groups/kept": collected}
        self._alarms.check_groups(line, [group.rewards for group in groups.scored])

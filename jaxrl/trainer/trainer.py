"""A training step, as host 0 runs it. Synchronous training is the case where the collector leaves nothing running."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from jaxrl.config import Config
from jaxrl.hosts.commands import Hosts
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.batches import plan_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.losses import adapt_kl_coef
from jaxrl.models.transformer import Transformer
from jaxrl.rollout.collection import Collection, Collector
from jaxrl.rollout.mixture import Mixture
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run, Wording
from jaxrl.samplers.types import Sampler
from jaxrl.telemetry import summaries
from jaxrl.telemetry.alarms import Alarms
from jaxrl.telemetry.metrics import Line, Metrics, number
from jaxrl.telemetry.utilization import seconds_at_peak
from jaxrl.trainer.evaluation import Evaluator
from jaxrl.trainer.staging import stage_batches
from jaxrl.trainer.worker import Worker

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

Result = TypeVar("Result")


def _status(line: Line) -> str:
    return (
        f"reward {line['reward/mean']:.2f}, {line['time/tokens_per_second']:,.0f} tok/s, "
        f"sample {line['time/sample']:.1f}s, train {line['time/train']:.1f}s"
    )


WORDING = Wording(position="step {step}", position_of_total="step {step} of {steps}", status=_status)


@dataclass(frozen=True)
class Rollout:
    """The first half of a step: its groups, and the times at which it reached each point."""

    groups: Collection
    curriculum: Mapping[str, float | None]  # its metrics
    started_at: float
    published_at: float
    sampled_at: float


@dataclass
class Trainer:
    """Trains a language model. It runs on host 0's event loop, and gives all device work to every host's `Worker`."""

    config: Config
    run: Run[Progress]
    hosts: Hosts[Worker]
    model: Transformer
    tokenizer: "PreTrainedTokenizerBase"
    packing: PackingSpec
    sampler: Sampler
    mixture: Mixture
    collector: Collector
    evaluator: Evaluator

    def __post_init__(self) -> None:
        self._worker = self.hosts.worker
        self._alarms = Alarms(self.config, self.run.folder.metrics())
        self._evaluation: Metrics | None = None  # of the current weights, once there is one
        self._shards_of_hosts: list[list[int]] = []
        # Updates and saves run here, one at a time, so that an episode that blocks the loop cannot leave one half done.
        self._state_thread = ThreadPoolExecutor(1, "jaxrl-state")

    async def collect(self) -> Rollout:
        """Publishes the weights, and gathers the scored groups of the next step."""
        step = self.run.step + 1
        await self._worker.call(Worker.start_profile, step)
        started_at = time.monotonic()
        await self._enter_phase(step, "weight_sync")
        await self._unless_stopped(self.sampler.publish(step - 1))
        published_at = time.monotonic()
        await self._enter_phase(step, "rollout")
        groups = await self._unless_stopped(self.collector.collect(step))
        self._alarms.check_failures(groups.errors, groups.failures, len(groups.scored))
        await self._unless_stopped(self.sampler.release())
        return Rollout(groups, self.mixture.take_metrics(), started_at, published_at, sampled_at=time.monotonic())

    async def update(self, rollout: Rollout) -> Line:
        """Trains on the kept groups, saves and evaluates if those are due, and logs the step. Returns its line."""
        self._evaluation = None
        await asyncio.wrap_future(self._in_state_thread(partial(self._advance, rollout)))
        progress = self.run.progress
        self.run.progress = replace(progress, metrics=progress.metrics | self.sampler.take_metrics())
        await self._worker.call(Worker.stop_profile)
        if self.run.checkpoint_due():
            await self.save()
        return await self.log_step()

    async def log_step(self) -> Line:
        """Logs the current step's line, with an evaluation if one is due."""
        evaluation = await self.evaluate() if self.run.evaluation_due() else {}
        memory = await self._worker.call(Worker.memory_metrics)
        line = self.run.log({**evaluation, **memory})
        self._alarms.check_metrics(line)
        return line

    async def evaluate(self) -> Metrics:
        """Scores the current weights on any held-out sets, and saves the responses. It does so once for each step."""
        if self._evaluation is None and self.evaluator.sets:
            step = self.run.step
            started_at = time.monotonic()
            await self._enter_phase(step, "validation")
            await self._unless_stopped(self.sampler.publish(step))
            metrics, responses = await self._unless_stopped(self.evaluator.run(step))
            self.run.folder.write_responses("evaluations", step, responses)
            self._evaluation = {**metrics, "time/eval": time.monotonic() - started_at}
        return dict(self._evaluation or {})

    async def save(self) -> None:
        """Starts to write a checkpoint, unless the current step has one."""
        await asyncio.wrap_future(self._in_state_thread(self._save))

    async def wait_for_checkpoints(self) -> None:
        await asyncio.wrap_future(self._in_state_thread(self._wait_for_checkpoints))

    def save_from_another_thread(self) -> None:
        """Waits for any update, and writes a whole checkpoint. It has no need of the event loop."""
        self._in_state_thread(self._save).result()
        self._in_state_thread(self._wait_for_checkpoints).result()

    async def close(self) -> None:
        """Ends any sampling, and waits for the last checkpoint."""
        await self.collector.close()
        await self.wait_for_checkpoints()

    async def check_stop(self) -> None:
        """Raises `Stopped` if any host has had a stop signal."""
        if self.hosts.stop_signal:
            raise self.run.stopped_by(self.hosts.stop_signal)

    def _in_state_thread(self, work: Callable[[], Coroutine[object, None, None]]) -> Future[None]:
        return self._state_thread.submit(lambda: asyncio.run(work()))

    async def _save(self) -> None:
        if self.run.unsaved:
            with self.run.saving() as record:
                await self._enter_phase(self.run.step, "checkpoint")
                await self._worker.call(Worker.save, self.run.step, record)

    async def _wait_for_checkpoints(self) -> None:
        await self._worker.call(Worker.wait_for_checkpoints)

    async def _advance(self, rollout: Rollout) -> None:
        """Takes the weights, the saved responses and the run's progress from one step to the next."""
        step = self.run.step + 1
        groups = rollout.groups
        metrics = await self._learn(step, groups)
        kl_factor = self._next_kl_factor(metrics, len(groups.kept))
        metrics |= self._rollout_metrics(step, rollout)
        self._check_groups(step, metrics, groups)
        self.run.progress = Progress(step, groups.draws, metrics, kl_factor, groups.mixture)

    async def _learn(self, step: int, groups: Collection) -> Metrics:
        """Updates the weights on each mini-batch of the kept groups, and meanwhile saves the responses."""
        config = self.config
        started_at = time.monotonic()
        kl_coef = config.kl.coef * self.run.progress.kl_factor if config.kl.target else config.kl.coef
        packers, penalty = plan_batches(groups.kept, step, config, self.packing, kl_coef)
        await self._enter_phase(step, "reference_logprob")
        self._shards_of_hosts = self._shards_of_hosts or await self._worker.gather(Worker.token_shards)
        batches = await stage_batches(packers, self._worker, self._shards_of_hosts, self.model.layout)
        await self._enter_phase(step, "actor_update")
        updating = asyncio.create_task(self._worker.call(Worker.update))
        await asyncio.to_thread(self._log_responses, step, groups)
        at_peak = await asyncio.to_thread(
            seconds_at_peak,
            self.model,
            batches,
            epochs=config.algorithm.epochs,
            critic=AuxiliaryModels.of(self.model, config).critic,
            peak_tflops=config.telemetry.peak_tflops,
        )
        metrics = summaries.update_metrics(batches, await updating)
        seconds = time.monotonic() - started_at
        metrics["reward/overlong_penalty"] = penalty
        metrics["time/train"] = seconds
        metrics["time/mfu"] = None if at_peak is None else at_peak / seconds
        return metrics

    def _next_kl_factor(self, metrics: Metrics, groups: int) -> float:
        """Moves the factor of `kl.coef` so that the KL approaches `kl.target`, if that is set."""
        kl = self.config.kl
        factor = self.run.progress.kl_factor
        measured = metrics.get("kl")
        if not kl.target or measured is None or metrics["skipped_updates"]:
            return factor
        samples = groups * self.config.rollout.samples_per_prompt
        return adapt_kl_coef(factor, measured, target=kl.target, samples=samples, horizon=kl.horizon)

    def _log_responses(self, step: int, groups: Collection) -> None:
        self.run.log_responses(step, summaries.step_records(groups, self.tokenizer, step))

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

    async def _enter_phase(self, step: int, phase: str) -> None:
        await self._worker.call(Worker.enter_phase, step, phase)

    async def _unless_stopped(self, sampling: Awaitable[Result]) -> Result:
        """Awaits `sampling`, but abandons it on a stop signal, since it can outlast a preemption's notice.

        A resumed run draws the same problems again.
        """
        task = asyncio.ensure_future(sampling)
        try:
            while not task.done():
                await self.check_stop()
                await asyncio.wait([task], timeout=0.1)
        finally:
            task.cancel()
        return task.result()

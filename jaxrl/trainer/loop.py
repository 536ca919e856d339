"""The training loop. Synchronous training is the case where the collector leaves nothing running."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from jaxrl.errors import Stopped
from jaxrl.hosts.commands import Hosts
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.batches import make_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.losses import adapt_kl_coef
from jaxrl.rollout.collection import Collection, Collector
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run, Wording
from jaxrl.samplers.types import Sampler
from jaxrl.telemetry import summaries
from jaxrl.telemetry.alarms import Alarms
from jaxrl.telemetry.metrics import Line, Metrics, number
from jaxrl.telemetry.utilization import mfu
from jaxrl.trainer.setup import Setup
from jaxrl.trainer.worker import Worker

Result = TypeVar("Result")


def _status(line: Line) -> str:
    return (
        f"reward {line['reward/mean']:.2f}, {line['time/tokens_per_second']:,.0f} tok/s, "
        f"sample {line['time/sample']:.1f}s, train {line['time/train']:.1f}s"
    )


WORDING = Wording(position="step {step}", position_of_total="step {step} of {steps}", status=_status)


class Loop:
    """Trains a language model. It runs on host 0, and gives all device work to the `Worker` of every host."""

    def __init__(
        self,
        setup: Setup,
        sampler: Sampler,
        collector: Collector,
        packing: PackingSpec,
        hosts: Hosts[Worker],
        run: Run[Progress],
    ) -> None:
        self.setup = setup
        self.config = setup.config
        self.sampler = sampler
        self.collector = collector
        self.packing = packing
        self.hosts = hosts
        self.run = run
        self.evaluator = setup.evaluator(sampler)
        self.alarms = Alarms(self.config, run.folder.metrics())

    async def train(self, *, logged: bool) -> None:
        """Trains to the last step. `logged` says whether the step that it starts from has its line of metrics."""
        try:
            if not logged:
                await self.evaluate_and_log()
            while not self.run.finished:
                await self.hosts.worker.call(Worker.start_profile, self.run.step + 1)
                await self.step(self.run.step + 1)
                await self.hosts.worker.call(Worker.stop_profile)
                if self.run.checkpoint_due():
                    await self.save()
                await self.evaluate_and_log()
        except Stopped:
            await self.save()
            raise
        finally:
            await self.collector.close()
            await self.hosts.worker.call(Worker.wait_for_checkpoints)

    async def step(self, step: int) -> None:
        """Publishes the weights, collects scored groups, trains on them, and moves the run's progress to `step`."""
        started = time.monotonic()
        await self.enter_phase(step, "weight_sync")
        await self.unless_stopped(self.sampler.publish(step - 1))
        published = time.monotonic()
        groups = await self.collect(step)
        sampled = time.monotonic()
        metrics = await self.learn(step, groups)
        kl_factor = self.next_kl_factor(metrics, len(groups.kept))

        responses = await asyncio.to_thread(summaries.step_records, groups, self.setup.tokenizer, step)
        await asyncio.to_thread(self.run.log_responses, step, responses)
        metrics |= summaries.collection_metrics(groups, step)
        metrics |= self.sampler.take_metrics()
        seconds = time.monotonic() - started
        metrics["time/sample"] = sampled - started
        metrics["time/trainer_idle"] = sampled - published
        metrics["time/step"] = seconds
        metrics["time/tokens_per_second"] = number(metrics, "tokens/sampled") / seconds
        scored = (*groups.kept, *groups.uniform, *groups.surplus)
        rewards = [[score.reward for score in group.scores] for group in scored]
        self.alarms.check_groups({"step": step, **metrics}, rewards)
        self.run.progress = Progress(step, groups.draws, metrics, kl_factor)

    async def collect(self, step: int) -> Collection:
        await self.enter_phase(step, "rollout")
        groups = await self.unless_stopped(self.collector.collect(step))
        self.alarms.check_failures(groups.errors, groups.failures, len(groups.sampled) - len(groups.failed))
        await self.unless_stopped(self.sampler.release())
        return groups

    async def learn(self, step: int, groups: Collection) -> Metrics:
        """Packs the kept groups into mini-batches, and updates the weights on each."""
        config = self.config
        model = self.setup.model
        started = time.monotonic()
        kl_coef = config.kl.coef * self.run.progress.kl_factor if config.kl.target else config.kl.coef
        batches, penalty = await asyncio.to_thread(make_batches, groups.kept, step, config, self.packing, kl_coef)
        await self.enter_phase(step, "reference_logprob")
        for batch in batches:
            await self.hosts.worker.call(Worker.stage, batch)
        await self.enter_phase(step, "actor_update")
        updates = await self.hosts.worker.call(Worker.update)
        metrics = summaries.update_metrics(batches, updates)
        seconds = time.monotonic() - started
        metrics["reward/overlong_penalty"] = penalty
        metrics["time/train"] = seconds
        metrics["time/mfu"] = mfu(
            model,
            batches,
            seconds,
            epochs=config.algorithm.epochs,
            critic=AuxiliaryModels.of(model, config).critic,
            peak_tflops=config.telemetry.peak_tflops,
        )
        return metrics

    def next_kl_factor(self, metrics: Metrics, groups: int) -> float:
        """Moves the factor of `kl.coef` so that the KL approaches `kl.target`, if that is set."""
        kl = self.config.kl
        factor = self.run.progress.kl_factor
        measured = metrics.get("kl")
        if not kl.target or measured is None or metrics["skipped_updates"]:
            return factor
        samples = groups * self.config.rollout.samples_per_prompt
        return adapt_kl_coef(factor, measured, target=kl.target, samples=samples, horizon=kl.horizon)

    async def evaluate_and_log(self) -> None:
        """Logs the current step's line, with an evaluation if one is due."""
        evaluation = await self.evaluate() if self.run.evaluation_due() else {}
        memory = await self.hosts.worker.call(Worker.memory_metrics)
        line = self.run.log({**evaluation, **memory})
        self.alarms.check_metrics(line)

    async def evaluate(self) -> Metrics:
        """Scores the current weights on the held-out sets, if there are any, and saves the responses."""
        if not self.evaluator:
            return {}
        step = self.run.step
        started = time.monotonic()
        await self.enter_phase(step, "validation")
        await self.unless_stopped(self.sampler.publish(step))
        metrics, responses = await self.unless_stopped(self.evaluator.run(step))
        self.run.folder.write_responses("evaluations", step, responses)
        return {**metrics, "time/eval": time.monotonic() - started}

    async def save(self) -> None:
        """Starts to write a checkpoint, unless the current step has one."""
        if self.run.unsaved:
            with self.run.saving() as record:
                await self.enter_phase(self.run.step, "checkpoint")
                await self.hosts.worker.call(Worker.save, self.run.step, record)

    async def enter_phase(self, step: int, phase: str) -> None:
        await self.hosts.worker.call(Worker.enter, step, phase)

    async def unless_stopped(self, sampling: Awaitable[Result]) -> Result:
        """Awaits `sampling`, but abandons it on a stop signal, since it can outlast a preemption's notice.

        A resumed run draws the same problems again.
        """
        task = asyncio.ensure_future(sampling)
        while not self.hosts.stop_signal:
            done, _ = await asyncio.wait([task], timeout=0.1)
            if done:
                return task.result()
        task.cancel()
        raise self.run.stopped_by(self.hosts.stop_signal)

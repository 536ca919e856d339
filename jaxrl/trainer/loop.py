"""The training loop. Synchronous training is the case where the collector leaves nothing running."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxrl.errors import Stopped
from jaxrl.hosts.commands import Hosts
from jaxrl.learner.batches import make_batches
from jaxrl.learner.companions import Companions
from jaxrl.learner.packing import PackingSpec
from jaxrl.losses import adapt_kl_coef
from jaxrl.rollout.collection import Collection, Collector
from jaxrl.runs.resume import Progress
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.types import Sampler
from jaxrl.telemetry import summaries
from jaxrl.telemetry.alarms import Alarms
from jaxrl.telemetry.compiles import CompileCounter
from jaxrl.telemetry.display import Display
from jaxrl.telemetry.utilization import mfu
from jaxrl.trainer.setup import Setup
from jaxrl.trainer.worker import Worker

T = TypeVar("T")


@dataclass
class Loop:
    setup: Setup
    sampler: Sampler
    collector: Collector
    packing: PackingSpec
    hosts: Hosts[Worker]
    folder: RunFolder
    display: Display
    progress: Progress
    compiles: CompileCounter = field(default_factory=CompileCounter)

    def __post_init__(self) -> None:
        self.config, self.evaluator = self.setup.config, self.setup.evaluator(self.sampler)
        self.alarms = Alarms(self.config, self.folder.metrics())
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()

    async def run(self, *, logged: bool) -> None:
        """`logged` says whether the step that the run starts from already has its line of metrics."""
        try:
            if not logged:
                await self.evaluate_and_log()
            while self.progress.step < self.config.steps:
                await self.hosts.worker.call(Worker.start_profile, self.progress.step + 1)
                await self.step(self.progress.step + 1)
                await self.hosts.worker.call(Worker.stop_profile)
                if self.checkpoint_due():
                    await self.save()
                await self.evaluate_and_log()
        except Stopped:
            await self.save()
            raise
        finally:
            await self.collector.close()
            await self.hosts.worker.call(Worker.wait_for_checkpoints)

    async def step(self, step: int) -> None:
        started = time.monotonic()
        await self.hosts.worker.call(Worker.enter, step, "weight_sync")
        await self.unless_stopped(self.sampler.publish(step - 1))
        published = time.monotonic()
        await self.hosts.worker.call(Worker.enter, step, "rollout")
        groups = await self.unless_stopped(self.collector.collect(step))
        self.alarms.check_failures(groups.errors, groups.failures, len(groups.sampled) - len(groups.failed))
        await self.unless_stopped(self.sampler.release())
        sampled = time.monotonic()
        metrics, kl_factor = await self.learn(step, groups)

        records = await asyncio.to_thread(summaries.step_records, groups, self.setup.tokenizer, step)
        await asyncio.to_thread(self.folder.write_responses, "trajectories", step, records)
        self.display.show_responses(step, records)
        metrics |= summaries.collection_metrics(groups, step) | self.sampler.take_metrics()
        metrics |= {"time/sample": sampled - started, "time/trainer_idle": sampled - published}
        metrics["time/step"] = time.monotonic() - started
        metrics["time/tokens_per_second"] = metrics["tokens/sampled"] / metrics["time/step"]
        rewards = [[score.reward for score in g.scores] for g in (*groups.kept, *groups.uniform, *groups.surplus)]
        self.alarms.check_groups({"step": step, **metrics}, rewards)
        self.progress = Progress(step, groups.draws, metrics, kl_factor)

    async def learn(self, step: int, groups: Collection) -> tuple[dict[str, Any], float]:
        config, kl, factor, started = self.config, self.config.kl, self.progress.kl_factor, time.monotonic()
        coef = kl.coef * (factor if kl.target else 1)
        batches, penalty = await asyncio.to_thread(make_batches, groups.kept, step, config, self.packing, coef)
        await self.hosts.worker.call(Worker.enter, step, "reference_logprob")
        for batch in batches:
            await self.hosts.worker.call(Worker.stage, batch)
        await self.hosts.worker.call(Worker.enter, step, "actor_update")
        metrics = summaries.update_metrics(batches, await self.hosts.worker.call(Worker.update))
        seconds, model = time.monotonic() - started, self.setup.model
        metrics |= {"reward/overlong_penalty": penalty, "time/train": seconds}
        metrics["time/mfu"] = mfu(model, config, batches, seconds, Companions.of(model, config).critic)
        if kl.target and metrics["kl"] is not None and not metrics["skipped_updates"]:
            samples = len(groups.kept) * config.rollout.samples_per_prompt
            factor = adapt_kl_coef(factor, metrics["kl"], target=kl.target, samples=samples, horizon=kl.horizon)
        return metrics, factor

    async def evaluate_and_log(self) -> None:
        step, every = self.progress.step, self.config.eval.every
        line: dict[str, Any] = {"step": step, **self.progress.metrics}
        if self.evaluator and (step in (0, self.config.steps) or (every and step % every == 0)):
            started = time.monotonic()
            await self.hosts.worker.call(Worker.enter, step, "validation")
            await self.unless_stopped(self.sampler.publish(step))
            metrics, records = await self.unless_stopped(self.evaluator.run(step))
            self.folder.write_responses("evaluations", step, records)
            line |= metrics | {"time/eval": time.monotonic() - started}
        line |= await self.hosts.worker.call(Worker.memory_metrics) | {"compiles": self.compiles.take()}
        self.folder.append("metrics", [line])
        self.display.show(line)
        self.alarms.check_metrics(line)

    def checkpoint_due(self) -> bool:
        step, config = self.progress.step, self.config.checkpoint
        by_steps = any(every and step % every == 0 for every in (config.every, config.keep_every, self.config.steps))
        return by_steps or 0 < config.every_seconds <= time.monotonic() - self.saved_at

    async def save(self) -> None:
        if self.progress.step > self.saved_step:
            record = self.setup.description | {"progress": dataclasses.asdict(self.progress)}
            await self.hosts.worker.call(Worker.enter, self.progress.step, "checkpoint")
            await self.hosts.worker.call(Worker.save, self.progress.step, record)
            self.saved_step, self.saved_at = self.progress.step, time.monotonic()

    async def unless_stopped(self, sampling: Awaitable[T]) -> T:
        """Sampling can outlast a preemption's notice, so a stop abandons it. Its draws are drawn again on resume."""
        task = asyncio.ensure_future(sampling)
        while not self.hosts.stop_signal:
            if (await asyncio.wait([task], timeout=0.1))[0]:
                return task.result()
        task.cancel()
        raise Stopped(
            f"Stopped after step {self.progress.step}. Run the same command to resume.", 128 + self.hosts.stop_signal
        )

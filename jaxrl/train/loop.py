"""The training loop."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable
from typing import Any

from jaxrl.errors import Stopped
from jaxrl.parallel.hosts import Hosts
from jaxrl.rollout.groups import collect
from jaxrl.rollout.types import T
from jaxrl.telemetry.alarms import Alarms
from jaxrl.telemetry.compiles import CompileCounter
from jaxrl.telemetry.display import Display
from jaxrl.train.batches import make_batches
from jaxrl.train.packing import PackingSpec
from jaxrl.train.resume import Progress
from jaxrl.train.run_folder import RunFolder
from jaxrl.train.setup import Setup
from jaxrl.train.summaries import collection_metrics, response_records, update_metrics


class Loop:
    def __init__(
        self, setup: Setup, packing: PackingSpec, hosts: Hosts, folder: RunFolder, display: Display, progress: Progress
    ) -> None:
        self.setup, self.config, self.packing, self.hosts = setup, setup.config, packing, hosts
        self.folder, self.display, self.progress = folder, display, progress
        self.alarms, self.compiles = Alarms(setup.config), CompileCounter()
        self.saved_step, self.saved_at = progress.step, time.monotonic()

    async def run(self, *, logged: bool) -> None:
        """`logged` says whether the step that the run starts from already has its line of metrics."""
        try:
            if not logged:
                await self.evaluate_and_log()
            while self.progress.step < self.config.steps:
                await self.step()
                if self.checkpoint_due():
                    await self.save()
                await self.evaluate_and_log()
        except Stopped:
            await self.save()
            raise
        finally:
            await self.hosts.call("saver.wait")

    async def step(self) -> None:
        setup, step, started = self.setup, self.progress.step + 1, time.monotonic()
        await setup.sampler.publish(step - 1)
        groups = await self.unless_stopped(
            collect(setup.runner, setup.problems, self.progress.draws, step, self.config)
        )
        sampled = time.monotonic()
        errors = [error for group in groups.failed for error in group.errors]
        self.alarms.check_rewards(errors, len(groups.sampled) - len(groups.failed))

        batches, penalty = make_batches(groups.kept, step, self.config, self.packing)
        for batch in batches:
            await self.hosts.call("stage", batch)
        updates = await self.hosts.call("learner.update")
        trained = time.monotonic()

        fates = {"trained": groups.kept, "dropped_uniform": groups.uniform, "dropped_reward_error": groups.failed}
        records = [
            r for fate, some in fates.items() for r in response_records(some, setup.tokenizer, step=step, status=fate)
        ]
        self.folder.write_responses("trajectories", step, records)
        self.display.show_responses(step, records)
        metrics = update_metrics(batches, updates) | collection_metrics(groups)
        metrics["reward/overlong_penalty"] = penalty
        times = {
            "time/sample": sampled - started,
            "time/train": trained - sampled,
            "time/step": time.monotonic() - started,
        }
        speed = {"time/tokens_per_second": metrics["tokens/sampled"] / times["time/step"]}
        self.progress = Progress(step, groups.draws, metrics | times | speed)

    async def evaluate_and_log(self) -> None:
        step, evaluator, every = self.progress.step, self.setup.evaluator, self.config.eval.every
        line: dict[str, Any] = {"step": step, **self.progress.metrics}
        if evaluator and (step in (0, self.config.steps) or (every and step % every == 0)):
            started = time.monotonic()
            await self.setup.sampler.publish(step)
            metrics, groups = await self.unless_stopped(evaluator.run())
            self.folder.write_responses("evaluations", step, response_records(groups, self.setup.tokenizer, step=step))
            line |= metrics | {"time/eval": time.monotonic() - started}
        line["compiles"] = self.compiles.take()
        self.folder.append_metrics(line)
        self.display.show(line)
        self.alarms.check_metrics(line)

    def checkpoint_due(self) -> bool:
        step, config = self.progress.step, self.config.checkpoint
        by_steps = any(every and step % every == 0 for every in (config.every, config.keep_every, self.config.steps))
        return by_steps or 0 < config.every_seconds <= time.monotonic() - self.saved_at

    async def save(self) -> None:
        if self.progress.step > self.saved_step:
            record = self.setup.description | {"progress": dataclasses.asdict(self.progress)}
            await self.hosts.call("save", self.progress.step, record)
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

"""A training step, as host 0 runs it, whatever the source of its batch."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Generic

from jaxrl.config import Config
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.models.transformer import Transformer
from jaxrl.telemetry import summaries
from jaxrl.telemetry.compiles import CompileCounter
from jaxrl.telemetry.metrics import Line, Metrics
from jaxrl.telemetry.utilization import seconds_at_peak
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources.types import Source, Step
from jaxrl.trainer.staging import stage_batches
from jaxrl.trainer.worker import Worker


class Trainer(Generic[Step]):
    """Trains a language model. It runs on host 0's event loop, and gives all device work to every host's `Worker`."""

    def __init__(self, config: Config, control: RunControl, model: Transformer, source: Source[Step]) -> None:
        self.config = config
        self.control = control
        self.run = control.run
        self.hosts = control.hosts
        self.model = model
        self.source = source
        self._worker = self.hosts.worker
        self._critic = AuxiliaryModels.of(model, config).critic
        self._evaluation: Metrics | None = None  # of the current weights, once there is one
        # The base model stands for the untrained one, which it is not with `init_from`.
        self._owes_line_0 = self.run.step <= 1 and not config.model.init_from and not any(self.run.folder.metrics())
        self._shards_of_hosts: list[list[int]] = []
        # Updates and saves run here, one at a time, so that an episode that blocks the loop cannot leave one half done.
        self._state_thread = ThreadPoolExecutor(1, "jaxrl-state")

    async def collect(self) -> Step:
        """Gathers what the next step is to train on."""
        step = self.run.step + 1
        await self._worker.call(Worker.start_profile, step)
        return await self.source.collect(step)

    async def update(self, collected: Step) -> Line:
        """Trains on what is kept, saves and evaluates if those are due, and logs the step. Returns its line."""
        self._evaluation = None
        await asyncio.wrap_future(self._in_state_thread(partial(self._advance, collected)))
        progress = self.run.progress
        self.run.progress = replace(progress, metrics=progress.metrics | self.source.take_metrics())
        await self._worker.call(Worker.stop_profile)
        self.run.show_progress()
        if self.run.checkpoint_due():
            await self.save()
        return await self.log_step()

    async def log_step(self) -> Line:
        """Logs the current step's line, with an evaluation if one is due. Line 0 comes first, if it is missing."""
        if self._owes_line_0 and self.run.step > 0:
            await self._log_untrained()
        self._owes_line_0 = False
        evaluation = await self.evaluate() if self.run.evaluation_due() else {}
        memory = await self._worker.call(Worker.memory_metrics)
        line = self.run.log({**evaluation, **memory})
        self.source.check_metrics(line)
        return line

    async def evaluate(self) -> Metrics:
        """Scores the current weights on any held-out sets, and saves the responses. It does so once for each step."""
        if self._evaluation is None and self.source.has_held_out_sets:
            self._evaluation = await self._evaluate(self.run.step)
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
        await self.source.close()
        await self.wait_for_checkpoints()

    async def _evaluate(self, step: int) -> Metrics:
        started_at = time.monotonic()
        await self.control.enter_phase(step, "validation")
        metrics, responses = await self.source.evaluate(step)
        self.run.log_evaluation(step, responses)
        return {**metrics, "time/eval": time.monotonic() - started_at}

    async def _log_untrained(self) -> None:
        """Evaluates the weights from before step 1, and logs line 0."""
        compiles = CompileCounter()
        evaluation: Metrics = {}
        if self.source.has_held_out_sets:
            await self.source.release_devices()
            await self._worker.call(Worker.evaluate_untrained, True)
            evaluation = await self._evaluate(0)
            await self._worker.call(Worker.evaluate_untrained, False)
            await self.source.release_devices()
        memory = await self._worker.call(Worker.memory_metrics, ("initializing", "validation"))
        self.run.log_start({**evaluation, **memory}, compiles.take())

    def _in_state_thread(self, work: Callable[[], Coroutine[object, None, None]]) -> Future[None]:
        return self._state_thread.submit(lambda: asyncio.run(work()))

    async def _save(self) -> None:
        if self.run.unsaved:
            with self.run.saving() as record:
                await self.control.enter_phase(self.run.step, "checkpoint")
                await self._worker.call(Worker.save, self.run.step, record)

    async def _wait_for_checkpoints(self) -> None:
        await self._worker.call(Worker.wait_for_checkpoints)

    async def _advance(self, collected: Step) -> None:
        """Takes the weights, the saved responses and the run's progress from one step to the next."""
        step = self.run.step + 1
        metrics = await self._learn(step, collected)
        self.run.progress = self.source.progress_after(collected, step, metrics)

    async def _learn(self, step: int, collected: Step) -> Metrics:
        """Updates the weights on each mini-batch, and meanwhile starts to save the responses."""
        config = self.config
        started_at = time.monotonic()
        packers, of_planning = self.source.plan_batches(collected, step)
        await self.control.enter_phase(step, "reference_logprob")
        self._shards_of_hosts = self._shards_of_hosts or await self._worker.gather(Worker.token_shards)
        batches = await stage_batches(packers, self._worker, self._shards_of_hosts, self.model.layout)
        await self.control.enter_phase(step, "actor_update")
        updating = asyncio.create_task(self._worker.call(Worker.update))
        await asyncio.sleep(0)  # for the devices to start
        self.run.log_responses(step, partial(self.source.records, collected, step))
        at_peak = await asyncio.to_thread(
            seconds_at_peak,
            self.model,
            batches,
            epochs=config.algorithm.epochs,
            critic=self._critic,
            peak_tflops=config.telemetry.peak_tflops,
        )
        metrics = summaries.update_metrics(batches, await updating) | of_planning
        seconds = time.monotonic() - started_at
        metrics["time/train"] = seconds
        metrics["time/mfu"] = None if at_peak is None else at_peak / seconds
        return metrics

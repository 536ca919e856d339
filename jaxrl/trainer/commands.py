"""`jaxrl train` and `jaxrl eval`: from a config to a running loop."""

import asyncio
import json
import logging
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.hosts.commands import Hosts, join
from jaxrl.hosts.process import configure_process
from jaxrl.planning import shapes
from jaxrl.planning.estimate import warn_if_too_large
from jaxrl.rollout.tool_threads import ToolThreads
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.run_folder import RunFolder, json_lines
from jaxrl.samplers.fleet.launch import Launch
from jaxrl.telemetry.display import Display
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.engines import share_gpus, start_engine
from jaxrl.trainer.loop import Loop
from jaxrl.trainer.setup import Setup
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")


def train(config: Config) -> None:
    _launch(config, _train)


def evaluate(config: Config, step: int | None = None, out: str | None = None) -> None:
    """Prints the metrics of a checkpoint in `run_dir`, or of the untrained model if there is none."""
    if not config.data.eval:
        raise UserError("data.eval is empty, so there is nothing to evaluate on.")
    _launch(config, partial(_evaluate, step=step, out=out))


def _launch(config: Config, lead: Callable[..., Coroutine[Any, Any, None]]) -> None:
    """Host 0 runs `lead`; the others follow its commands."""

    async def run(hosts: Hosts[Worker]) -> None:
        asyncio.get_running_loop().set_default_executor(ToolThreads())
        async with AsyncExitStack() as cleanup:
            await lead(base, hosts, launch, cleanup)

    base, launch = BaseModel(config), share_gpus(config)
    configure_process(str(checkpoints.absolute(config.run_dir)) if config.hosts.coordinator else None)
    with ExitStack() as worker_cleanup, join(config.hosts, lambda: Worker(config, base, worker_cleanup)) as hosts:
        if hosts.is_leader:
            asyncio.run(run(hosts))


async def _train(base: BaseModel, hosts: Hosts[Worker], launch: Launch | None, cleanup: AsyncExitStack) -> None:
    config, folder = base.config, RunFolder(base.config.run_dir)
    setup = Setup(config, base, cleanup, training=True)
    packing = shapes.packing_spec(config, setup.model, setup.problems.longest_prompt)
    folder.lock()
    cleanup.callback(folder.unlock)

    progress = resume.Progress()
    if folder.description:
        resume.check_model(folder.description, setup.description, f"run_dir {folder.path}")
    if start := checkpoints.resume_point(folder.path):
        record = checkpoints.read_record(start)
        resume.check_resume(record, setup.description, folder.path)
        progress = resume.Progress.of(record)
        if progress.step > config.steps:
            raise UserError(f"steps is {config.steps}, but {folder.path} has already trained {progress.step}.")
        log.info("Resuming %s after step %d of %d.", folder.path, progress.step, config.steps)
    elif config.model.init_from:
        start = checkpoints.find(config.model.init_from)
        resume.check_weights(checkpoints.read_record(start), setup.description, start)
        log.info("Starting from the weights of %s.", start)
    setup.announce()
    engine = await start_engine(setup, hosts.worker, launch, cleanup)
    warn_if_too_large(config, setup.model, packing, engine.embedded)

    display = cleanup.enter_context(Display(config))
    wandb_id = display.start_wandb(setup.description["settings"], (folder.description or {}).get("wandb_id"))
    folder.describe(setup.description | {"wandb_id": wandb_id}, setup.source.folder)
    log.info("Loading the weights. The first evaluation and the first step also compile, which can take minutes.")
    await hosts.worker.call(Worker.load_for_training, engine.embedded, packing.capacity, start, progress.step > 0)
    # With no checkpoint, even the first evaluation may have had other settings.
    logged = folder.roll_back(progress.step or -1)
    collector = engine.collector(setup.runner(engine.sampler), setup.problems, progress.draws, config)
    with hosts.catching_stop_signals():
        await Loop(setup, engine.sampler, collector, packing, hosts, folder, display, progress).run(logged=logged)
    log.info("Finished %d steps in %s.", config.steps, folder.path)


async def _evaluate(
    base: BaseModel,
    hosts: Hosts[Worker],
    launch: Launch | None,
    cleanup: AsyncExitStack,
    step: int | None,
    out: str | None,
) -> None:
    config, folder = base.config, RunFolder(base.config.run_dir)
    start, asked = None, step is not None
    if step or (step is None and checkpoints.saved_steps(folder.path)):
        start = checkpoints.find(config.run_dir, step)
    step = int(start.name) if start else 0
    if not start and config.model.init_from:
        start = checkpoints.find(config.model.init_from)
    setup = Setup(config, base, cleanup, training=False)
    if start:
        resume.check_weights(checkpoints.read_record(start), setup.description, start)
    responses = checkpoints.absolute(out) if out else folder.path / f"eval_step_{step:06d}.jsonl"
    responses.parent.mkdir(parents=True, exist_ok=True)
    setup.announce()
    log.info("Evaluating %s.", start or f"the untrained {config.model.path}")
    if not step and not asked:
        log.warning(
            "%s has no checkpoints, so these are the starting weights. Check run_dir, or give --step 0.", folder.path
        )

    engine = await start_engine(setup, hosts.worker, launch, cleanup)
    evaluator = setup.evaluator(engine.sampler)
    assert evaluator
    await hosts.worker.call(Worker.load_for_sampling, engine.embedded, start)
    await engine.sampler.publish(step)
    metrics, records = await evaluator.run(step)
    print(json.dumps({"step": step, **metrics}))
    responses.write_bytes(json_lines(records))
    log.info("Responses are in %s.", responses)

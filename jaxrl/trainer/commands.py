"""`jaxrl train` and `jaxrl eval`: from a config to a running loop."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial

from etils import epath

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.hosts.commands import Hosts, join
from jaxrl.hosts.process import configure_process
from jaxrl.planning import shapes
from jaxrl.planning.estimate import warn_if_too_large
from jaxrl.rollout.tool_threads import ToolThreads
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.records import Description
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run
from jaxrl.runs.run_folder import RunFolder, json_lines
from jaxrl.samplers.fleet.launch import Launch
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.engines import share_gpus, start_engine
from jaxrl.trainer.loop import WORDING, Loop
from jaxrl.trainer.setup import Setup
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")

_Command = Callable[[BaseModel, Hosts[Worker], Launch | None, AsyncExitStack], Awaitable[None]]


def train(config: Config) -> None:
    """Trains, or resumes the run in `run_dir`."""
    _launch(config, _train)


def evaluate(config: Config, step: int | None = None, out: str | None = None) -> None:
    """Prints the metrics of a checkpoint in `run_dir`, or of the untrained model if there is none."""
    if not config.data.eval:
        raise UserError("data.eval is empty, so there is nothing to evaluate on.")
    _launch(config, partial(_evaluate, step=step, out=out))


def _launch(config: Config, command: _Command) -> None:
    """Joins the cluster. Host 0 runs `command`; the other hosts do the device work that it gives them."""

    async def run(hosts: Hosts[Worker]) -> None:
        asyncio.get_running_loop().set_default_executor(ToolThreads())
        async with AsyncExitStack() as cleanup:
            await command(base, hosts, launch, cleanup)

    base = BaseModel(config)
    launch = share_gpus(config)
    configure_process(str(checkpoints.absolute(config.run_dir)) if config.hosts.coordinator else None)
    with ExitStack() as worker_cleanup, join(config.hosts, lambda: Worker(config, base, worker_cleanup)) as hosts:
        if hosts.is_leader:
            asyncio.run(run(hosts))


async def _train(base: BaseModel, hosts: Hosts[Worker], launch: Launch | None, cleanup: AsyncExitStack) -> None:
    config = base.config
    folder = RunFolder(config.run_dir)
    setup = Setup(config, base, cleanup, training=True)
    packing = shapes.packing_spec(config, setup.model, setup.problems.longest_prompt)
    run = cleanup.enter_context(Run(folder, config, Progress(), WORDING))
    start = _starting_checkpoint(run, setup.description, config.steps, config.model.init_from)
    setup.announce()
    engine = await start_engine(setup, hosts.worker, launch, cleanup)
    warn_if_too_large(config, setup.model, packing, engine.embedded)

    run.describe(setup.description, setup.source.folder)
    log.info("Loading the weights. The first evaluation and the first step also compile, which can take minutes.")
    await hosts.worker.call(Worker.load_for_training, engine.embedded, packing.capacity, start, run.step > 0)
    logged = run.roll_back()
    collector = engine.collector(setup.runner(engine.sampler), setup.problems, run.progress.draws, config)
    with hosts.catching_stop_signals():
        await Loop(setup, engine.sampler, collector, packing, hosts, run).train(logged=logged)
    log.info("Finished %d steps in %s.", config.steps, folder.path)


def _starting_checkpoint(run: Run[Progress], description: Description, steps: int, init_from: str) -> epath.Path | None:
    """Returns the checkpoint to load: the run's own latest, which it then resumes, or else that of `init_from`."""
    folder = run.folder
    if folder.description:
        resume.check_model(folder.description, description, f"run_dir {folder.path}")
    if checkpoint := run.latest_checkpoint():
        record = checkpoints.read_record(checkpoint)
        resume.check_resume(record, description, folder.path)
        progress = Progress.of(record)
        if progress.step > steps:
            raise UserError(f"steps is {steps}, but {folder.path} has already trained {progress.step}.")
        run.resume(progress)
    elif init_from:
        checkpoint = checkpoints.find(init_from)
        resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
        log.info("Starting from the weights of %s.", checkpoint)
    return checkpoint


async def _evaluate(
    base: BaseModel,
    hosts: Hosts[Worker],
    launch: Launch | None,
    cleanup: AsyncExitStack,
    step: int | None,
    out: str | None,
) -> None:
    config = base.config
    folder = RunFolder(config.run_dir)
    step_given = step is not None
    start = None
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
    if not step and not step_given:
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

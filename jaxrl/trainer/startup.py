"""From a config to a `Trainer`. All that a run needs is read and checked before anything is loaded or compiled."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

from etils import epath

from jaxrl.config import Config
from jaxrl.errors import StoppedWhenFinished, UserError
from jaxrl.hosts.commands import Hosts, join
from jaxrl.hosts.process import configure_process
from jaxrl.hosts.remote import Remote
from jaxrl.learner.auxiliary import check_auxiliary
from jaxrl.learner.objectives import check_objective
from jaxrl.planning import shapes
from jaxrl.planning.estimate import warn_if_too_large
from jaxrl.rollout.groups import TaskRunners
from jaxrl.rollout.mixture import Mixture
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.records import Description
from jaxrl.runs.resume import Progress, describe_run
from jaxrl.runs.run import Run
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.announcements import announce_model, announce_prompts
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.blocked_stop import stopping_when_blocked
from jaxrl.trainer.engines import Engine, EngineNeeds, StartEngine, prepare_engine
from jaxrl.trainer.event_loop import EventLoop, make_event_loop
from jaxrl.trainer.exits import reporting_sudden_exits
from jaxrl.trainer.harnesses import start_harnesses
from jaxrl.trainer.reference import check_reference
from jaxrl.trainer.tasks import data_fingerprint, load_data, make_evaluator
from jaxrl.trainer.trainer import WORDING, Trainer
from jaxrl.trainer.training_run import FollowerRun, TrainingRun
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")


@contextmanager
def start_training(config: Config, *, own_loop: bool) -> Iterator[TrainingRun | FollowerRun]:
    """Starts or resumes the run in `run_dir`. Every host calls this, with the same checked config.

    `own_loop` says that the user's code runs between the calls on the run.
    """
    base = BaseModel(config)
    start_engine = prepare_engine(config)
    with reporting_sudden_exits(), join_cluster(config, base) as hosts, ExitStack() as cleanup:
        if hosts.is_leader:
            loop = cleanup.enter_context(make_event_loop(config.rollout.tool_threads, between_calls=own_loop))
            trainer, first_step_is_logged = _build_trainer(config, base, hosts, start_engine, loop, cleanup)
            with (
                hosts.catching_stop_signals(),
                stopping_when_blocked(trainer, loop),
                TrainingRun(trainer, loop, first_step_is_logged) as run,
            ):
                yield run
            if trainer.run.finished:
                log.info("Finished %d steps in %s.", config.steps, trainer.run.folder.path)
    if hosts.stop_signal:
        raise StoppedWhenFinished("The run has ended, and a stop signal came meanwhile.", 128 + hosts.stop_signal)
    if not hosts.is_leader:  # Outside the cluster's block, where an error would be taken for this host's failure.
        yield FollowerRun(RunFolder(config.run_dir), config.steps)


@contextmanager
def join_cluster(config: Config, base: BaseModel) -> Iterator[Hosts[Worker]]:
    """Starts JAX, and gives each host a `Worker`. The other hosts enter the block once host 0 has left it."""
    configure_process(str(checkpoints.absolute(config.run_dir)) if config.hosts.coordinator else None)
    with ExitStack() as cleanup, join(config.hosts, lambda: Worker(config, base, cleanup)) as hosts:
        yield hosts


def start_sampler(start_engine: StartEngine, needs: EngineNeeds, loop: EventLoop, cleanup: ExitStack) -> Engine:
    """Starts the sampler on `loop`, where `cleanup` will also stop it."""
    async_cleanup = AsyncExitStack()
    cleanup.callback(lambda: loop.run(async_cleanup.aclose()))
    return loop.run(start_engine(needs, async_cleanup))


def _build_trainer(
    config: Config,
    base: BaseModel,
    hosts: Hosts[Worker],
    start_engine: StartEngine,
    loop: EventLoop,
    cleanup: ExitStack,
) -> tuple[Trainer, bool]:
    """Returns the trainer, with its weights loaded, and whether its starting step has its line of metrics."""
    folder = RunFolder(config.run_dir)
    harnesses, eval_harnesses = start_harnesses(config, cleanup)  # first, so that a mistake costs no download
    base.check()
    model = base.model
    tokenizer = base.tokenizer
    check_objective(config)
    check_auxiliary(model, config, tokenizer.get_vocab())
    check_reference(config, base)

    tasks, held_out = load_data(harnesses, eval_harnesses, base, folder)
    longest_prompt = max(each.longest_prompt for each in (*tasks.values(), *held_out.values()))
    limits = shapes.sampling_limits(config, model.arch, longest_prompt)
    packing = shapes.packing_spec(config, model, max(task.longest_prompt for task in tasks.values()))

    description = describe_run(config, base.pretrained.fingerprint(), data_fingerprint(tasks))
    run = cleanup.enter_context(Run(folder, config, Progress(), WORDING))
    initial_weights = _check_start(run, description, config.steps, config.model.init_from)
    announce_model(config.model, model)
    announce_prompts(config, tasks.values())
    for each, task in itertools.product(held_out.values(), tasks.values()):
        each.problems.prompts.warn_if_trained_on(task.problems.prompts, each.setting)

    engine = start_sampler(start_engine, EngineNeeds(base, hosts.worker, limits.sequence, training=True), loop, cleanup)
    warn_if_too_large(config, model, packing, engine.embedded)
    run.describe(description, base.pretrained.folder)
    log.info("Loading the weights. The first evaluation and the first step also compile, which can take minutes.")
    loop.run(hosts.worker.call(Worker.begin_training))
    if checkpoint := run.latest_checkpoint(lambda checkpoint: loop.run(_load_checkpoint(hosts.worker, checkpoint))):
        run.resume(Progress.of(checkpoints.read_record(checkpoint)))
    else:
        loop.run(hosts.worker.call(Worker.initialise, initial_weights))
    loop.run(hosts.worker.call(Worker.finish_loading, engine.embedded, packing.capacity))
    is_logged = run.roll_back()
    if engine.probe:
        loop.run(engine.probe(next(iter(tasks.values())).problems, packing, run.step))

    sampler = engine.sampler
    sources = {name: task.source for name, task in tasks.items()}
    mixture = Mixture(sources, config, run.progress.draws, run.progress.mixture)
    runners = TaskRunners(sampler, {name: task.runner(sampler) for name, task in tasks.items()})
    collector = engine.make_collector(runners, mixture, config)
    evaluator = make_evaluator(held_out, sampler, config)
    return Trainer(config, run, hosts, model, tokenizer, packing, sampler, mixture, collector, evaluator), is_logged


def _check_start(run: Run[Progress], description: Description, steps: int, init_from: str) -> epath.Path | None:
    """Refuses a run that cannot resume with these settings. For a new run, returns the checkpoint of `init_from`."""
    folder = run.folder
    if folder.description:
        resume.check_model(folder.description, description, f"run_dir {folder.path}")
    if checkpoint := run.latest_checkpoint():
        record = checkpoints.read_record(checkpoint)
        resume.check_resume(record, description, folder.path)
        if (trained := Progress.of(record).step) > steps:
            raise UserError(f"steps is {steps}, but {folder.path} has already trained {trained}.")
        return None
    if not init_from:
        return None
    checkpoint = checkpoints.find(init_from)
    resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
    log.info("Starting from the weights of %s.", checkpoint)
    return checkpoint


async def _load_checkpoint(worker: Remote[Worker], checkpoint: epath.Path) -> str:
    """Has every host read its shards. Returns what is wrong with the arrays, or ""."""
    causes = await worker.gather(Worker.read_checkpoint, checkpoint)
    return max(causes) or await worker.call(Worker.verify_checkpoint, checkpoint)

"""From a config to a `Trainer`. All that a run needs is read and checked before anything is loaded or compiled."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from etils import epath

from jaxrl.config import Config
from jaxrl.errors import StoppedWhenFinished, UserError
from jaxrl.hosts.commands import Hosts, join
from jaxrl.hosts.process import configure_process
from jaxrl.hosts.remote import Remote
from jaxrl.planning.estimate import device_capacity, warn_if_too_large
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.records import Description
from jaxrl.runs.resume import Progress, describe_run
from jaxrl.runs.run import Run
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.announcements import announce_model
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.blocked_stop import stopping_when_blocked
from jaxrl.trainer.event_loop import EventLoop, make_event_loop
from jaxrl.trainer.exits import reporting_sudden_exits
from jaxrl.trainer.reference import reference_checkpoint
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources import prepare_source
from jaxrl.trainer.sources.types import Setup
from jaxrl.trainer.trainer import Trainer
from jaxrl.trainer.training_run import FollowerRun, TrainingRun
from jaxrl.trainer.untrained import can_read_untrained_again
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")


@contextmanager
def start_training(config: Config, *, own_loop: bool) -> Iterator[TrainingRun | FollowerRun]:
    """Starts or resumes the run in `run_dir`. Every host calls this, with the same checked config.

    `own_loop` says that the user's code runs between the calls on the run.
    """
    base = BaseModel(config)
    setup = prepare_source(config)
    with reporting_sudden_exits(), join_cluster(config, base) as hosts, ExitStack() as cleanup:
        if hosts.is_leader:
            loop = cleanup.enter_context(make_event_loop(config.rollout.tool_threads, between_calls=own_loop))
            trainer, logs_at_start = _build_trainer(base, hosts, setup, loop, cleanup, own_loop=own_loop)
            with (
                hosts.catching_stop_signals(),
                stopping_when_blocked(trainer, loop),
                TrainingRun(trainer, loop, logs_at_start=logs_at_start, own_loop=own_loop) as run,
            ):
                first_step = run.step
                yield run
            if trainer.run.finished:
                log.info("Finished %d steps in %s.", run.steps, trainer.run.folder.path)
            elif not config.steps and run.step == first_step:
                log.warning("No step was trained. In a run by epochs, loop while run.step < run.steps.")
    if hosts.stop_signal:
        raise StoppedWhenFinished("The run has ended, and a stop signal came meanwhile.", 128 + hosts.stop_signal)
    if not hosts.is_leader:  # Outside the cluster's block, where an error would be taken for this host's failure.
        folder = RunFolder(config.run_dir)
        yield FollowerRun(folder, folder.description["settings"]["steps"] if folder.description else config.steps)


@contextmanager
def join_cluster(config: Config, base: BaseModel) -> Iterator[Hosts[Worker]]:
    """Starts JAX, and gives each host a `Worker`. The other hosts enter the block once host 0 has left it."""
    configure_process(str(checkpoints.absolute(config.run_dir)) if config.hosts.coordinator else None)
    with ExitStack() as cleanup, join(config.hosts, lambda: Worker(config, base, cleanup)) as hosts:
        yield hosts


def _build_trainer(
    base: BaseModel, hosts: Hosts[Worker], setup: Setup, loop: EventLoop, cleanup: ExitStack, *, own_loop: bool
) -> tuple[Trainer, bool]:
    """Returns the trainer, with its weights loaded, and whether its starting step's line is to be logged now."""
    folder = RunFolder(base.config.run_dir)
    data = setup.load(base, folder, cleanup)
    config = replace(base.config, steps=data.steps)
    description = describe_run(config, base.pretrained.fingerprint(), data.fingerprint)
    if reference := reference_checkpoint(config, folder):
        description["reference_step"] = int(reference.name)
    run = cleanup.enter_context(Run(folder, config, Progress(), data.wording))
    initial_weights = _check_start(run, description, config.steps, config.model.init_from)
    announce_model(config.model, base.model)
    data.announce()

    embedded = data.start(hosts.worker, loop, cleanup)
    warn_if_too_large(config, base.model, data.packing, embedded)
    run.describe(description, base.pretrained.folder)
    log.info("Loading the weights. The first step also compiles, which can take minutes.")
    loop.run(hosts.worker.call(Worker.begin_training))
    newest = run.latest_checkpoint()
    if embedded and not (newest and int(newest.name) >= config.steps):
        loop.run(hosts.worker.call(Worker.prepare_sampler, embedded))
    if checkpoint := run.latest_checkpoint(lambda checkpoint: loop.run(_load_checkpoint(hosts.worker, checkpoint))):
        run.resume(Progress.of(checkpoints.read_record(checkpoint)))
    else:
        loop.run(hosts.worker.call(Worker.initialise, initial_weights))
    loop.run(hosts.worker.call(Worker.finish_loading, embedded, data.packing.capacity, reference))
    is_logged = run.roll_back()
    if not run.finished and not config.sft.enabled:  # Fine-tuning has nothing to do meanwhile.
        loop.run(hosts.worker.call(Worker.prepare_train_step, data.packing))
    control = RunControl(run, hosts)
    trainer = Trainer(config, control, base.model, data.source(control, loop))
    # A user's loop may read line 0, or change the reward, before step 1.
    if run.step == 0 and trainer.source.has_held_out_sets and not own_loop:
        return trainer, not can_read_untrained_again(config, base.model, embedded, device_capacity())
    return trainer, not is_logged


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

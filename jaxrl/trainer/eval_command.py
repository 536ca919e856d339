"""`jaxrl eval` for a language model."""

import json
import logging
from contextlib import ExitStack

from etils import epath

from jaxrl.config import Config
from jaxrl.config.tasks import held_out_configs
from jaxrl.errors import UserError
from jaxrl.hosts.remote import Remote
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.run_folder import RunFolder, json_lines
from jaxrl.trainer.announcements import announce_model
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.event_loop import make_event_loop
from jaxrl.trainer.sources import prepare_source
from jaxrl.trainer.sources.types import Setup
from jaxrl.trainer.startup import join_cluster
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")


def evaluate(config: Config, step: int | None = None, out: str | None = None) -> None:
    """Prints the metrics of a checkpoint in `run_dir`, or of the untrained model if there is none."""
    if not held_out_configs(config):
        raise UserError("data.eval is empty, so there is nothing to evaluate on.")
    base = BaseModel(config)
    setup = prepare_source(config)
    with join_cluster(config, base) as hosts, ExitStack() as cleanup:
        if hosts.is_leader:
            _evaluate_on_host_0(config, base, hosts.worker, setup, cleanup, step, out)


def _evaluate_on_host_0(
    config: Config,
    base: BaseModel,
    worker: Remote[Worker],
    setup: Setup,
    cleanup: ExitStack,
    wanted_step: int | None,
    out: str | None,
) -> None:
    folder = RunFolder(config.run_dir)
    step, checkpoint = _find_weights(folder, wanted_step, config.model.init_from)
    loop = cleanup.enter_context(make_event_loop(config.rollout.tool_threads))
    held_out = setup.load_held_out(base, folder, cleanup)
    if checkpoint:
        description = resume.describe_run(config, base.pretrained.fingerprint(), "")
        resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
    responses_file = checkpoints.absolute(out) if out else folder.path / f"eval_step_{step:06d}.jsonl"
    responses_file.parent.mkdir(parents=True, exist_ok=True)

    announce_model(config.model, base.model)
    held_out.announce()
    log.info("Evaluating %s.", checkpoint or f"the untrained {config.model.path}")
    if step == 0 and wanted_step is None:
        log.warning(
            "%s has no checkpoints, so these are the starting weights. Check run_dir, or give --step 0.", folder.path
        )

    metrics, responses = held_out.evaluate(worker, loop, cleanup, step, checkpoint)
    print(json.dumps({"step": step, **metrics}))
    responses_file.write_bytes(json_lines(responses))
    log.info("Responses are in %s.", responses_file)


def _find_weights(folder: RunFolder, step: int | None, init_from: str) -> tuple[int, epath.Path | None]:
    """Returns the step to evaluate, by default the latest, and its checkpoint. Step 0 has one only by `init_from`."""
    if step or (step is None and checkpoints.saved_steps(folder.path)):
        checkpoint = checkpoints.find(str(folder.path), step)
        return int(checkpoint.name), checkpoint
    return 0, checkpoints.find(init_from) if init_from else None

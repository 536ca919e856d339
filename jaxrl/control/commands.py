"""`jaxrl train` and `jaxrl eval` for an Atari config."""

import functools
import json
import logging
from contextlib import ExitStack, closing

import jax
from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.control import scoring
from jaxrl.control.game import Game, find_rom
from jaxrl.control.learner import Learner, State, data_mesh
from jaxrl.control.loop import WORDING, Loop, Progress
from jaxrl.control.network import Network
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.sampling import Sampler
from jaxrl.errors import UserError
from jaxrl.hosts.allocator import keeping_freed_memory_on_cpu
from jaxrl.hosts.process import catching_stop_signals, configure_process
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.records import Description
from jaxrl.runs.run import Run
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.memory import MemoryMonitor

log = logging.getLogger("jaxrl")

# Weights would mean something else under other values of these.
_FIXED = (
    "env.game",
    "env.frame_stack",
    "env.stack_by",
    "network.activation",
    "network.core",
    "network.width",
    "appo.normalise_inputs",
)


def train(config: AppoConfig) -> None:
    """Trains, or resumes the run in `run_dir`."""
    network, folder = _open(config)
    mesh = data_mesh(config.appo)
    description = _describe(config)
    with ExitStack() as cleanup:
        run = cleanup.enter_context(Run(folder, config, Progress(), WORDING, stride=config.appo.decisions))
        if start := run.latest_checkpoint():
            _check_changes(checkpoints.read_record(start), description, (*_FIXED, "appo.normalise_returns"), start)
        read_state = functools.cache(functools.partial(_read_state, network))
        if start := run.latest_checkpoint(lambda each: checkpoints.damage_found_by(lambda: read_state(each))):
            run.resume(Progress(**checkpoints.read_record(start)["progress"]))
        run.describe(description)
        monitor = cleanup.enter_context(MemoryMonitor(folder.path, config.telemetry.memory_period_ms))
        learner = Learner(network, mesh, read_state(start), run.progress.updates)
        read_state.cache_clear()
        sampler = cleanup.enter_context(closing(Sampler(config, learner.decide, network.memory_size, run.step)))
        log.info("%s: %d games on %d actors.", config.env.game, config.env.count, len(sampler.recorders))
        loop = Loop(config, learner, sampler, monitor, run)
        with catching_stop_signals(loop.request_stop):
            loop.train(logged=run.roll_back())
    log.info("Finished %s decisions in %s.", f"{run.step:,}", folder.path)


def evaluate(config: AppoConfig, step: int | str | None = None, out: str | None = None) -> None:
    """Prints the metrics of a checkpoint in `run_dir`. Step 0 is the untrained network."""
    if not config.eval.games:
        raise UserError("eval.games is 0, so there is nothing to evaluate.")
    if out and out.lower().endswith((".png", ".mp4")):
        raise UserError("--out names the file of games, such as games.jsonl. The plot and the video go beside it.")
    network, folder = _open(config)
    random_policy = config.eval.policy == "random"
    start = None if step == 0 or random_policy else checkpoints.find(config.run_dir, step)
    if start:
        _check_changes(checkpoints.read_record(start), _describe(config), _FIXED, start)
    decisions = int(start.name) if start else 0
    suffix = "" if config.eval.policy == "greedy" else f"_{config.eval.policy}"
    file = checkpoints.absolute(out) if out else folder.path / f"eval_step_{decisions:06d}{suffix}.jsonl"
    log.info("Evaluating %s.", start or ("a random policy" if random_policy else "an untrained network"))
    learner = Learner(network, data_mesh(config.appo), _read_state(network, start), 0)
    metrics = scoring.score_policy(config, learner, decisions, file, in_full=True, check_stop=lambda: None)
    print(json.dumps({"step": decisions, **metrics}))


def _open(config: AppoConfig) -> tuple[Network, RunFolder]:
    """Checks the game and the folder, and starts JAX."""
    actions = len(Game(config.env).actions)
    folder = RunFolder(config.run_dir, "control")
    configure_process()
    # Otherwise the actors' decisions would queue behind the learner's update.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    with keeping_freed_memory_on_cpu():
        jax.devices()
    return Network(config, actions), folder


def _describe(config: AppoConfig) -> Description:
    return {"kind": "control", "settings": resume.flatten(config) | {"env.game": find_rom(config.env.game)}}


def _check_changes(old: Description, new: Description, fixed: tuple[str, ...], checkpoint: epath.Path) -> None:
    """Prints the settings that changed since a checkpoint, and refuses changes to those in `fixed`."""
    changes = resume.changes(old, new)
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise UserError(
            f"{checkpoint} does not fit these changes: {'; '.join(refused)}. Repeat its flags, or use a new run_dir."
        )
    for key, change in changes.items():
        if key.startswith("latency."):
            log.warning("The `train` latency is not the one that this checkpoint was trained under: %s", change)
        elif key != "run_dir" and not key.startswith("eval."):
            log.info("Changed since the checkpoint: %s", change)


def _read_state(network: Network, checkpoint: epath.Path | None) -> State:
    """Reads a checkpoint's state, or with none returns a new one."""
    state = jax.jit(State.start, static_argnums=0)(network)
    if not checkpoint:
        return state
    normalisers = checkpoints.read(checkpoint, "normalisers", state.normalisers)
    trained = checkpoints.read_state(checkpoint, state.trained)
    checkpoints.verify(checkpoint, checkpoints.items_of(trained) | {"normalisers": normalisers})
    return State(trained, Normaliser(**normalisers["inputs"]), Normaliser(**normalisers["returns"]))

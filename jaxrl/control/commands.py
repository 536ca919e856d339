"""`jaxrl train` and `jaxrl eval` for an Atari config."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import jax
from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.control import evaluation
from jaxrl.control.game import Game, find_rom
from jaxrl.control.learner import Learner, State, data_mesh
from jaxrl.control.loop import Loop, Progress, status
from jaxrl.control.network import Network
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.sampling import Sampler
from jaxrl.errors import UserError
from jaxrl.hosts.allocator import keeping_freed_memory_on_cpu
from jaxrl.hosts.process import catching_stop_signals, configure_process
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.run_folder import RunFolder, json_lines
from jaxrl.telemetry.display import Display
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
    network, folder = _open(config)
    mesh, description = data_mesh(config), _describe(config)
    with ExitStack() as cleanup:
        folder.lock()
        cleanup.callback(folder.unlock)
        progress = Progress()
        if start := checkpoints.resume_point(folder.path):
            record = _checked_record(start, description, (*_FIXED, "appo.normalise_returns"))
            progress = Progress(**record["progress"])
            log.info("Resuming %s after %s of %s decisions.", folder.path, f"{progress.step:,}", f"{config.steps:,}")
        display = cleanup.enter_context(Display(config, status))
        wandb_id = display.start_wandb(description["settings"], (folder.description or {}).get("wandb_id"))
        folder.describe(description | {"wandb_id": wandb_id})
        monitor = cleanup.enter_context(MemoryMonitor(folder.path, config.telemetry.memory_period_ms))
        learner = Learner(network, mesh, _read_state(network, start), progress.updates)
        sampler = cleanup.enter_context(closing(Sampler(config, learner.decide, network.memory_size, progress.step)))
        log.info("%s: %d games on %d actors.", config.env.game, config.env.count, len(sampler.recorders))

        def evaluate(step: int, last: bool, check_stop: Callable[[], None]) -> dict[str, Any]:
            file = folder.path / "evaluations" / f"step_{step:06d}.jsonl"
            return _score(network, learner, step, file, last, check_stop)

        loop = Loop(config, learner, sampler, evaluate, folder, display, monitor, progress)
        with catching_stop_signals(partial(setattr, loop, "stop_signal")):
            loop.run(logged=folder.roll_back(progress.step or -1))
    log.info("Finished %s decisions in %s.", f"{loop.progress.step:,}", folder.path)


def evaluate(config: AppoConfig, step: int | str | None = None, out: str | None = None) -> None:
    """Prints the metrics of a checkpoint in `run_dir`. Step 0 is the untrained network."""
    if not config.eval.games:
        raise UserError("eval.games is 0, so there is nothing to evaluate.")
    if out and out.lower().endswith((".png", ".mp4")):
        raise UserError("--out names the file of games, such as games.jsonl. The plot and the video go beside it.")
    network, folder = _open(config)
    start = None if step == 0 or config.eval.policy == "random" else checkpoints.find(config.run_dir, step)
    if start:
        _checked_record(start, _describe(config), _FIXED)
    number = int(start.name) if start else 0
    suffix = "" if config.eval.policy == "greedy" else f"_{config.eval.policy}"
    file = checkpoints.absolute(out) if out else folder.path / f"eval_step_{number:06d}{suffix}.jsonl"
    log.info(
        "Evaluating %s.", start or ("a random policy" if config.eval.policy == "random" else "an untrained network")
    )
    learner = Learner(network, data_mesh(config), _read_state(network, start), 0)
    print(json.dumps({"step": number, **_score(network, learner, number, file, True, lambda: None)}))


def _open(config: AppoConfig) -> tuple[Network, RunFolder]:
    actions, folder = len(Game(config.env).actions), RunFolder(config.run_dir, "control")
    configure_process()
    # Otherwise the actors' decisions would queue behind the learner's update.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    with keeping_freed_memory_on_cpu():
        jax.devices()
    return Network(config, actions), folder


def _describe(config: AppoConfig) -> dict[str, Any]:
    return {"kind": "control", "settings": resume.flatten(config) | {"env.game": find_rom(config.env.game)}}


def _checked_record(checkpoint: epath.Path, description: dict[str, Any], fixed: tuple[str, ...]) -> dict[str, Any]:
    record = checkpoints.read_record(checkpoint)
    changes = resume.changes(record, description)
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise UserError(
            f"{checkpoint} does not fit these changes: {'; '.join(refused)}. Repeat its flags, or use a new run_dir."
        )
    for key, change in changes.items():
        if key.startswith("latency."):
            log.warning("The `train` latency is not the one that this checkpoint was trained under: %s", change)
        elif key != "run_dir" and not key.startswith("eval."):
            log.info("Changed since the checkpoint: %s", change)
    return record


def _read_state(network: Network, checkpoint: epath.Path | None) -> State:
    state = jax.jit(State.start, static_argnums=0)(network)
    if not checkpoint:
        return state
    described = {"inputs": state.inputs._asdict(), "returns": state.returns._asdict()}
    scales = {
        name: Normaliser(**arrays) for name, arrays in checkpoints.read(checkpoint, "normalisers", described).items()
    }
    return State(checkpoints.read_state(checkpoint, state.trained), **scales)


def _score(
    network: Network, learner: Learner, step: int, file: epath.Path, in_full: bool, check_stop: Callable[[], None]
) -> dict[str, Any]:
    """Writes the games to `file` and, for a full evaluation, the plot and the video beside it."""
    config, size = network.config, network.memory_size
    names = config.eval.conditions if in_full else config.eval.interim_conditions
    if not names:
        return {}
    file.parent.mkdir(parents=True, exist_ok=True)
    log.info("Playing %d games under each of: %s.", config.eval.games, ", ".join(names))
    records = evaluation.play_games(config, learner.decide, size, names, check_stop)
    file.write_bytes(json_lines(records))
    metrics = evaluation.summarise(records)
    for name in evaluation.conditions_of(metrics):
        score, high = metrics[f"eval/{name}/score"], metrics[f"eval/{name}/score_high"]
        interval = "" if high is None else f" ± {high - score:,.1f}"
        log.info("Score after %s decisions, %s: %s%s", f"{step:,}", name, f"{score:,.1f}", interval)
        if cut := metrics[f"eval/{name}/truncated"]:
            log.warning("%.0f%% of those games were cut off, which lowers the score. See eval.max_frames.", 100 * cut)
    if in_full:
        from jaxrl.control import pictures  # matplotlib is slow to import

        title = f"{config.env.game}, {config.eval.policy} actions, after {step:,} decisions"
        (file.parent / f"{file.stem}.png").write_bytes(pictures.plot_scores(metrics, title, config.env.env_fps))
        if config.eval.video:
            (file.parent / f"{file.stem}.mp4").write_bytes(pictures.film_game(config, learner.decide, size, names[0]))
        log.info("The games are in %s, with the plot%s beside it.", file, " and the video" * config.eval.video)
    return metrics

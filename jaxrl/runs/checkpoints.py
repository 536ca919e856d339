"""Checkpoints, by Orbax: written in the background, and visible only when whole. See docs/formats.md."""

import itertools
import logging
import math
from concurrent.futures import Future
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath

from jaxrl.config import CheckpointConfig
from jaxrl.errors import UserError
from jaxrl.learner.optimizer import TrainState
from jaxrl.models.transformer import Params
from jaxrl.runs import damage, orbax_errors
from jaxrl.runs.storage_errors import reading, writing

log = logging.getLogger("jaxrl")

FORMAT = 1


def saved_steps(run_dir: epath.Path) -> list[int]:
    """Not Orbax's list, which leaves out a folder that a bucket fails to answer for."""
    folder = run_dir / "checkpoints"
    with reading(folder):
        found = [entry for entry in folder.iterdir() if entry.name.isdecimal()] if folder.exists() else []
        # On a disk, an unfinished checkpoint has another name. A bucket cannot rename it at the end.
        whole = [entry for entry in found if "://" not in str(entry) or (entry / "commit_success.txt").exists()]
    return sorted(int(entry.name) for entry in whole)


def resume_point(run_dir: epath.Path) -> epath.Path | None:
    """The newest checkpoint that is whole. Damaged ones after it move to `damaged/`, so hold the run's lock."""
    damaged: dict[epath.Path, str] = {}
    for step in reversed(saved_steps(run_dir)):
        checkpoint = run_dir / "checkpoints" / str(step)
        # A fault in transit can look like damage, but will hardly do so twice.
        if cause := damage_in(checkpoint) and damage_in(checkpoint):
            damaged[checkpoint] = cause
            continue
        for lost, cause in damaged.items():
            moved = _set_aside(lost, cause)
            log.warning("%s is damaged: %s. It is now %s, and the run goes back to step %d.", lost, cause, moved, step)
        return checkpoint
    if damaged:
        newest, cause = next(iter(damaged.items()))
        raise UserError(
            f"{newest} is damaged: {cause}. The run has no whole checkpoint to go back to. "
            "Restore a copy, or choose a new run_dir."
        )
    return None


def damage_in(checkpoint: epath.Path) -> str:
    """What is wrong with it, or nothing. A newer format is refused."""
    with reading(checkpoint):
        try:
            _read_record(checkpoint)  # first, since a newer format may lay out the rest in another way
            damage.check_items(checkpoint)
        except damage.Damaged as error:
            return str(error)
    return ""


def _set_aside(checkpoint: epath.Path, cause: str) -> epath.Path:
    folder = checkpoint.parent.parent / "damaged"
    with writing(folder):
        folder.mkdir(exist_ok=True)
        names = itertools.chain([checkpoint.name], (f"{checkpoint.name}.{i}" for i in itertools.count(2)))
        name = next(name for name in names if not (folder / name).exists())
        (folder / f"{name}.txt").write_text(f"{cause}\n")  # in a bucket, this also makes the folder exist
        return checkpoint.rename(folder / name)


def find(path: str, step: int | str | None = None) -> epath.Path:
    """The checkpoint that `path` is, or else that of the run at `path` for `step`, `best` or by default the latest."""
    folder = absolute(path)
    if step is None and folder.parent.name == "checkpoints" and folder.name.isdigit():
        folder, step = folder.parent.parent, int(folder.name)
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{folder} has no checkpoints.")
    if step == "best":
        scores = {saved: read_record(folder / "checkpoints" / str(saved)).get("score") for saved in steps}
        if not (scored := [(score, saved) for saved, score in scores.items() if score is not None]):
            raise UserError(f"No checkpoint in {folder} has a score. Only Atari runs keep a best one.")
        step = max(scored)[1]
    if step is not None and step not in steps:
        raise UserError(f"{folder} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    return folder / "checkpoints" / str(steps[-1] if step is None else step)


def absolute(path: str) -> epath.Path:
    return epath.Path(path) if "://" in path else epath.Path(path).expanduser().resolve()


def read_record(checkpoint: epath.Path) -> dict[str, Any]:
    """All that a checkpoint holds besides arrays."""
    with reading(checkpoint):
        return _read_record(checkpoint)


def _read_record(checkpoint: epath.Path) -> dict[str, Any]:
    record = damage.read_json(checkpoint, "record/metadata", "format")
    if record["format"] > FORMAT:
        raise UserError(f"{checkpoint} has format {record['format']}; this jaxrl reads up to {FORMAT}. Upgrade jaxrl.")
    return record


def read_params(checkpoint: epath.Path, described: Params) -> Params:
    """Each device reads its own shards, whatever mesh wrote them. `described` may name only some weights."""
    return read(checkpoint, "params", described)


def read_state(checkpoint: epath.Path, described: TrainState, prefix: str = "") -> TrainState:
    adam = optax.ScaleByAdamState(**read(checkpoint, f"{prefix}adam", described.adam._asdict()))
    critic = described.critic and read_state(checkpoint, described.critic, "critic_")
    return TrainState(read(checkpoint, f"{prefix}params", described.params), adam, critic)


def read(checkpoint: epath.Path, item: str, described: Any) -> Any:
    arguments = ocp.checkpoint_utils.construct_restore_args(described)
    with reading(checkpoint), ocp.PyTreeCheckpointer() as reader:
        return reader.restore(checkpoint / item, ocp.args.PyTreeRestore(described, arguments, partial_restore=True))


def items_of(state: TrainState, prefix: str = "") -> dict[str, Any]:
    own = {f"{prefix}params": state.params, f"{prefix}adam": state.adam._asdict()}
    return own | (items_of(state.critic, "critic_") if state.critic else {})


class Saver:
    def __init__(self, run_dir: epath.Path, config: CheckpointConfig, *, keep_best: bool = False) -> None:
        policies = ocp.checkpoint_managers
        keep = [
            policies.LatestN(config.keep),
            *([policies.EveryNSteps(config.keep_every)] if config.keep_every else []),
        ]
        if keep_best:
            keep.append(policies.BestN(get_metric_fn=itemgetter("score"), n=1))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            best_fn=itemgetter("score") if keep_best else None,  # without it, Orbax stores no metrics
            cleanup_tmp_directories=True,
            # An old checkpoint is renamed before it is deleted, so that a kill cannot leave half of one in place.
            todelete_subdir=None if "://" in str(run_dir) else "deleted",
        )
        self._folder = self._latest = run_dir / "checkpoints"
        self._written: Future[None] | None = None
        with writing(self._folder):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, items: dict[str, Any], record: dict[str, Any], score: float | None = None) -> None:
        """Returns once the arrays are in host memory."""
        self.wait()
        scored = {} if score is None else {"score": score}
        arguments: dict[str, Any] = {name: ocp.args.PyTreeSave(arrays) for name, arrays in items.items()}
        arguments["record"] = ocp.args.JsonSave({"format": FORMAT, **record, **scored})
        self._latest, metrics = self._folder / str(step), {"score": scored.get("score", -math.inf)}
        with writing(self._latest):
            self._written = orbax_errors.in_background(
                partial(self._manager.save, step, args=ocp.args.Composite(**arguments), metrics=metrics, force=True),
                self._manager.wait_until_finished,
            )

    def check(self) -> None:
        """Raises if the last write has failed by now. Otherwise that would show only at the next checkpoint."""
        if self._written and self._written.done():
            self.wait()

    def wait(self) -> None:
        written, self._written = self._written, None
        if written:
            with writing(self._latest):
                written.result()
                if jax.process_index() == 0:
                    (self._folder / "deleted").rmtree(missing_ok=True)

"""Checkpoints, by Orbax: written in the background, and visible only when whole. See docs/formats.md."""

import itertools
import logging
import math
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from operator import itemgetter
from typing import TypeVar

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath

from jaxrl.config import CheckpointConfig
from jaxrl.errors import UserError
from jaxrl.learner.optimizer import TrainState
from jaxrl.models.transformer import Params
from jaxrl.runs import damage
from jaxrl.runs.checksums import checksums
from jaxrl.runs.records import Record
from jaxrl.runs.storage_errors import reading, writing

log = logging.getLogger("jaxrl")

FORMAT = 1

Tree = TypeVar("Tree")


class DamagedCheckpoint(UserError):
    """A checkpoint's arrays are not those that were saved."""

    def __init__(self, checkpoint: epath.Path, cause: str) -> None:
        super().__init__(f"{checkpoint} is damaged: {cause}. Use an earlier one, or restore a copy.")
        self.cause = cause


def saved_steps(run_dir: epath.Path) -> list[int]:
    """Lists the finished checkpoints' steps. Orbax's own list leaves out any that a bucket fails to answer for."""
    folder = run_dir / "checkpoints"
    with reading(folder):
        found = [entry for entry in folder.iterdir() if entry.name.isdecimal()] if folder.exists() else []
        # On a disk, an unfinished checkpoint has another name. A bucket cannot rename it at the end.
        whole = [entry for entry in found if "://" not in str(entry) or (entry / "commit_success.txt").exists()]
    return sorted(int(entry.name) for entry in whole)


def resume_point(
    run_dir: epath.Path, load: Callable[[epath.Path], str] = lambda _: "", *, checked: epath.Path | None = None
) -> epath.Path | None:
    """Returns the newest whole checkpoint. Damaged ones after it move to `damaged/`, so hold the run's lock.

    `load` reads a checkpoint's arrays, and says what is wrong with them or returns "". The files of the checkpoint
    `checked` are known to be whole.
    """
    damaged: dict[epath.Path, str] = {}
    for step in reversed(saved_steps(run_dir)):
        checkpoint = run_dir / "checkpoints" / str(step)
        cause = load(checkpoint) if checkpoint == checked else damage_in(checkpoint) or load(checkpoint)
        if cause:  # A fault in transit can look like damage, but will hardly do so twice.
            cause = damage_in(checkpoint) or load(checkpoint)
        if cause:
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
    """Says what is wrong with a checkpoint, or returns "" if it is whole. A newer format is refused."""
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
    """Returns the checkpoint of `step`, which may be `best` and is by default the latest, in the run at `path`.

    With no `step`, `path` may also be a checkpoint itself.
    """
    run_dir = absolute(path)
    if step is None and run_dir.parent.name == "checkpoints" and run_dir.name.isdigit():
        step = int(run_dir.name)
        run_dir = run_dir.parent.parent
    steps = saved_steps(run_dir)
    if not steps:
        raise UserError(f"{run_dir} has no checkpoints.")
    if step is None:
        step = steps[-1]
    elif step == "best":
        step = _best_step(run_dir, steps)
    elif step not in steps:
        raise UserError(f"{run_dir} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    return run_dir / "checkpoints" / str(step)


def _best_step(run_dir: epath.Path, steps: list[int]) -> int:
    scores = {step: read_record(run_dir / "checkpoints" / str(step)).get("score") for step in steps}
    scored = [(score, step) for step, score in scores.items() if score is not None]
    if not scored:
        raise UserError(f"No checkpoint in {run_dir} has a score. Only Atari runs keep a best one.")
    _, best = max(scored)
    return best


def absolute(path: str) -> epath.Path:
    """Resolves a local path, and leaves a URL as it is."""
    return epath.Path(path) if "://" in path else epath.Path(path).expanduser().resolve()


def read_record(checkpoint: epath.Path) -> Record:
    """Reads all that a checkpoint holds besides arrays."""
    with reading(checkpoint):
        return _read_record(checkpoint)


def _read_record(checkpoint: epath.Path) -> Record:
    record: Record = damage.read_json(checkpoint, "record/metadata", "format")
    if record["format"] > FORMAT:
        raise UserError(f"{checkpoint} has format {record['format']}; this jaxrl reads up to {FORMAT}. Upgrade jaxrl.")
    return record


def read_params(checkpoint: epath.Path, described: Params) -> Params:
    """Reads the weights that `described` names, which may be only some, and checks them."""
    params = read(checkpoint, "params", described)
    verify(checkpoint, {"params": params})
    return params


def read_state(checkpoint: epath.Path, described: TrainState, prefix: str = "") -> TrainState:
    """Reads the weights and Adam's moments, and the critic's if `described` has one. `verify` them afterwards."""
    adam = optax.ScaleByAdamState(**read(checkpoint, f"{prefix}adam", described.adam._asdict()))
    critic = read_state(checkpoint, described.critic, "critic_") if described.critic else None
    return TrainState(read(checkpoint, f"{prefix}params", described.params), adam, critic)


def read(checkpoint: epath.Path, item: str, described: Tree) -> Tree:
    """Reads one item, in the shapes and shardings of `described`. Each device reads its own shards, from any mesh's."""
    arguments = ocp.checkpoint_utils.construct_restore_args(described)
    wanted = ocp.args.PyTreeRestore(described, arguments, partial_restore=True)
    # Not through a Checkpointer, at whose barrier the other hosts would wait for one that has found damage.
    with reading(checkpoint), closing(ocp.PyTreeCheckpointHandler()) as reader:
        try:
            return reader.restore(checkpoint / item, args=wanted)
        except Exception as error:
            if damage.is_undecodable(error):
                raise DamagedCheckpoint(checkpoint, f"an array in {item}/ cannot be decoded") from error
            raise


def verify(checkpoint: epath.Path, items: Mapping[str, object]) -> None:
    """Raises `DamagedCheckpoint` unless the arrays that were read have their checksums. All hosts call it together."""
    stored = read_record(checkpoint).get("checksums", {})
    for item, arrays in items.items():
        if item in stored:
            _compare(checkpoint, item, stored[item], checksums(arrays))


def check_checksums(checkpoint: epath.Path, item: str, found: Mapping[str, int]) -> None:
    """Compares checksums with the record's. A checkpoint that has none passes."""
    _compare(checkpoint, item, read_record(checkpoint).get("checksums", {}).get(item, {}), found)


def _compare(checkpoint: epath.Path, item: str, stored: Mapping[str, int], found: Mapping[str, int]) -> None:
    for name, checksum in found.items():
        if stored.get(name, checksum) != checksum:
            raise DamagedCheckpoint(checkpoint, f"{name} in {item}/ does not match its checksum")


def damage_found_by(check: Callable[[], object]) -> str:
    """Returns the cause if `check` raises `DamagedCheckpoint`, and otherwise ""."""
    try:
        check()
    except DamagedCheckpoint as error:
        return error.cause
    return ""


def items_of(state: TrainState, prefix: str = "") -> dict[str, object]:
    """Splits a state into the trees of arrays that a checkpoint stores, by the name of each item."""
    items: dict[str, object] = {f"{prefix}params": state.params, f"{prefix}adam": state.adam._asdict()}
    if state.critic:
        items |= items_of(state.critic, "critic_")
    return items


class Saver:
    """Writes checkpoints in the background, one at a time, and deletes old ones. Every host holds one."""

    def __init__(self, run_dir: epath.Path, config: CheckpointConfig, *, keep_best: bool = False) -> None:
        policies = ocp.checkpoint_managers
        keep = [policies.LatestN(config.keep)]
        if config.keep_every:
            keep.append(policies.EveryNSteps(config.keep_every))
        if keep_best:
            keep.append(policies.BestN(get_metric_fn=itemgetter("score"), n=1))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            best_fn=itemgetter("score") if keep_best else None,  # without it, Orbax stores no metrics
            cleanup_tmp_directories=True,
            # An old checkpoint is renamed before it is deleted, so that a kill cannot leave half of one in place.
            todelete_subdir=None if "://" in str(run_dir) else "deleted",
            async_options=ocp.AsyncOptions(barrier_sync_fn=self._meet_other_hosts),
        )
        self._folder = run_dir / "checkpoints"
        self._pending: epath.Path | None = None  # the checkpoint that `wait` has yet to see finished
        self._caller = threading.current_thread()
        self._barrier = ocp.multihost.get_barrier_sync_fn()
        with writing(self._folder):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(
        self, step: int, items: Mapping[str, object], record: Mapping[str, object], score: float | None = None
    ) -> None:
        """Starts to write `items`, which are trees of arrays, and returns once those are in host memory."""
        self.wait()
        record = {"format": FORMAT, **record, "checksums": {name: checksums(arrays) for name, arrays in items.items()}}
        if score is not None:
            record["score"] = score
        trees = {name: ocp.args.PyTreeSave(arrays) for name, arrays in items.items()}
        arguments = ocp.args.Composite(**trees, record=ocp.args.JsonSave(record))
        checkpoint = self._folder / str(step)
        self._caller = threading.current_thread()
        with writing(checkpoint):
            metrics = {"score": -math.inf if score is None else score}
            self._manager.save(step, args=arguments, metrics=metrics, force=True)
        self._pending = checkpoint

    def check(self) -> None:
        """Raises if the last write has failed by now. Otherwise that would show only at the next checkpoint."""
        # Not Orbax's `check_for_errors`: it takes the error from the thread that decides whether to delete old steps.
        if self._pending and not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        """Waits for the last write, and raises if it failed."""
        checkpoint = self._pending
        if checkpoint is None:
            return
        self._pending = None
        with writing(checkpoint):
            self._manager.wait_until_finished()
            if jax.process_index() == 0:
                (self._folder / "deleted").rmtree(missing_ok=True)

    def _meet_other_hosts(self, *, key: str, timeout_ms: int) -> None:
        """Orbax's barrier, which a host skips once its background write has failed.

        Orbax reports the failure only after a last barrier, in a `finally`. The other hosts do not come to that one
        until they give up waiting for this host's write, many minutes later.
        """
        write_failed = sys.exception() is not None and threading.current_thread() is not self._caller
        if not write_failed:
            self._barrier(key=key, timeout_ms=timeout_ms)

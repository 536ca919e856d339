"""The run that `jaxrl.open_run` yields. docs/api.md describes it for users."""

import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from jaxrl.errors import Stopped, UserError
from jaxrl.runs.run_folder import RunFolder, with_nulls
from jaxrl.telemetry.metrics import Line, Metrics, number_or_none
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.sources.types import Collected
from jaxrl.trainer.trainer import Trainer

Result = TypeVar("Result")


class TrainingRun:
    """An open run on host 0. A step is `collect` and then `update`.

    Each call blocks until it is done. If the run has to end early, as on a stop signal, the call saves the last whole
    step and raises `Stopped`.

    With `logs_at_start`, entering logs the line of the step that the run is at. With `own_loop`, the user's code runs
    between the calls and may read the run's folder, so no call leaves a log unwritten.
    """

    is_leader = True

    def __init__(self, trainer: Trainer, loop: EventLoop, *, logs_at_start: bool, own_loop: bool) -> None:
        self._trainer = trainer
        self._loop = loop
        self._run = trainer.run
        self._logs_at_start = logs_at_start
        self._own_loop = own_loop
        self._collected: Collected | None = None  # from `collect` until `update`
        self._ended = ""  # why the run takes no more calls
        self._in_call = threading.Lock()

    def __enter__(self) -> Self:
        if self._logs_at_start:
            try:
                self._await(self._trainer.log_step)
            except BaseException:
                self._loop.run(self._trainer.close())
                raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if not error and not self._ended and not self._run.finished:
                self._await(self._trainer.control.check_stop)  # or a signal since the last call would be lost
        finally:
            self._ended = "its with-block has ended"
            self._loop.run(self._trainer.close())

    @property
    def step(self) -> int:
        """The number of steps that have been trained, including those before a resume."""
        return self._run.step

    @property
    def steps(self) -> int:
        """The step at which the run is finished: `config.steps`, or what `sft.epochs` comes to."""
        return self._trainer.config.steps

    def collect(self) -> list[Any]:
        """Samples and scores the next step's groups: `rollout.prompts_per_step` of them, unless refills run out.

        In fine-tuning, it returns the step's examples.
        """
        with self._call("collect"):
            if self._collected:
                raise UserError("collect() was called twice in a row. Call update() between, with [] to drop all.")
            if self._run.finished:
                raise UserError(f"The run has trained all its {self.step} steps. Open it again with more `steps`.")
            self._collected = self._await(self._trainer.collect)
            return list(self._collected.kept)

    def update(self, groups: Iterable[Any]) -> Line:
        """Trains one step on `groups`, and returns that step's line of `metrics.jsonl`.

        They are any of those from the last `collect`, in any order, and may have new rewards. The others are logged
        as dropped. It also saves and evaluates, where the config says that those are due.
        """
        with self._call("update"):
            if not self._collected:
                raise UserError("update() needs the groups of a new collect(). Each is trained on once.")
            collected = self._collected.keeping(groups)
            self._collected = None
            return with_nulls(self._await(lambda: self._trainer.update(collected)))

    def evaluate(self) -> Metrics:
        """Returns the `eval/` metrics of the current weights, and writes their responses to `evaluations/`."""
        with self._call("evaluate"):
            if self._collected:  # The sampler has given up its memory for the update.
                raise UserError("evaluate() cannot come between collect() and update().")
            return self._await(self._trainer.evaluate)

    def save(self) -> None:
        """Writes a checkpoint of the last whole step, unless there is one. Returns when it is complete."""
        if self._ended and not self._run.unsaved:
            return
        with self._call("save"):
            self._await(self._trainer.save)
            self._await(self._trainer.wait_for_checkpoints)

    def pass_rates(self, task: str = "") -> dict[int, float]:
        """The recent share of correct responses to each problem that has been scored, by its row's number."""
        return self._trainer.source.pass_rates(task)

    def metrics(self) -> list[Line]:
        """Reads the lines of `metrics.jsonl`."""
        self._run.wait_for_logs()
        return list(self._run.folder.metrics())

    @contextmanager
    def _call(self, name: str) -> Iterator[None]:
        """Refuses a call on a run that has ended, or that is busy with another."""
        if self._ended:
            raise UserError(f"Cannot {name}() on this run, because {self._ended}. Open it again to resume.")
        if not self._in_call.acquire(blocking=False):
            raise UserError(f"Cannot {name}() during another call on this run, as from a reward or another thread.")
        try:
            yield
        finally:
            self._in_call.release()

    def _await(self, work: Callable[[], Coroutine[object, None, Result]]) -> Result:
        """Runs `work` on the event loop. Any error ends the run, since it may leave a step half done."""
        try:
            result = self._loop.run(work())
            if self._own_loop:
                self._run.wait_for_logs()
            return result
        except Stopped:
            self._ended = "it has stopped"
            self._loop.run(self._trainer.save())
            self._run.wait_for_logs()
            raise
        except BaseException as error:
            self._ended = f"an earlier call raised {type(error).__name__}"
            raise


class FollowerRun:
    """The run as a host other than 0 finds it: over, since that host has been doing host 0's device work until now.

    Its `step` is its `steps`, even if host 0 left earlier, so that a loop on `step` does not run.
    """

    is_leader = False

    def __init__(self, folder: RunFolder, steps: int) -> None:
        self._folder = folder
        self.step = steps
        self.steps = steps

    def collect(self) -> list[Any]:
        raise _only_on_host_0("collect")

    def update(self, groups: Iterable[Any]) -> Line:
        raise _only_on_host_0("update")

    def evaluate(self) -> Metrics:
        """Returns the last evaluation in `metrics.jsonl`."""
        line = next((line for line in reversed(self.metrics()) if "time/eval" in line), {})
        return {
            key: number_or_none(line, key)
            for key in line
            if key.startswith("eval/") or key.endswith(("time/eval", "/eval_accuracy"))
        }

    def pass_rates(self, task: str = "") -> dict[int, float]:
        raise _only_on_host_0("pass_rates")

    def save(self) -> None:
        """Does nothing: this host has written its part of every checkpoint."""

    def metrics(self) -> list[Line]:
        """Reads the lines of `metrics.jsonl`."""
        return list(self._folder.metrics())


def _only_on_host_0(name: str) -> UserError:
    return UserError(
        f"Only host 0 calls {name}(), and it has left the run. "
        "Loop while run.step < config.steps, or test run.is_leader."
    )

"""The life cycle that the language loop and the Atari loop share.

    with Run(folder, config, Progress(), wording) as run:       # locks the folder
        run.describe(description)
        if checkpoint := run.latest_checkpoint(load):           # `load` reads and checks the arrays
            run.resume(...)                                     # with the progress in its record
        if not run.roll_back():
            run.log(...)
        while not run.finished:
            run.progress = ...                                  # train one step
            if run.checkpoint_due():
                with run.saving() as record:
                    ...                                         # write the arrays and the record
            run.log(...)

A `Run` touches no device, event loop or signal handler, so any thread may use it, one thread at a time. Logs
are written in the background. They are complete before each checkpoint, which is what a resume needs, and at the end.
"""

import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config
from jaxrl.errors import Stopped
from jaxrl.runs import checkpoints
from jaxrl.runs.log_writer import LogWriter
from jaxrl.runs.records import Description
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.compiles import CompileCounter
from jaxrl.telemetry.display import Display
from jaxrl.telemetry.metrics import Line, Metrics, Response
from jaxrl.telemetry.trackers.background import BackgroundTracker
from jaxrl.telemetry.trackers.selection import sample_responses, trackers_for

log = logging.getLogger("jaxrl")


class HasProgress(Protocol):
    """A dataclass that says how far a run has come. Every checkpoint stores its fields."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    step: int
    metrics: Metrics  # of that step, without evaluation


Progress = TypeVar("Progress", bound=HasProgress)


@dataclass(frozen=True)
class Wording:
    """How one kind of run speaks of its progress."""

    position: str  # formatted with `step`
    position_of_total: str  # formatted with `step` and `steps`
    status: Callable[[Line], str]  # the text beside the progress bar


class Run(Generic[Progress]):
    """A run that this process holds open. The loop assigns `progress` after each whole step.

    `stride` is how far one step moves `progress.step`: 1 for a language model, and an iteration's decisions for Atari.
    """

    def __init__(
        self, folder: RunFolder, config: Config | AppoConfig, progress: Progress, wording: Wording, stride: int = 1
    ) -> None:
        self.folder = folder
        self.progress = progress
        self._config = config
        self._wording = wording
        self._stride = stride
        self._cleanup = ExitStack()
        self._display = Display(config.steps, wording.status)
        self._logs = LogWriter()
        self._trackers: list[BackgroundTracker] = []
        self._responses: Sequence[Response] = ()  # for the trackers, with the next line
        self._compiles = CompileCounter()
        self._checked: epath.Path | None = None  # a checkpoint whose files have been found whole
        self._compiles_of_line_0 = 0  # which `_compiles` has counted too
        self._mark_saved()

    def __enter__(self) -> Self:
        self.folder.lock()
        self._cleanup.callback(self.folder.unlock)
        self._cleanup.callback(self._display.close)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._cleanup:
            self._logs.close()  # first, since it feeds the trackers and needs the folder's lock

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def finished(self) -> bool:
        return self.step >= self._config.steps

    @property
    def unsaved(self) -> bool:
        """Whether the run has trained since its last checkpoint."""
        return self.step > self._saved_step

    def latest_checkpoint(self, load: Callable[[epath.Path], str] = lambda _: "") -> epath.Path | None:
        """Returns the newest whole checkpoint, and sets aside any damaged ones after it.

        `load` reads a checkpoint's arrays, and says what is wrong with them or returns "".
        """
        self._checked = checkpoints.resume_point(self.folder.path, load, checked=self._checked)
        return self._checked

    def resume(self, progress: Progress) -> None:
        """Continues from a checkpoint's progress. The caller has checked that its settings fit."""
        self.progress = progress
        self._mark_saved()
        position = self._wording.position_of_total.format(step=self.step, steps=self._config.steps)
        log.info("Resuming %s after %s.", self.folder.path, position)

    def describe(self, description: Description, model_folder: Path | None = None) -> None:
        """Starts wandb and TensorBoard, where the settings ask for them, and writes `config.json`."""
        self._description = description
        wandb_id = self.folder.description.get("wandb_id") if self.folder.description else None
        if self._config.wandb.project and not wandb_id:
            wandb_id = secrets.token_hex(6)
        for tracker in trackers_for(self._config, self.folder.path, description["settings"], wandb_id):
            self._trackers.append(BackgroundTracker(tracker))
            self._cleanup.callback(self._trackers[-1].close)
        self.folder.describe(description, wandb_id, model_folder)

    def roll_back(self) -> bool:
        """Forgets what was logged after the current step. Returns whether that step has its line of metrics.

        Call it once the weights are loaded: compilations and `checkpoint.every_seconds` are counted from here.
        """
        self._compiles.take()
        self._mark_saved()
        # With no checkpoint, even the evaluation at step 0 may have had other settings.
        return self.folder.roll_back(self.step or -1)

    def log_responses(self, step: int, make_records: Callable[[], Sequence[Response]]) -> None:
        """Writes a step's responses to `trajectories/`, and picks some for the trackers' table."""

        def write() -> None:
            records = make_records()
            self.folder.write_responses("trajectories", step, records)
            self._responses = sample_responses(records, step, self._config.wandb)

        self._logs.submit(write)

    def log_evaluation(self, step: int, records: Sequence[Response]) -> None:
        """Writes an evaluation's responses to `evaluations/`."""
        self._logs.submit(partial(self.folder.write_responses, "evaluations", step, records))

    def show_progress(self) -> None:
        """Shows that the current step is done. Its line may yet wait for a checkpoint or an evaluation."""
        self._display.show({"step": self.step, **self.progress.metrics})

    def log(self, more: Line) -> Line:
        """Logs the current step's metrics, and `more`, as one line. Returns that line."""
        compiles = self._compiles.take() - self._compiles_of_line_0
        self._compiles_of_line_0 = 0
        line: Line = {"step": self.step, **self.progress.metrics, **more, "compiles": compiles}
        self._log_line(line, with_responses=True)
        return line

    def log_start(self, metrics: Line, compiles: int) -> None:
        """Logs line 0 after the first step has been trained, and before that step's own line."""
        self._compiles_of_line_0 = compiles
        self._log_line({"step": 0, **metrics, "compiles": compiles}, with_responses=False)

    def wait_for_logs(self) -> None:
        """Returns when all that has been logged is in the folder. Raises if some of it could not be written."""
        self._logs.wait()

    def evaluation_due(self) -> bool:
        return self.step == 0 or self.finished or self._reached_multiple_of(self._config.eval.every)

    def checkpoint_due(self) -> bool:
        config = self._config.checkpoint
        by_steps = self._reached_multiple_of(config.every) or self._reached_multiple_of(config.keep_every)
        by_time = 0 < config.every_seconds <= time.monotonic() - self._saved_at
        return self.unsaved and (self.finished or by_steps or by_time)

    @contextmanager
    def saving(self) -> Iterator[dict[str, object]]:
        """Yields the record for the block to save beside its arrays. The step counts as saved if the block succeeds."""
        self.wait_for_logs()
        yield {**self._description, "progress": dataclasses.asdict(self.progress)}
        self._mark_saved()

    def stopped_by(self, signal_number: int) -> Stopped:
        """Returns the error that ends the run on a stop signal. The loop saves as that passes through it."""
        position = self._wording.position.format(step=self.step)
        return Stopped(f"Stopped after {position}. Run the same command to resume.", 128 + signal_number)

    def _log_line(self, line: Line, *, with_responses: bool) -> None:
        def write(line: Line) -> None:
            self.folder.append("metrics", [line])
            for tracker in self._trackers:
                tracker.log(line, self._responses if with_responses else ())
            if with_responses:
                self._responses = ()

        self._logs.submit(partial(write, dict(line)))
        self._display.show(line)

    def _reached_multiple_of(self, every: int) -> bool:
        """Whether the last step reached or crossed a multiple of `every`. 0 means never."""
        return every > 0 and self.step % every < self._stride

    def _mark_saved(self) -> None:
        self._saved_step = self.step
        self._saved_at = time.monotonic()

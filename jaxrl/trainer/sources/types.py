"""A source of batches, in the stages of its start: a `Setup` loads `TrainingData`, which then gives the `Source`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, Self, TypeVar

from etils import epath

from jaxrl.hosts.remote import Remote
from jaxrl.learner.batches import PackBatch
from jaxrl.learner.packing import PackingSpec
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Wording
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.metrics import Line, Metrics, Response
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.worker import Worker

Evaluated = tuple[Metrics, list[Response]]


class Collected(Protocol):
    """The first half of a step: what it is about to train on."""

    @property
    def kept(self) -> Sequence[Any]:
        """What a user's own loop gets from `collect`."""

    def keeping(self, chosen: Iterable[Any]) -> Self:
        """A copy that trains only on `chosen`. Raises UserError unless they are among the kept."""


Step = TypeVar("Step", bound=Collected)


class Source(Protocol[Step]):
    """Gives the trainer each step's batch, and evaluates. It runs on host 0."""

    @property
    def has_held_out_sets(self) -> bool: ...

    async def collect(self, step: int) -> Step: ...

    def plan_batches(self, collected: Step, step: int) -> tuple[Sequence[PackBatch], Metrics]:
        """Returns what packs each mini-batch, and any metrics of the planning."""

    def records(self, collected: Step, step: int) -> list[Response]:
        """The lines of the step's file in `trajectories/`."""

    def progress_after(self, collected: Step, step: int, metrics: Metrics) -> Progress:
        """Where the run is once it has trained on `collected`. `metrics` are those of the updates."""

    def take_metrics(self) -> Metrics:
        """Further metrics for the step's line, from what lives on the event loop."""
        return {}

    def check_metrics(self, line: Line) -> None:
        """Warns of a run that is going badly, or stops it."""

    async def evaluate(self, step: int) -> Evaluated:
        """Scores the weights that the workers give out, which are those after `step`."""

    async def release_devices(self) -> None:
        """Has a sampler free the memory that it shares with the trainer, until it is next used."""
        return

    def pass_rates(self, task: str) -> dict[int, float]: ...

    async def close(self) -> None:
        return


class TrainingData(Protocol):
    """A run's data, read and checked. No weight has been loaded yet."""

    fingerprint: str
    steps: int
    packing: PackingSpec
    wording: Wording

    def announce(self) -> None:
        """Shows what the model will see, and warns of settings that do not suit it."""

    def start(self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack) -> SamplerSpec | None:
        """Starts any sampler. Returns what every `Worker` must build for it."""

    def source(self, control: RunControl, loop: EventLoop) -> Source[Any]:
        """Call it once the weights are loaded, and the run has rolled back to them."""


class HeldOutData(Protocol):
    """The held-out sets alone, for `jaxrl eval`."""

    def announce(self) -> None: ...

    def evaluate(
        self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack, step: int, checkpoint: epath.Path | None
    ) -> Evaluated:
        """Loads the weights of `checkpoint`, or else the base model's, and scores them."""


class Setup(Protocol):
    """Every host makes one. Host 0 then loads the data with it."""

    def load(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> TrainingData: ...

    def load_held_out(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> HeldOutData: ...

"""What an experiment tracker must do."""

from collections.abc import Sequence
from typing import Protocol

from jaxrl.telemetry.metrics import Line, Response

RESPONSE_COLUMNS = ("prompt", "response", "answer", "reward", "correct", "finish_reason")


class Tracker(Protocol):
    """A destination for metrics. Its methods may fail or hang: `BackgroundTracker` calls them from its own thread."""

    name: str  # for warnings

    def start(self) -> None:
        """Connects. It is called again after a failure. A `UserError` at once stops the run before it trains."""

    def log(self, line: Line, responses: Sequence[Response]) -> None:
        """Records a line of metrics and, if there are any `responses`, a table of their `RESPONSE_COLUMNS`."""

    def finish(self) -> None:
        """Sends what is left."""

    def abandon(self) -> None:
        """Gives up after a failure or a hang, so that the process can exit."""

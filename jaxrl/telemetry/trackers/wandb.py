"""Logs to Weights & Biases."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import wandb

from jaxrl.config import WandbConfig
from jaxrl.errors import UserError
from jaxrl.telemetry.metrics import Line, Response
from jaxrl.telemetry.trackers.types import RESPONSE_COLUMNS


class WandbTracker:
    """A `Tracker` that starts the wandb run `run_id`, or continues it."""

    name = "wandb"

    def __init__(self, config: WandbConfig, run_name: str, run_id: str | None, settings: Mapping[str, object]) -> None:
        self._config = config
        self._run_name = run_name
        self._run_id = run_id
        self._settings = settings

    def start(self) -> None:
        config = self._config
        try:
            self._run = wandb.init(
                project=config.project,
                entity=config.entity or None,
                group=config.group or None,
                tags=config.tags,
                name=self._run_name,
                id=self._run_id,
                resume="allow",
            )
        except wandb.errors.UsageError as error:
            raise UserError(
                f"wandb did not start ({error}). Log in, set WANDB_MODE=offline, or clear wandb.project."
            ) from error
        self._run.config.update(self._settings, allow_val_change=True)
        # wandb's own step cannot go back, as ours does when a run resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, line: Line, responses: Sequence[Response]) -> None:
        values: dict[str, object] = {key: value for key, value in line.items() if value is not None}
        if responses:
            rows = [[response.get(column) for column in RESPONSE_COLUMNS] for response in responses]
            values["responses"] = wandb.Table(list(RESPONSE_COLUMNS), rows)
        self._run.log(values)

    def finish(self) -> None:
        self._run.finish()

    def abandon(self) -> None:
        # wandb waits for its uploads at exit, for ever, unless its teardown has begun.
        with suppress(Exception, SystemExit):
            wandb.teardown()

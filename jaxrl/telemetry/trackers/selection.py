"""Chooses the trackers that a run logs to, and the responses that they show."""

from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config, WandbConfig
from jaxrl.telemetry.metrics import Response
from jaxrl.telemetry.trackers.types import Tracker


def trackers_for(
    config: Config | AppoConfig, run_dir: epath.Path, settings: Mapping[str, object], wandb_id: str | None
) -> Iterator[Tracker]:
    """Yields each tracker that the settings turn on. The libraries are slow to import, so only those are imported."""
    if config.wandb.project:
        from jaxrl.telemetry.trackers.wandb import WandbTracker

        run_name = config.run_dir.rstrip("/").rpartition("/")[2]
        yield WandbTracker(config.wandb, run_name, wandb_id, settings)
    if config.telemetry.tensorboard:
        from jaxrl.telemetry.trackers.tensorboard import TensorBoardTracker

        yield TensorBoardTracker(run_dir / "tensorboard")


def sample_responses(responses: Sequence[Response], step: int, config: WandbConfig) -> Sequence[Response]:
    """Returns evenly spaced responses for the table, or none at a step that has no table."""
    if not config.samples or step % config.samples_every:
        return ()
    spacing = max(1, len(responses) // config.samples)
    return responses[::spacing][: config.samples]

"""What both kinds of export start from: a run's checkpoint with its base model, and a folder to fill."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxrl.config import MeshConfig
from jaxrl.errors import UserError
from jaxrl.hosts.process import configure_process
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint, includes_adapter
from jaxrl.models.families import read_architecture
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout
from jaxrl.runs import checkpoints
from jaxrl.runs.resume import lora_of
from jaxrl.runs.run_folder import RunFolder


class TrainedModel:
    """The model that a checkpoint holds, on one CPU device."""

    def __init__(self, checkpoint: epath.Path) -> None:
        self.checkpoint = checkpoint
        self._run = RunFolder(str(checkpoint.parent.parent))  # refuses a newer format, and an Atari run
        if cause := checkpoints.damage_in(checkpoint):
            raise UserError(f"{checkpoint} is damaged: {cause}. Export an earlier one with --step.")
        self.record = checkpoints.read_record(checkpoint)
        self.small_files = self._run.path / "model"
        self.hf_config: dict[str, Any] = json.loads((self.small_files / "config.json").read_bytes())
        arch = read_architecture(self.hf_config)
        mesh = build_mesh(MeshConfig(), arch.dimensions(), jax.devices("cpu")[:1])
        self.model = Transformer(arch, Layout(mesh), lora_of(self.record))

    def read(self, name: str) -> np.ndarray:
        """A weight that the run trained."""
        return np.asarray(checkpoints.read_params(self.checkpoint, weights.describe(self.model, [name]))[name])

    @property
    def began_with_adapter(self) -> bool:
        return includes_adapter(self.record["model_fingerprint"])

    @property
    def latest_model_path(self) -> str:
        """Where the run last found the model that it started from."""
        return (self._run.description or self.record)["settings"]["model.path"]

    @cached_property
    def base(self) -> HFCheckpoint:
        """Opens the model that the run started from: where the run last found it, or else where the checkpoint did."""
        path = self.record["settings"]["model.path"]
        if self.latest_model_path != path:
            with suppress(UserError):
                return self._same_model(self.latest_model_path)
        return self._same_model(path)

    def _same_model(self, path: str) -> HFCheckpoint:
        base = HFCheckpoint(path, with_adapter=self.began_with_adapter)
        if base.fingerprint() != self.record["model_fingerprint"]:
            raise UserError(f"The run was trained on other weights than those now at {path}.")
        return base.for_training(self.model.weights)


@contextmanager
def exporting(run_dir: str, out: str, step: int | None) -> Iterator[tuple[TrainedModel, Path]]:
    """Gives the model and an empty folder, whose parent is scratch space. The folder becomes `out` when it is whole."""
    configure_process()
    checkpoint = checkpoints.find(run_dir, step)
    target = Path(out).expanduser().resolve()
    if "://" in out or (target.exists() and (target.is_file() or any(target.iterdir()))):
        raise UserError(f"Cannot export to {out!r}: give a new or empty local folder.")
    trained = TrainedModel(checkpoint)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        folder = Path(scratch) / "model"
        folder.mkdir()
        yield trained, folder
        for shard in folder.glob("*.safetensors"):
            shutil.copymode(next(folder.glob("*.json")), shard)  # safetensors makes its files private
        folder.replace(target)

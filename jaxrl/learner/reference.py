"""Which weights the KL is measured against: what `kl.reference` names, or else the base model."""

import functools
from typing import Literal

from etils import epath

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import has_adapter
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.models.transformer import Transformer

ReferenceKind = Literal["base", "model", "run"]


def reference_kind(config: Config) -> ReferenceKind:
    """`base` is the model at `model.path`, `model` is another, and `run` a run's folder or one of its checkpoints."""
    path = config.kl.reference
    if path in ("", config.model.path):
        return "base"
    return "run" if is_run(path) else "model"


def reference_model(policy: Transformer, config: Config) -> Transformer:
    """A run's checkpoint has the policy's own form, adapters included. So has an adapter that LoRA trains on."""
    kind = reference_kind(config)
    if kind == "run" or (kind == "base" and policy.lora.rank and has_adapter(config.model.path)):
        return Transformer(policy.arch, policy.layout, policy.lora, policy.remat)
    arch = architecture_of(config.kl.reference) if kind == "model" else policy.arch
    return Transformer(arch, policy.layout, remat=policy.remat)


def is_run(path: str) -> bool:
    """Whether this is a run's folder or one of its checkpoints, and not a model."""
    folder = epath.Path(path) if "://" in path else epath.Path(path).expanduser()
    if folder.parent.name == "checkpoints" and folder.name.isdecimal():
        return True
    return _is_run_in_bucket(folder) if "://" in path else _has_files_of_a_run(folder)


@functools.cache
def _is_run_in_bucket(folder: epath.Path) -> bool:
    try:
        return _has_files_of_a_run(folder)
    except Exception as error:  # gcsfs and google-auth have errors of their own
        raise UserError(f"Cannot read {folder}: {' '.join(str(error).split())[:300]}") from error


def _has_files_of_a_run(folder: epath.Path) -> bool:
    """A model's folder may hold training's leftovers, but a run's never has weights at its top."""
    has_weights = any(folder.glob("*.safetensors"))
    return not has_weights and ((folder / "checkpoints").exists() or (folder / "metrics.jsonl").exists())

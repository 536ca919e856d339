"""Checks and reads the weights that `kl.reference` names."""

import logging
from collections.abc import Mapping

import jax
from etils import epath

from jaxrl.config import Config
from jaxrl.errors import UserError, naming
from jaxrl.learner.reference import reference_kind, reference_model
from jaxrl.learner.state import describe_state
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Params, Transformer
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.base_model import BaseModel

log = logging.getLogger("jaxrl")


def check_reference(config: Config, base: BaseModel, folder: RunFolder) -> None:
    """Refuses a reference that is missing, or that does not fit the policy."""
    if not config.kl.coef:
        return
    policy = base.model  # here, since an error of its own is not the reference's
    vocabulary = base.tokenizer.get_vocab()
    with naming("kl.reference"):
        if checkpoint := reference_checkpoint(config, folder):
            description = resume.describe_run(config, base.pretrained.fingerprint(), "")
            resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
            log.info("The KL is measured against %s.", checkpoint)
        elif reference_kind(config) == "model":
            _check_model(config, policy, vocabulary)


def reference_checkpoint(config: Config, folder: RunFolder) -> epath.Path | None:
    """The checkpoint that `kl.reference` means, if it names a run. A run that resumes keeps the one that it had."""
    path = config.kl.reference
    if config.kl.coef and path and checkpoints.absolute(path) == folder.path:
        raise UserError("It is this run's own folder, whose weights move. Name one checkpoint, or another run.")
    if not config.kl.coef or reference_kind(config) != "run":
        return None
    latest = checkpoints.find(path)
    before = folder.description
    step = before.get("reference_step") if before and before["settings"].get("kl.reference") == path else None
    if step is None or not checkpoints.saved_steps(folder.path):
        return latest
    reference_run = latest.parent.parent
    if step not in checkpoints.saved_steps(reference_run):
        raise UserError(
            f"This run's reference is step {step} of {reference_run}, which is gone. Restore it, or name another "
            f"checkpoint, such as {latest}."
        )
    return latest.parent / str(step)


def read_run_as_reference(checkpoint: epath.Path, policy: Transformer, config: Config, described: Params) -> Params:
    """Reads a checkpoint's weights in float32, as its checksums need, and gives them the types of `described`."""
    stored = checkpoints.read_params(checkpoint, describe_state(policy, config).params)
    return {
        name: jax.jit(jax.lax.convert_element_type, static_argnums=1, out_shardings=like.sharding)(
            stored.pop(name), like.dtype
        )
        for name, like in described.items()
    }


def _check_model(config: Config, policy: Transformer, vocabulary: Mapping[str, int]) -> None:
    path = config.kl.reference
    reference = reference_model(policy, config)
    if _shapes(reference) != _shapes(policy):
        raise UserError(f"{path} has other shapes than model.path. For such a model, use distill.teacher.")
    pretrained = HFCheckpoint(path)
    pretrained.check(reference.weights)
    if pretrained.tokenizer().get_vocab() != vocabulary:
        raise UserError(f"{path} has another tokenizer than model.path.")


def _shapes(model: Transformer) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in model.weights.items() if not weight.adapter}

"""Checks and reads the weights that `kl.reference` names."""

import logging
from collections.abc import Mapping

import jax

from jaxrl.config import Config
from jaxrl.errors import UserError, naming
from jaxrl.learner.reference import reference_kind, reference_model
from jaxrl.learner.state import describe_state
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Params, Transformer
from jaxrl.runs import checkpoints, resume
from jaxrl.trainer.base_model import BaseModel

log = logging.getLogger("jaxrl")


def check_reference(config: Config, base: BaseModel) -> None:
    """Refuses a reference that is missing, or that does not fit the policy."""
    if not config.kl.coef:
        return
    policy = base.model  # here, since an error of its own is not the reference's
    vocabulary = base.tokenizer.get_vocab()
    with naming("kl.reference"):
        kind = reference_kind(config)
        if kind == "run":
            checkpoint = checkpoints.find(config.kl.reference)
            description = resume.describe_run(config, base.pretrained.fingerprint(), "")
            resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
            log.info("The KL is measured against %s.", checkpoint)
        elif kind == "model":
            _check_model(config, policy, vocabulary)


def read_run_as_reference(policy: Transformer, config: Config, described: Params) -> Params:
    """Reads a checkpoint's weights in float32, as its checksums need, and gives them the types of `described`."""
    stored = checkpoints.read_params(checkpoints.find(config.kl.reference), describe_state(policy, config).params)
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

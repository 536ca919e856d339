"""The shapes, types and shardings of the arrays that the learner holds, without allocating them."""

import jax
import jax.numpy as jnp
import optax

from jaxrl.config import Config
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.reference import reference_kind
from jaxrl.models import weights
from jaxrl.models.critic import Critic
from jaxrl.models.transformer import Params, Transformer


def describe_state(model: Transformer, config: Config) -> TrainState:
    """The trained weights and Adam's state, for the policy and the run's critic."""
    return describe_trained(model, AuxiliaryModels.of(model, config).critic, offload=config.memory.offload_optimizer)


def describe_trained(model: Transformer, critic: Critic | None, *, offload: bool) -> TrainState:
    """As `describe_state`, for models that are already built. `offload` keeps Adam's moments in host memory."""
    trained = [name for name in model.weights if model.is_trained(name)]
    moments = weights.describe(model, trained, host=offload)
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=model.layout.sharding())
    return TrainState(
        params=weights.describe(model, trained),
        adam=optax.ScaleByAdamState(count, moments, moments),
        critic=describe_trained(critic, None, offload=offload) if critic else None,
    )


def describe_frozen(model: Transformer, config: Config) -> Params:
    """The weights that are not trained, such as the base weights under LoRA."""
    return _describe_read_only(model, trained=False, offload=config.memory.offload_frozen)


def describe_auxiliary(model: Transformer, config: Config) -> dict[str, Params]:
    """The untrained weights of each auxiliary model.

    Unless it is another model, the reference shares the policy's frozen weights, and has its own copy only of those
    that the policy trains. Under LoRA those are the adapters of a run or of `model.path`, or else none.
    """
    critic, reference, teacher = AuxiliaryModels.of(model, config)
    offload = config.memory.offload_frozen
    described = {}
    if critic:
        described["critic"] = _describe_read_only(critic, trained=False, offload=offload)
    if reference:
        described["reference"] = _describe_reference(model, reference, config)
    if teacher:
        described["teacher"] = _describe_whole(teacher, offload=offload)
    return described


def _describe_reference(policy: Transformer, reference: Transformer, config: Config) -> Params:
    offload = config.memory.offload_frozen
    if reference_kind(config) == "model":
        return _describe_whole(reference, offload=offload)
    adapters = weights.describe(reference, [name for name, weight in reference.weights.items() if weight.adapter])
    return _describe_read_only(policy, trained=True, offload=offload) | adapters


def _describe_whole(model: Transformer, *, offload: bool) -> Params:
    untrained = _describe_read_only(model, trained=False, offload=offload)
    return untrained | _describe_read_only(model, trained=True, offload=offload)


def _describe_read_only(model: Transformer, *, trained: bool, offload: bool) -> Params:
    """The weights that `model` trains, or those that it does not, in the compute type unless they are `precise`."""
    names = [name for name, weight in model.weights.items() if not weight.adapter and model.is_trained(name) == trained]
    precise = [name for name in names if model.weights[name].precise]
    in_compute_type = weights.describe(model, names, model.layout.dtype, host=offload)
    return in_compute_type | weights.describe(model, precise, host=offload)

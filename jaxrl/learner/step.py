"""The train step and the forward-only passes, as pure functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Real

from jaxrl import losses
from jaxrl.config import OptimizerConfig
from jaxrl.kernels.divergence import exact_kl
from jaxrl.kernels.fused_head import can_fuse, fused_loss
from jaxrl.kernels.head import target_logprobs
from jaxrl.learner.accumulation import accumulate
from jaxrl.learner.auxiliary import AuxiliaryModels, AuxiliaryParams
from jaxrl.learner.loss import Metrics, PolicyOutputs, loss_sums, masked_sums, trajectory_weights
from jaxrl.learner.micro_batches import map_micro_batches
from jaxrl.learner.optimizer import TrainState, apply_gradients
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.state import describe_trained
from jaxrl.models.critic import Critic
from jaxrl.models.transformer import Params, Rows, Transformer


def jit_train_step(model: Transformer, auxiliary: AuxiliaryModels, settings: StepSettings) -> jax.stages.Wrapped:
    """`train_step`, jitted. The state keeps its shardings, so that the step compiles once and reuses its buffers."""
    state = describe_trained(model, auxiliary.critic, offload=settings.offload_optimizer)
    shardings = jax.tree.map(lambda array: array.sharding, state)
    step = partial(train_step, model, auxiliary, settings)
    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, model.layout.sharding()))


def train_step(
    model: Transformer,
    auxiliary: AuxiliaryModels,
    settings: StepSettings,
    state: TrainState,
    frozen: Params,
    batch: Batch[Array],
    auxiliary_params: AuxiliaryParams,
) -> tuple[TrainState, Metrics]:
    """One optimiser update on a mini-batch: the policy's, and then the critic's if there is one."""
    update = partial(_update, offloaded=settings.offload_optimizer)
    grads, metrics = gradients(model, auxiliary, settings, state.params, frozen, batch, auxiliary_params)
    state, metrics["grad_norm"] = update(
        model, state, grads, batch.learning_rate, settings.optimizer, batch.train_policy
    )
    if auxiliary.critic is None:
        return state, metrics

    critic = auxiliary.critic
    state = lax.optimization_barrier(state)  # so that the two gradients are never held at once
    assert state.critic is not None
    grads, sums = critic_gradients(critic, settings, state.critic.params, auxiliary_params["critic"], batch)
    critic_state, sums["grad_norm"] = update(critic, state.critic, grads, batch.critic_rate, settings.critic.optimizer)
    return state._replace(critic=critic_state), metrics | {f"critic/{name}": value for name, value in sums.items()}


def gradients(
    model: Transformer,
    auxiliary: AuxiliaryModels,
    settings: StepSettings,
    params: Params,
    frozen: Params,
    batch: Batch[Array],
    auxiliary_params: AuxiliaryParams,
) -> tuple[Params, Metrics]:
    """The gradient of the policy's loss on a mini-batch, and its metrics.

    Micro-batches add up sums, and the division comes once, after them. So how they are packed changes nothing.
    """

    def micro_batch_sums(
        model: Transformer,
        params: Params,
        fixed: tuple[Params, AuxiliaryParams],
        batch: Batch[Array],
        micro: MicroBatch[Array],
    ) -> Metrics:
        frozen, auxiliary_params = fixed
        hidden, routes = model.hidden(params | frozen, micro.rows)
        table = model.head(params | frozen)
        temperatures = _temperatures(micro, settings.temperature)
        cap = model.arch.logit_cap
        head_inputs = (hidden, table, micro.targets, micro.loss_mask, temperatures, model.layout)
        if fuses_head(model, settings):
            per_token = micro._replace(rows=micro.rows._replace(routes=None))
            # Every device gets these whole, and the loss reads no tokens from them.
            no_tokens = jax.tree.map(lambda array: jnp.zeros((0,) * array.ndim, array.dtype), batch.micro)
            per_batch = batch._replace(micro=no_tokens)
            loss = partial(_loss_of_tokens, settings)
            head_loss, logprobs, entropy = fused_loss(loss, per_token, per_batch, *head_inputs, softcap=cap)
        else:
            head_loss = jnp.zeros(())
            logprobs, entropy = target_logprobs(*head_inputs, softcap=cap)

        def kl_to(other: Transformer, other_params: Params, rows: Rows) -> Float[Array, " tokens"]:
            other_hidden, _ = other.on(model.layout).hidden(other_params, rows)
            other_head = (other_hidden, other.head(other_params))
            caps = (cap, other.arch.logit_cap)
            return exact_kl((hidden, table), other_head, micro.loss_mask, temperatures, model.layout, softcaps=caps)

        reference_kl = teacher_kl = None
        if auxiliary.reference and settings.kl.estimator == "exact":
            # The reference replays the policy's routes, so that the KL starts at 0.
            reference_kl = kl_to(auxiliary.reference, frozen | auxiliary_params["reference"], micro.rows)
        if auxiliary.teacher and settings.distill.estimator == "exact":
            # A teacher has experts of its own.
            teacher_kl = kl_to(auxiliary.teacher, auxiliary_params["teacher"], micro.rows._replace(routes=None))
        if reference_kl is not None and settings.kl.clamp:
            reference_kl = jnp.minimum(reference_kl, settings.kl.clamp)

        sums = loss_sums(settings, batch, micro, PolicyOutputs(logprobs, entropy, reference_kl, teacher_kl))
        # A fused head's log-probabilities have no gradient. It comes in here, and leaves the value as it is.
        sums["loss"] += head_loss - lax.stop_gradient(head_loss)
        if routes is not None:
            chosen = (routes[..., None] == jnp.arange(model.arch.experts)) & micro.real[:, None, None]
            sums["expert_tokens"] = chosen.sum((1, 2))[np.asarray(model.arch.routed_layers)]
        return sums

    batch = batch._replace(count=jnp.where(batch.train_policy, batch.count, 0))
    grads, sums = accumulate(micro_batch_sums, model, params, (frozen, auxiliary_params), batch)
    _, divisor = trajectory_weights(settings, batch.lengths - sums.pop("rejected"))
    return _divide(grads, sums, divisor)


def fuses_head(model: Transformer, settings: StepSettings) -> bool:
    """Whether the loss is computed inside the head, so that the backward pass need not compute the logits again."""
    fits = can_fuse(model.arch.vocab, model.arch.width, model.layout, trained=not model.lora.rank)
    return fits and settings.loss_is_per_token


def critic_gradients(
    critic: Critic, settings: StepSettings, params: Params, frozen: Params, batch: Batch[Array]
) -> tuple[Params, Metrics]:
    """The gradient of the value loss on a mini-batch, and its metrics."""

    def micro_batch_sums(
        critic: Critic, params: Params, frozen: Params, batch: Batch[Array], micro: MicroBatch[Array]
    ) -> Metrics:
        weights, _ = trajectory_weights(settings, batch.lengths)
        assert micro.old_values is not None and micro.returns is not None
        values = critic.values(params | frozen, micro.rows)
        loss, clipped = losses.value_loss(values, micro.old_values, micro.returns, clip=settings.critic.value_clip)
        error = micro.returns - micro.old_values
        per_token = {
            "loss": loss * weights[micro.trajectory],
            "tokens": jnp.ones_like(loss),
            "clipped": clipped,
            # These four give the explained variance.
            "return": micro.returns,
            "return^2": micro.returns**2,
            "error": error,
            "error^2": error**2,
        }
        return masked_sums(per_token, micro.loss_mask)

    grads, sums = accumulate(micro_batch_sums, critic, params, frozen, batch)
    _, divisor = trajectory_weights(settings, batch.lengths)
    return _divide(grads, sums, divisor)


def batch_logprobs(
    model: Transformer, temperature: float, params: Params, batch: Batch[Array], *, replay_routes: bool = True
) -> Float[Array, "micro_batches tokens"]:
    """The log-probability of each loss token. `temperature` is for those that have none of their own."""

    def logprobs(micro: MicroBatch[Array]) -> Float[Array, " tokens"]:
        rows = micro.rows if replay_routes else micro.rows._replace(routes=None)
        hidden, _ = model.hidden(params, rows)
        temperatures = _temperatures(micro, temperature)
        table = model.head(params)
        cap = model.arch.logit_cap
        found, _ = target_logprobs(
            hidden, table, micro.targets, micro.loss_mask, temperatures, model.layout, softcap=cap
        )
        return found

    return map_micro_batches(logprobs, batch, model.layout)


def batch_values(critic: Critic, params: Params, batch: Batch[Array]) -> Float[Array, "micro_batches tokens"]:
    """The critic's value at each token."""
    return map_micro_batches(lambda micro: critic.values(params, micro.rows), batch, critic.layout)


def _loss_of_tokens(
    settings: StepSettings,
    logprobs: Float[Array, " tile"],
    entropy: Float[Array, " tile"],
    tokens: MicroBatch[Array],
    batch: Batch[Array],
) -> Float[Array, ""]:
    """The loss of some of a micro-batch's tokens, but for the exact KLs, which have their own pass over the head."""
    no_kl = jnp.zeros_like(logprobs) if settings.kl.estimator == "exact" else None
    return loss_sums(settings, batch, tokens, PolicyOutputs(logprobs, entropy, reference_kl=no_kl))["loss"]


def _temperatures(micro: MicroBatch[Array], default: float) -> Float[Array, " tokens"]:
    return jnp.where(micro.temperatures > 0, micro.temperatures, default)


def _update(
    model: Transformer,
    state: TrainState,
    grads: Params,
    rate: Float[ArrayLike, ""],
    optimizer: OptimizerConfig,
    enabled: Bool[ArrayLike, ""] = True,
    *,
    offloaded: bool,
) -> tuple[TrainState, Float[Array, ""]]:
    if offloaded:
        # The barrier keeps Adam's state on the host until the activations are gone.
        grads, adam = lax.optimization_barrier((grads, state.adam))
        state = state._replace(adam=adam)
    return apply_gradients(state, grads, rate, optimizer, enabled, decayed=lambda name: model.weights[name].decayed)


def _divide(grads: Params, sums: Metrics, divisor: Real[Array, ""]) -> tuple[Params, Metrics]:
    return optax.tree.scale(1 / divisor, grads), sums | {"loss": sums["loss"] / divisor}

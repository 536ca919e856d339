"""The train step and the forward-only pass, as pure functions."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.kernels.divergence import exact_kl
from jaxrl.kernels.head import target_logprobs
from jaxrl.learner.companions import Companions
from jaxrl.learner.objective import Metrics, loss_sums, masked_sums, token_weights
from jaxrl.learner.optimizer import TrainState, apply_gradients
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.models.critic import Critic
from jaxrl.models.transformer import Params, Transformer

# The untrained weights of each companion, by its name.
Others = Mapping[str, Params]


def train_step(
    model: Transformer, config: Config, state: TrainState, frozen: Params, batch: Batch, others: Others
) -> tuple[TrainState, Metrics]:
    def update(model: Transformer, state: TrainState, grads: Params, *settings: Any) -> tuple[TrainState, jax.Array]:
        if config.memory.offload_optimizer:
            # The barrier keeps Adam's state on the host until the activations are gone.
            grads, adam = lax.optimization_barrier((grads, state.adam))
            state = state._replace(adam=adam)
        return apply_gradients(state, grads, *settings, decayed=lambda name: model.weights[name].decayed)

    grads, metrics = gradients(model, config, state.params, frozen, batch, others)
    state, metrics["grad_norm"] = update(model, state, grads, batch.learning_rate, config.optimizer, batch.train_policy)
    if critic := Companions.of(model, config).critic:
        state = lax.optimization_barrier(state)  # so that the two gradients are never held at once
        grads, sums = critic_gradients(critic, config, state.critic.params, others["critic"], batch)
        new, sums["grad_norm"] = update(critic, state.critic, grads, batch.critic_rate, config.critic.optimizer)
        state, metrics = state._replace(critic=new), metrics | {f"critic/{name}": x for name, x in sums.items()}
    return state, metrics


def gradients(
    model: Transformer, config: Config, params: Params, frozen: Params, batch: Batch, others: Others | None = None
) -> tuple[Params, Metrics]:
    """The gradient of the mini-batch's loss. Micro-batches add up sums, and the division comes once, after them."""
    companions = Companions.of(model, config)
    estimators = {"reference": config.kl.estimator, "teacher": config.distill.estimator}

    def sums_of(params: Params, micro: MicroBatch) -> Metrics:
        (hidden, routes), table, exact = model.hidden(params | frozen, micro.rows), model.head(params | frozen), {}
        temperature = _temperatures(micro, config.rollout.temperature)
        logprobs, entropy = target_logprobs(hidden, table, micro.targets, micro.loss_mask, temperature, model.layout)
        for name, estimator in estimators.items():
            if (other := getattr(companions, name)) and others and estimator == "exact":
                weights = others[name] | (frozen if name == "reference" else {})
                head = other.hidden(weights, _rows_for(name, micro))[0], other.head(weights)
                exact[name] = exact_kl((hidden, table), head, micro.loss_mask, temperature, model.layout)
        if "reference" in exact and config.kl.clamp:
            exact["reference"] = jnp.minimum(exact["reference"], config.kl.clamp)
        sums = loss_sums(config, batch, micro, logprobs, entropy, exact)
        if routes is not None:
            chosen = (routes[..., None] == jnp.arange(model.arch.experts)) & micro.real[:, None, None]
            sums["expert_tokens"] = chosen.sum((1, 2))
        return sums

    grads, sums = _accumulate(model, sums_of, params, batch.micro, batch.count * batch.train_policy)
    return _divide(grads, sums, token_weights(config, batch, sums.pop("rejected"))[1])


def critic_gradients(
    critic: Critic, config: Config, params: Params, frozen: Params, batch: Batch
) -> tuple[Params, Metrics]:
    weights, divisor = token_weights(config, batch)

    def sums_of(params: Params, micro: MicroBatch) -> Metrics:
        values, old, returns = critic.values(params | frozen, micro.rows), micro.old_values, micro.returns
        loss, clipped = losses.value_loss(values, old, returns, clip=config.critic.value_clip)
        moments = {"return": returns, "return^2": returns**2, "error": returns - old, "error^2": (returns - old) ** 2}
        per_token = {"loss": loss * weights[micro.trajectory], "tokens": jnp.ones_like(loss), "clipped": clipped}
        return masked_sums(per_token | moments, micro.loss_mask)

    return _divide(*_accumulate(critic, sums_of, params, batch.micro, batch.count), divisor)


def batch_logprobs(model: Transformer, config: Config, params: Params, batch: Batch, role: str = "policy") -> jax.Array:
    """Log-probabilities of the targets, [micro-batches, tokens]."""

    def logprobs(micro: MicroBatch) -> jax.Array:
        hidden, _ = model.hidden(params, _rows_for(role, micro))
        temperature = _temperatures(micro, config.rollout.temperature)
        return target_logprobs(hidden, model.head(params), micro.targets, micro.loss_mask, temperature, model.layout)[0]

    return _each(logprobs, batch)


def batch_values(critic: Critic, params: Params, batch: Batch) -> jax.Array:
    return _each(lambda micro: critic.values(params, micro.rows), batch)


def _temperatures(micro: MicroBatch, default: float) -> jax.Array:
    return jnp.where(micro.temperatures > 0, micro.temperatures, default)


def _rows_for(role: str, micro: MicroBatch) -> Any:
    """The reference replays the policy's routes, so that the KL starts at 0. A teacher has experts of its own."""
    return micro.rows._replace(routes=None) if role == "teacher" else micro.rows


def _each(forward: Callable[[MicroBatch], jax.Array], batch: Batch) -> jax.Array:
    def fill(i: jax.Array, out: jax.Array) -> jax.Array:
        return out.at[i].set(forward(jax.tree.map(lambda x: x[i], batch.micro)))

    return lax.fori_loop(0, batch.count, fill, jnp.zeros(batch.micro.targets.shape, jnp.float32))


def _accumulate(
    model: Transformer, sums_of: Callable[[Params, MicroBatch], Metrics], params: Params, micro: MicroBatch, count: Any
) -> tuple[Params, Metrics]:
    """Adds up the sums of `count` micro-batches, and the gradients of their `loss`."""

    def one(i: jax.Array | int) -> tuple[Params, Metrics]:
        def loss(params: Params) -> tuple[jax.Array, Metrics]:
            sums = sums_of(params, jax.tree.map(lambda x: x[i], micro))
            return sums["loss"], sums

        (_, sums), grads = model.value_and_grad(loss, params)
        placed = {name: model.layout.constrain(grad, *model.weights[name].axes) for name, grad in grads.items()}
        return optax.tree.cast(placed, jnp.float32), sums

    def add(i: jax.Array, totals: tuple[Params, Metrics]) -> tuple[Params, Metrics]:
        grads, sums = one(i)
        merged = {k: jnp.maximum(v, sums[k]) if k.startswith("max_") else v + sums[k] for k, v in totals[1].items()}
        return optax.tree.add(totals[0], grads), merged

    if len(micro.targets) == 1:
        # With room for only one micro-batch, no second copy of the gradient is needed.
        return jax.tree.map(lambda x: x * (count > 0), one(0))
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(jax.jit(one), jnp.int32(0)))
    return lax.fori_loop(0, count, add, nothing)


def _divide(grads: Params, sums: Metrics, divisor: jax.Array) -> tuple[Params, Metrics]:
    return optax.tree.scale(1 / divisor, grads), sums | {"loss": sums["loss"] / divisor}

"""Adds up gradients and metrics over a mini-batch's micro-batches."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxrl.learner.loss import Metrics
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.models.transformer import Model, Params, Transformer
from jaxrl.parallel.sharding import Layout, spec

Fixed = TypeVar("Fixed")  # weights that get no gradient
# Gives one micro-batch's sums. It takes all its arrays as arguments, since a replica cannot use those from outside.
MicroBatchSums = Callable[[Model, Params, Fixed, Batch[Array], MicroBatch[Array]], Metrics]


def accumulate(
    micro_batch_sums: MicroBatchSums[Model, Fixed], model: Model, params: Params, fixed: Fixed, batch: Batch[Array]
) -> tuple[Params, Metrics]:
    """Adds up the sums of the micro-batches in use, and the gradients of their `loss`.

    A metric whose name starts with `max_` is a maximum, not a sum. Each replica adds up its own rows first, so that
    the slow network between slices is crossed once.
    """
    if model.layout.shards("copies") == 1:
        return _accumulate_rows(micro_batch_sums, model, params, fixed, batch)

    def in_replica(layout: Layout, params: Params, fixed: Fixed, own_rows: Batch[Array]) -> tuple[Params, Metrics]:
        own_model = model.on(layout)
        grads, sums = _accumulate_rows(micro_batch_sums, own_model, params, fixed, own_rows)
        totals = {name: (lax.pmax if _is_maximum(name) else lax.psum)(value, "replica") for name, value in sums.items()}
        return _sharded_like_weights(own_model, lax.psum(grads, "replica")), totals

    whole = PartitionSpec()
    by_rows = jax.tree.map(lambda _: whole, batch)._replace(micro=spec(None, "copies"))
    return model.layout.per_replica(in_replica, (whole, whole, by_rows))(params, fixed, batch)


def _accumulate_rows(
    micro_batch_sums: MicroBatchSums[Model, Fixed], model: Model, params: Params, fixed: Fixed, batch: Batch[Array]
) -> tuple[Params, Metrics]:
    def differentiate(i: Int[Array, ""] | int) -> tuple[Params, Metrics]:
        def loss(params: Params) -> tuple[Float[Array, ""], Metrics]:
            sums = micro_batch_sums(model, params, fixed, batch, jax.tree.map(lambda array: array[i], batch.micro))
            return sums["loss"], sums

        (_, sums), grads = model.value_and_grad(loss, params)
        return optax.tree.cast(_sharded_like_weights(model, grads), jnp.float32), sums

    def add(i: Int[Array, ""], totals: tuple[Params, Metrics]) -> tuple[Params, Metrics]:
        total_grads, total_sums = totals
        grads, sums = differentiate(i)
        merged = {
            name: jnp.maximum(total, sums[name]) if _is_maximum(name) else total + sums[name]
            for name, total in total_sums.items()
        }
        return optax.tree.add(total_grads, grads), merged

    if len(batch.micro.targets) == 1:
        # With room for only one micro-batch, no second copy of the gradient is needed.
        return jax.tree.map(lambda array: array * jnp.minimum(batch.count, 1), differentiate(0))
    shapes = jax.eval_shape(jax.jit(differentiate), jnp.int32(0))
    return lax.fori_loop(0, batch.count, add, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes))


def _sharded_like_weights(model: Transformer, grads: Params) -> Params:
    return {name: model.layout.constrain(grad, *model.weights[name].axes) for name, grad in grads.items()}


def _is_maximum(metric: str) -> bool:
    return metric.startswith("max_")

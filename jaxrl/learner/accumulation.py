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
from jaxrl.learner.micro_batches import fold_micro_batches, micro_batch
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
    @jax.jit  # so that finding the shapes of the sums does not trace it a second time
    def differentiate(micro: MicroBatch[Array], grads: Params) -> tuple[Params, Metrics]:
        def loss(params: Params) -> tuple[Float[Array, ""], Metrics]:
            sums = micro_batch_sums(model, params, fixed, batch, micro)
            return sums["loss"], sums

        grads, sums = model.add_gradients(loss, params, _sharded_like_weights(model, grads))
        return _sharded_like_weights(model, grads), sums

    def add(_: Int[Array, ""], micro: MicroBatch[Array], totals: tuple[Params, Metrics]) -> tuple[Params, Metrics]:
        grads, total_sums = totals
        grads, sums = differentiate(micro, grads)
        merged = {
            name: jnp.maximum(total, sums[name]) if _is_maximum(name) else total + sums[name]
            for name, total in total_sums.items()
        }
        return grads, merged

    no_grads = _sharded_like_weights(model, optax.tree.zeros_like(params, jnp.float32))
    _, shapes = differentiate.eval_shape(micro_batch(batch, 0), no_grads)
    no_sums = {name: jnp.zeros(like.shape, like.dtype) for name, like in shapes.items()}
    return fold_micro_batches(add, (no_grads, no_sums), batch, model.layout)


def _sharded_like_weights(model: Transformer, grads: Params) -> Params:
    return {name: model.layout.constrain(grad, *model.weights[name].axes) for name, grad in grads.items()}


def _is_maximum(metric: str) -> bool:
    return metric.startswith("max_")

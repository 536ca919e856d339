"""Loops over the micro-batches of a mini-batch, on the devices. The last may be a short one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.learner.packing import Batch, MicroBatch, short_tokens
from jaxrl.parallel.sharding import Layout

Carry = TypeVar("Carry")


def fold_micro_batches(
    add: Callable[[Int[Array, ""], MicroBatch[Array], Carry], Carry], start: Carry, batch: Batch[Array], layout: Layout
) -> Carry:
    """Calls `add` with each micro-batch in use and its number. It is compiled once for each length."""

    def add_full(number: Array, carry: Carry) -> Carry:
        return add(number, micro_batch(batch, number), carry)

    def add_short(number: Array, carry: Carry) -> Carry:
        return add(number, jax.tree.map(lambda array: _shortened(array, layout), micro_batch(batch, number)), carry)

    if batch.cut_tokens is None:
        return lax.fori_loop(0, batch.count, add_full, start)
    full_count = jnp.maximum(batch.count - (batch.cut_tokens > 0), 0)
    # A loop of at most one turn, since XLA may copy the operands of a branch.
    return lax.fori_loop(full_count, batch.count, add_short, lax.fori_loop(0, full_count, add_full, start))


def map_micro_batches(
    forward: Callable[[MicroBatch[Array]], Array], batch: Batch[Array], layout: Layout
) -> Float[Array, "micro_batches tokens"]:
    """Runs `forward` on the micro-batches in use. All other places get zeros."""
    shards = layout.shards("tokens")

    def fill(number: Array, micro: MicroBatch[Array], results: Array) -> Array:
        by_shard = forward(micro).reshape(shards, -1)
        unused = results.shape[1] // shards - by_shard.shape[1]
        return results.at[number].set(jnp.pad(by_shard, ((0, 0), (0, unused))).reshape(-1))

    return fold_micro_batches(fill, jnp.zeros(batch.micro.targets.shape, jnp.float32), batch, layout)


def micro_batch(batch: Batch[Array], number: Int[Array, ""] | int) -> MicroBatch[Array]:
    return jax.tree.map(lambda array: array[number], batch.micro)


def _shortened(array: Shaped[Array, " tokens *rest"], layout: Layout) -> Shaped[Array, " short *rest"]:
    """Each device keeps the first of its own tokens, so none move."""
    rest = array.shape[1:]
    by_shard = array.reshape(layout.shards("tokens"), -1, *rest)
    return layout.constrain(by_shard[:, : short_tokens(by_shard.shape[1], layout.context)].reshape(-1, *rest), "tokens")

"""A sequence's last few tokens, kept in its state. Position p lies at p modulo the ring's length."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.paged.types import PagedBatch, span_of_slots


def read_ring(
    batch: PagedBatch,
    rings: Float[Array, "states span width"],
    new: Float[Array, "tokens width"],
    tokens: Int[Array, " some"],
) -> Float[Array, "some span width"]:
    """The `span` values up to and including each of `tokens`. Those from before its sequence's start are arbitrary."""
    span = rings.shape[1]
    behind = jnp.arange(span)[::-1]
    slots = batch.slots[tokens, None]
    earlier = tokens[:, None] - behind
    in_batch = (earlier >= 0) & (batch.slots[jnp.maximum(earlier, 0)] == slots)
    from_ring = rings[batch.states[slots], (batch.positions[tokens, None] - behind) % span]
    return jnp.where(in_batch[..., None], new[jnp.maximum(earlier, 0)], from_ring)


def write_ring(
    batch: PagedBatch, rings: Float[Array, "states span width"], new: Float[Array, "tokens width"]
) -> Float[Array, "states span width"]:
    """Writes new tokens into their sequences' rings. Of each sequence, only the last `span` are kept."""
    span = rings.shape[1]
    _, lengths = span_of_slots(batch)
    kept = batch.live & (batch.positions >= lengths[batch.slots] - span)
    states = jnp.where(kept, batch.states[batch.slots], len(rings))
    return rings.at[states, batch.positions % span].set(new, mode="drop")

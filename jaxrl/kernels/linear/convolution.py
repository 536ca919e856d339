"""A causal convolution of each channel by itself, which starts afresh at each sequence.

As in torch, a weight's last tap multiplies the token itself. Channels are split as heads are.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.context import own_places, whole_row
from jaxrl.kernels.paged.rings import read_ring, write_ring
from jaxrl.kernels.paged.types import CacheArray, CacheSize, PagedBatch
from jaxrl.parallel.sharding import Layout, spec

_BY_TOKEN = spec("tokens", "heads")
_WEIGHT = spec("heads", None)
_STATE_AXES = ("states", None, "heads")


def packed_convolution(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    positions: Int[Array, " tokens"],
    layout: Layout,
) -> Float[Array, "tokens channels"]:
    """Convolves all rows, each laid out in `row_order`. Context shards exchange only the ends of their chunks."""
    shards = layout.context
    taps = weight.shape[1]

    def on_device(x: Array, weight: Array, positions: Array) -> Array:
        chunks = x.reshape(min(shards, 2), -1, x.shape[1])
        length = chunks.shape[1]
        if shards == 1:
            extended = jnp.pad(chunks, ((0, 0), (taps - 1, 0), (0, 0)))
        else:
            ends = whole_row(chunks[:, length - (taps - 1) :], shards)
            extended = jnp.concatenate([ends[own_places(2, shards) - 1], chunks], axis=1)
        return _add_taps([extended[:, tap : tap + length].reshape(x.shape) for tap in range(taps)], weight, positions)

    # The backward pass shifts `x` again, and so holds no copy of it for each tap.
    run = layout.per_device(jax.checkpoint(on_device), (_BY_TOKEN, _WEIGHT, spec("tokens")), _BY_TOKEN)
    return run(x, weight, positions)


def describe_convolution(size: CacheSize, channels: int, taps: int, layout: Layout) -> CacheArray:
    """The last inputs of each sequence."""
    return CacheArray((size.states, taps, channels), _STATE_AXES, layout.stack_dtype)


def cached_convolution(
    x: Float[Array, "tokens channels"],
    weight: Float[Array, "channels taps"],
    batch: PagedBatch,
    recent: Float[Array, "states taps channels"],
    layout: Layout,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "states taps channels"]]:
    """Convolves the sampler's new tokens, in prefill or in decoding. Also returns `recent` with them in it."""

    def on_device(x: Array, weight: Array, batch: PagedBatch, recent: Array) -> tuple[Array, Array]:
        new = x.astype(recent.dtype)
        inputs = read_ring(batch, recent, new, jnp.arange(len(x)))
        out = _add_taps(jnp.unstack(inputs, axis=1), weight, batch.positions)
        return out.astype(x.dtype), write_ring(batch, recent, new)

    stored = spec(*_STATE_AXES)
    run = layout.per_device(on_device, (_BY_TOKEN, _WEIGHT, spec("tokens"), stored), (_BY_TOKEN, stored))
    return run(x, weight, batch, recent)


def _add_taps(
    inputs: Sequence[Float[Array, "tokens channels"]],
    weight: Float[Array, "channels taps"],
    positions: Int[Array, " tokens"],
) -> Float[Array, "tokens channels"]:
    """`inputs` has what each tap multiplies, oldest first. Those from before a sequence's start count as 0."""
    total = jnp.zeros(inputs[0].shape, jnp.float32)
    for tap, x in enumerate(inputs):
        behind = len(inputs) - 1 - tap
        total += jnp.where(positions[:, None] >= behind, x, 0) * weight[:, tap].astype(jnp.float32)
    return total.astype(inputs[0].dtype)

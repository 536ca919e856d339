"""Lets the backward pass add each layer's gradient to a running sum, in place, as soon as it has it.

Plain autodiff would fill a second stack for each weight, and add the two afterwards: twice the memory, at its peak.
Here a slot for each stack rides through the layers' scan. In the forward pass nothing reads it, so it is never
allocated. In the backward pass its cotangent is the sum.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

Slots = dict[str, Float[Array, " layers *shape"]]


class Summed(NamedTuple):
    """A stacked weight. The gradient with respect to `slot` comes out as `total` plus that of `value`."""

    value: Float[Array, " layers *shape"]
    total: Float[Array, " layers *shape"]
    slot: Float[Array, " layers *shape"]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def use_layer(
    platform: str,
    dtype: np.dtype,
    value: Float[Array, "*shape"],
    slot: Float[Array, " layers *shape"],
    place: Int[Array, ""],
) -> tuple[Float[Array, "*shape"], Float[Array, " layers *shape"]]:
    """One layer's `value` as `dtype`, and the slot to pass on. Its gradient is added at `place` in the sum."""
    return _cast(platform, value, dtype), slot


def _use_layer_forward(
    platform: str, dtype: np.dtype, value: Array, slot: Array, place: Array
) -> tuple[tuple[Array, Array], Array]:
    return (_cast(platform, value, dtype), slot), place


def _use_layer_backward(
    platform: str, dtype: np.dtype, place: Array, cotangents: tuple[Array, Array]
) -> tuple[None, Array, None]:
    gradient, total = cotangents
    so_far = lax.dynamic_index_in_dim(total, place, keepdims=False, allow_negative_indices=False)
    added = so_far + gradient.astype(total.dtype)
    return None, lax.dynamic_update_index_in_dim(total, added, place, 0, allow_negative_indices=False), None


use_layer.defvjp(_use_layer_forward, _use_layer_backward)


@jax.custom_vjp
def close_slots(output: Array, slots: Slots, totals: Slots) -> Array:
    """Returns the scan's `output`. The backward pass starts here, with `totals` in the slots."""
    return output


close_slots.defvjp(lambda output, slots, totals: (output, totals), lambda totals, d_output: (d_output, totals, None))


def _cast(platform: str, value: Array, dtype: np.dtype) -> Array:
    """Casts one layer's weight. Given a plain cast, XLA moves it out of the scan and holds a copy of every layer."""
    if value.dtype == dtype:
        return value
    if platform != "tpu":
        return lax.optimization_barrier(value).astype(dtype)
    # The TPU compiler narrows arrays straight through a barrier, but not through this, which rounds as the cast does.
    narrow = jnp.finfo(dtype)
    return lax.reduce_precision(value, narrow.nexp, narrow.nmant).astype(dtype)

"""How a context shard reaches the rest of its row. It holds two chunks, in `row_order`. All run inside `shard_map`."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from jaxrl.parallel.sharding import row_order


def whole_row(x: Shaped[Array, " own *rest"], shards: int) -> Shaped[Array, " all *rest"]:
    """Gathers what every shard has for its two chunks, and puts it in the row's natural order."""
    if shards == 1:
        return x
    chunks = lax.all_gather(x, "context").reshape(2 * shards, -1, *x.shape[1:])
    return jnp.concatenate([chunks[i] for i in np.argsort(row_order(2 * shards, shards))])


def own_places(count: int, shards: int) -> Int[Array, " {count}"]:
    """Where this shard's `count` entries lie in the result of `whole_row`."""
    return jnp.asarray(row_order(count * shards, shards).reshape(shards, -1))[lax.axis_index("context")]

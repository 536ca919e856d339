"""Which keys each query of a packed row sees, and so which blocks of the mask a kernel can skip.

A key is visible from its own place to its `visible_until`. A sliding window counts positions, which jump where a
response does not follow its shared prompt directly. But the keys that a query sees lie in the order of their positions,
so a window too is one place for each query: that of the oldest key in it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


class Queries(NamedTuple):
    """Where some queries lie in their row."""

    places: Int[Array, "*queries"]
    window_starts: Int[Array, "*queries"] | None = None  # the place of the oldest key that each may see


def window_starts(positions: Int[Array, " tokens"], window: int) -> Int[Array, " tokens"]:
    """For each token of a whole row, the place of the oldest of the `window` keys that it sees."""
    places = jnp.arange(len(positions), dtype=jnp.int32)
    jumps = positions != jnp.roll(positions, 1) + 1
    response_start = lax.cummax(jnp.where(jumps, places, 0))
    prompt_start = lax.cummax(jnp.where(positions == 0, places, 0))
    in_response = places - window + 1
    in_prompt = prompt_start + jnp.maximum(positions - window + 1, 0)
    return jnp.where(in_response >= response_start, in_response, in_prompt)


def is_visible(
    key: Int[Array, "#rows #columns"], visible_until: Int[Array, "#rows #columns"], queries: Queries
) -> Bool[Array, "rows columns"]:
    """The mask itself, from the keys' places. All arguments broadcast."""
    visible = (key <= queries.places) & (queries.places <= visible_until)
    return visible if queries.window_starts is None else visible & (queries.window_starts <= key)


def visible_blocks(
    queries: Queries, visible_until: Int[Array, " keys"], q_block: int, k_block: int
) -> Bool[Array, "query_blocks key_blocks"]:
    """Whether any query of a block sees any key of a block. It errs, towards true, only if a block has a gap."""
    places = queries.places.reshape(-1, q_block)
    first_query = places.min(1)[:, None]
    last_viewer = visible_until.reshape(-1, k_block).max(1)
    first_key = jnp.arange(len(last_viewer)) * k_block
    visible = (first_key <= places.max(1)[:, None]) & (first_query <= last_viewer)
    if queries.window_starts is None:
        return visible
    # Only the queries up to a block's last viewer count. The next may start a response, and look back at its prompt.
    oldest_so_far = lax.cummin(queries.window_starts.reshape(-1, q_block), axis=1)
    oldest = jnp.take_along_axis(oldest_so_far, jnp.clip(last_viewer - first_query, 0, q_block - 1), axis=1)
    return visible & (oldest < first_key + k_block)

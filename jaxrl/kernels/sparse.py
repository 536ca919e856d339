"""DeepSeek-V4's attention: one softmax over a window of tokens, some compressed entries, and a sink with no value.

One vector serves all heads as key and as value. Rows hold documents end to end, in contiguous context shards. Queries
go a tile at a time and gather only the keys that they see; the backward pass gathers them again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.entries import QUERIES_PER_TILE, visible_entries, whole_row, with_halo
from jaxrl.parallel.sharding import Layout, spec

NAME = "window and top-k, in XLA"

# Some keys, which the queries share or have each their own, and whether each query sees each.
KeyGroup = tuple[Float[Array, "_ dim"] | Float[Array, "queries _ dim"], Bool[Array, "#queries _"]]

# The same for every tile of queries, with indices into one array of keys in place of the keys themselves.
_IndexedGroups = list[tuple[Int[Array, "tiles ..."], Bool[Array, "tiles tile _"]]]
_TiledQueries = Float[Array, "tiles tile heads dim"]


def attend_groups(
    q: Float[Array, "queries heads dim"], sinks: Float[Array, " heads"], groups: Sequence[KeyGroup]
) -> Float[Array, "queries heads dim"]:
    """Attention with one softmax over the keys of all `groups` and each head's sink. It holds every score at once."""

    def dot(subscripts: str, x: Array, keys: Array) -> Array:
        subscripts = subscripts.format(keys="kd" if keys.ndim == 2 else "qkd")
        return jnp.einsum(subscripts, x.astype(keys.dtype), keys, preferred_element_type=jnp.float32)

    scale = q.shape[-1] ** -0.5
    scores = [jnp.where(seen[:, None], dot("qhd,{keys}->qhk", q, keys) * scale, MASKED) for keys, seen in groups]
    highest = lax.stop_gradient(jnp.maximum(jnp.stack([part.max(-1) for part in scores]).max(0), sinks))
    weights = [jnp.exp(part - highest[..., None]) for part in scores]
    total = jnp.exp(sinks - highest) + sum(part.sum(-1) for part in weights)
    out = sum(dot("qhk,{keys}->qhd", part, keys) for part, (keys, _) in zip(weights, groups, strict=True))
    return (out / total[..., None]).astype(q.dtype)


class Entries(NamedTuple):
    """Compressed keys, with one place for each `ratio` tokens."""

    keys: Float[Array, "*pages places dim"]  # of packed rows, or in the pages of the sampler's cache
    ratio: int
    chosen: Int[Array, "tokens top_k"] | None = None  # places, or -1; without it a query takes all that it may see


def sparse_attention(
    q: Float[Array, "tokens heads dim"],
    sinks: Float[Array, " heads"],
    kv: Float[Array, "tokens dim"],
    positions: Int[Array, " tokens"],
    window: int,
    entries: Entries | None,
    layout: Layout,
) -> Float[Array, "tokens heads dim"]:
    """Attention over packed rows. A query sees the last `window` tokens of its document, and its `entries`."""
    compressed, ratio, chosen = entries or (None, 0, None)

    def local(
        q: Array, sinks: Array, kv: Array, positions: Array, compressed: Array | None, chosen: Array | None
    ) -> Array:
        tile_size = math.gcd(len(q), QUERIES_PER_TILE[layout.platform])

        def tiled(x: Shaped[Array, " tokens *rest"]) -> Shaped[Array, "tiles tile *rest"]:
            return x.reshape(-1, tile_size, *x.shape[1:])

        keys = with_halo(kv, window)
        span = jnp.arange(window + tile_size)  # a tile's own keys, after the `window` that precede it
        distance = window + jnp.arange(tile_size)[:, None] - span
        in_window = (distance >= 0) & (distance < window) & (distance <= tiled(positions)[..., None])
        groups = [(jnp.arange(0, len(q), tile_size)[:, None] + span, in_window)]
        if compressed is not None:
            compressed = whole_row(compressed)
            if chosen is None:
                first, end = (tiled(x)[..., None] for x in visible_entries(positions, ratio))
                places = jnp.broadcast_to(jnp.arange(len(compressed)), (len(first), len(compressed)))
                groups.append((len(keys) + places, (first <= places[:, None]) & (places[:, None] < end)))
            else:
                groups.append((len(keys) + tiled(chosen), tiled(chosen) >= 0))
            keys = jnp.concatenate([keys, compressed])
        return _attend(tiled(q), sinks, keys, groups).reshape(q.shape)

    heads = spec("tokens", "heads", None)
    tokens = spec("tokens")
    run = layout.per_device(local, (heads, spec("heads"), tokens, tokens, tokens, tokens), heads)
    return run(q, sinks, kv, positions, compressed, chosen)


def _gather(keys: Float[Array, "keys dim"], indices: Int[Array, "*shape"]) -> Float[Array, "*shape dim"]:
    return keys.at[indices].get(mode="promise_in_bounds")


@jax.custom_vjp
def _attend(
    q: _TiledQueries, sinks: Float[Array, " heads"], keys: Float[Array, "keys dim"], groups: _IndexedGroups
) -> _TiledQueries:
    def attend_tile(inputs: tuple[Array, list[tuple[Array, Array]]]) -> Array:
        q, groups = inputs
        return attend_groups(q, sinks, [(_gather(keys, indices), seen) for indices, seen in groups])

    return lax.map(attend_tile, (q, groups))


def _backward(
    residuals: tuple[_TiledQueries, Array, Array, _IndexedGroups], d_out: _TiledQueries
) -> tuple[_TiledQueries, Array, Array, None]:
    q, sinks, keys, groups = residuals

    def add_tile(
        sums: tuple[Array, Array], inputs: tuple[Array, Array, list[tuple[Array, Array]]]
    ) -> tuple[tuple[Array, Array], Array]:
        d_sinks, d_keys = sums
        q, d_out, groups = inputs
        indices, seen = zip(*groups, strict=True)

        def forward(q: Array, sinks: Array, gathered: list[Array]) -> Array:
            return attend_groups(q, sinks, list(zip(gathered, seen, strict=True)))

        _, pull_back = jax.vjp(forward, q, sinks, [_gather(keys, part) for part in indices])
        d_q, d_tile_sinks, d_gathered = pull_back(d_out)
        for part, d_part in zip(indices, d_gathered, strict=True):
            # In float32: thousands of queries may add to one entry.
            d_keys = d_keys.at[part].add(d_part.astype(jnp.float32), mode="promise_in_bounds")
        return (d_sinks + d_tile_sinks, d_keys), d_q

    zeros = (jnp.zeros_like(sinks), jnp.zeros(keys.shape, jnp.float32))
    (d_sinks, d_keys), d_q = lax.scan(add_tile, zeros, (q, d_out, groups))
    return d_q, d_sinks, d_keys.astype(keys.dtype), None


_attend.defvjp(lambda *inputs: (_attend(*inputs), inputs), _backward)

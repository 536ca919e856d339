"""Where DeepSeek-V4's compressed entries lie in a packed row, and which of them each query picks.

A document's tokens form blocks of `ratio`, counted from its own start, and each whole block gives one entry. Blocks
never overlap, so any `ratio` consecutive tokens of a row hold at most one block's end. The entry of a block that ends
at token t therefore lies at place t // ratio, a document's entries are adjacent, and documents need no alignment.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Shaped

from jaxrl.parallel.sharding import Layout, round_up, spec

QUERIES_PER_TILE = {"cpu": 32, "gpu": 256, "tpu": 128}
_KEYS_PER_TILE = {"cpu": 32, "gpu": 2048, "tpu": 1024}


def with_halo(x: Shaped[Array, " tokens *rest"], count: int) -> Shaped[Array, " tokens+{count} *rest"]:
    """Prepends to a context shard's tokens the `count` that precede them in the row, or zeros before the row's start.

    Runs inside `shard_map`.
    """
    shards = lax.axis_size("context")
    parts = [x]
    for distance in range(1, math.ceil(count / len(x)) + 1):
        still_missing = count - (distance - 1) * len(x)
        tail = x[-still_missing:]
        pairs = [(i, i + distance) for i in range(shards - distance)]
        parts.insert(0, lax.ppermute(tail, "context", pairs) if pairs else jnp.zeros_like(tail))
    return jnp.concatenate(parts)


def whole_row(x: Shaped[Array, " shard_places *rest"]) -> Shaped[Array, " row_places *rest"]:
    """Gathers a row from its context shards. Runs inside `shard_map`."""
    return x if lax.axis_size("context") == 1 else lax.all_gather(x, "context", tiled=True)


def visible_entries(
    positions: Int[Array, " tokens"], ratio: int
) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """For each token of a context shard, the first place that it may see and the place after the last."""
    document_start = lax.axis_index("context") * len(positions) + jnp.arange(len(positions)) - positions
    first = (document_start + ratio - 1) // ratio
    return first, first + (positions + 1) // ratio


def gather_blocks(
    x: Shaped[Array, " tokens *rest"], positions: Int[Array, " tokens"], ratio: int, span: int, layout: Layout
) -> tuple[Shaped[Array, " places {span} *rest"], Int[Array, " places"]]:
    """For each place, the `span` tokens up to its block's end, and the position where the block starts.

    A place where no block ends gets arbitrary tokens. No query sees it.
    """

    def local(x: Array, positions: Array) -> tuple[Array, Array]:
        ends = jnp.arange(0, len(x), ratio) + ((positions + 1) % ratio == 0).reshape(-1, ratio).argmax(1)
        return with_halo(x, span - 1)[ends[:, None] + jnp.arange(span)], positions[ends] + 1 - ratio

    return layout.per_device(local, spec("tokens"), spec("tokens"))(x, positions)


def index_scores(
    q: Float[Array, "queries heads dim"],
    weights: Float[Array, "queries heads"],
    keys: Float[Array, "keys dim"] | Float[Array, "queries keys dim"],
) -> Float[Array, "queries keys"]:
    """The indexer's scores, sum_h weights[h] relu(q[h] . key). Only their order matters.

    The queries may share their keys, or have their own.
    """
    subscripts = "qhd,kd->qhk" if keys.ndim == 2 else "qhd,qkd->qhk"
    products = jnp.einsum(subscripts, q, keys, preferred_element_type=jnp.float32)
    return (jax.nn.relu(products) * weights[..., None]).sum(1)


def best_places(
    scores: Float[Array, "queries keys"], places: Int[Array, "queries keys"], count: int
) -> tuple[Float[Array, "queries best"], Int[Array, "queries best"]]:
    """The `count` highest scores and their places. Places of -1 come last, and of equal scores the earlier wins."""
    costs, places = lax.sort((jnp.where(places >= 0, -scores, jnp.inf), places), num_keys=1, is_stable=True)
    return -costs[:, :count], places[:, :count]


def select_entries(
    q: Float[Array, "tokens heads dim"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "places dim"],
    positions: Int[Array, " tokens"],
    ratio: int,
    top_k: int,
    layout: Layout,
) -> Int[Array, "tokens top_k"]:
    """The places of the visible entries with each query's highest `index_scores`, padded with -1.

    A tile of queries keeps its best so far, and visits only the keys of its own documents.
    """

    def local(q: Array, weights: Array, keys: Array, positions: Array) -> Array:
        keys = whole_row(keys)
        tile_queries = math.gcd(len(q), QUERIES_PER_TILE[layout.platform])
        tile_keys = min(_KEYS_PER_TILE[layout.platform], len(keys))
        count = min(top_k, len(keys))
        padding = round_up(len(keys), tile_keys) - len(keys)
        key_tiles = jnp.pad(keys, ((0, padding), (0, 0))).reshape(-1, tile_keys, keys.shape[1])

        def query_tile(inputs: list[Array]) -> Array:
            q, weights, first, end = inputs

            def key_tile(j: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                kept_scores, kept_places = best
                places = j * tile_keys + jnp.arange(tile_keys)
                places = jnp.where((first[:, None] <= places) & (places < end[:, None]), places, -1)
                scores = jnp.concatenate([kept_scores, index_scores(q, weights, key_tiles[j])], axis=1)
                return best_places(scores, jnp.concatenate([kept_places, places], axis=1), count)

            none_yet = (jnp.zeros((tile_queries, count), jnp.float32), jnp.full((tile_queries, count), -1))
            first_tile = first.min() // tile_keys
            end_tile = (end.max() + tile_keys - 1) // tile_keys
            _, places = lax.fori_loop(first_tile, end_tile, key_tile, none_yet)
            return places

        inputs = (q, weights, *visible_entries(positions, ratio))
        return lax.map(query_tile, [x.reshape(-1, tile_queries, *x.shape[1:]) for x in inputs]).reshape(len(q), count)

    run = layout.per_device(local, spec("tokens"), spec("tokens"))
    return checkpoint_name(run(q, weights, keys, positions), "attention")

"""Attention of one new token per slot over a KV cache."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.kernels.blockwise import MASKED, Softmax, extend_softmax, start_softmax
from jaxrl.parallel.sharding import Layout, round_up, spec

# Keys and values of one layer, each [slots, kv_heads, length, head_dim].
LayerCache = tuple[jax.Array, jax.Array]
CACHE_AXES = ("tokens", "heads", None, None)

_BLOCK = {"cpu": 32, "gpu": 2048, "tpu": 1024}


def cache_length(tokens: int, layout: Layout) -> int:
    return round_up(tokens, min(_BLOCK[layout.platform], round_up(tokens, 64)))


def cached_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: LayerCache, positions: jax.Array, layout: Layout
) -> tuple[jax.Array, LayerCache]:
    """Writes each slot's key and value at its position, then attends up to there.

    The cache is read only as far as the device's longest sequence.
    """

    def local(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: LayerCache, positions: jax.Array
    ) -> tuple[jax.Array, LayerCache]:
        slots, kv_heads, length, head_dim = cache[0].shape
        block = min(_BLOCK[layout.platform], length)
        where = (jnp.arange(slots)[:, None], jnp.arange(kv_heads), positions[:, None])
        keys, values = (old.at[where].set(new, unique_indices=True) for old, new in zip(cache, (k, v), strict=True))
        grouped = q.reshape(slots, kv_heads, -1, head_dim)

        def key_block(j: jax.Array | int, state: Softmax) -> Softmax:
            k, v = (lax.dynamic_slice_in_dim(x, j * block, block, axis=2) for x in (keys, values))
            scores = jnp.einsum("shgd,shkd->shgk", grouped, k, preferred_element_type=jnp.float32) * head_dim**-0.5
            visible = j * block + jnp.arange(block) <= positions[:, None, None, None]
            return extend_softmax(state, jnp.where(visible, scores, MASKED), v)

        blocks = 1 if block == length else positions.max() // block + 1
        _, total, out = lax.fori_loop(0, blocks, key_block, start_softmax(grouped.shape))
        return (out / total[..., None]).astype(q.dtype).reshape(q.shape), (keys, values)

    heads, stored = spec("tokens", "heads", None), (spec(*CACHE_AXES),) * 2
    return layout.per_device(local, (heads, heads, heads, stored, spec("tokens")), (heads, stored))(
        q, k, v, cache, positions
    )

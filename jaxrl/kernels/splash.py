"""Attention on TPU: JAX's splash kernel, with block tables that are computed on the device from the row's mask."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.kernels.mask import Queries, is_visible, visible_blocks
from jaxrl.kernels.splash_mask import LANES, splash
from jaxrl.parallel.sharding import Layout

# A row is padded to whole blocks, since a smaller block that divides it could overflow a core's 1 MiB of scalar memory.
# For 128k queries and keys, a kernel's two tables take 32 KiB there. With blocks of 128 they would take 3 MiB.
BLOCK = 1024
_WIDEST_FOR_BLOCK = 384  # a key and a value together; wider ones get half a block, to fit in vector memory


def splash_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    visible_until: Int[Array, " keys"],
    queries: Queries,
    scale: float,
    window: int | None,
    layout: Layout,
) -> Float[Array, "queries heads value_dim"]:
    """Attention of one context shard's queries over the keys of the whole row. `queries` has the `window` in it."""
    count = len(q)
    largest = BLOCK if k.shape[2] + v.shape[2] <= _WIDEST_FOR_BLOCK else BLOCK // 2
    block = min(largest, 2 ** (count.bit_length() - 1))
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    q, k, v = (_pad(x, block, 0).swapaxes(0, 1) for x in (q, k, v))
    # An added query sees what the last one does, so its softmax is not empty. An added key is seen by none.
    queries = jax.tree.map(lambda x: _pad(x, block, x[-1]), queries)
    visible_until = _pad(visible_until, block, -1)

    visible = _blocks_with_a_visible_pair(queries, visible_until, block)
    key_blocks, visits_keys = _schedule(visible)
    query_blocks, visits_queries = _schedule(visible.T)
    # Even an idle step takes time. Those of the keys' gradient must stay: any number of responses may see a prompt.
    steps = _most_key_blocks(window, block, layout) if window else visible.shape[1]
    by_query_block = _mask_info(key_blocks[:, -steps:], visits_keys[:, -steps:], queries)
    by_key_block = _mask_info(query_blocks.T, visits_queries.T, queries)
    kernel = splash.SplashAttentionKernel(
        fwd_mask_info=by_query_block,
        dq_mask_info=by_query_block,
        dkv_mask_info=by_key_block,
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_kv_compute=min(block, 512),
            block_q_dkv=block,
            block_kv_dkv=block,
            block_kv_dkv_compute=min(block, 512),
            block_q_dq=block,
            block_kv_dq=block,
        ),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name="attention",
        mask_function=is_visible,
        interpret=layout.interpret,
    )
    segment_ids = splash.SegmentIds(q=queries.places, kv=visible_until)
    # The kernel gives the sinks' gradient in the queries' type.
    out = kernel(q, k, v, segment_ids=segment_ids, sinks=None if sinks is None else sinks.astype(q.dtype))
    return out.swapaxes(0, 1)[:count]


def _most_key_blocks(window: int, block: int, layout: Layout) -> int:
    """The most that a block of queries can see: itself, a window before it, and a window at the end of a prompt."""
    in_window = -(-window // block) + 1
    chunks = 2 if layout.context > 1 else 1
    return chunks * (1 + 2 * in_window)


def _pad(x: Shaped[Array, " tokens *rest"], block: int, value: Int[Array, ""] | int) -> Shaped[Array, " padded *rest"]:
    """Adds `value`s up to a whole number of blocks."""
    return jnp.pad(x, [(0, -len(x) % block)] + [(0, 0)] * (x.ndim - 1), constant_values=value)


def _blocks_with_a_visible_pair(
    queries: Queries, visible_until: Int[Array, " keys"], block: int
) -> Bool[Array, "query_blocks key_blocks"]:
    """A block may span both chunks of a context shard, and must not count the keys between them. Its tiles never do."""
    tiles = block // LANES
    visible = visible_blocks(queries, visible_until, LANES, LANES)
    return visible.reshape(len(queries.places) // block, tiles, -1, tiles).any((1, 3))


def _schedule(visible: Bool[Array, "outer inner"]) -> tuple[Int[Array, "outer inner"], Bool[Array, "outer inner"]]:
    """For each step of the kernel's inner loop, the block that it holds and whether it computes on it.

    The kernel fetches a step ahead, and only when the block changes. So the idle steps come first and hold the first
    visible block: they add no fetch, and the last step's arithmetic hides the first fetch of the next loop.
    """
    count = visible.shape[1]
    blocks = jnp.sort(jnp.where(visible, jnp.arange(count), -1), axis=1)
    computes = blocks >= 0
    blocks = jnp.where(computes, blocks, visible.argmax(1, keepdims=True))
    return blocks.astype(np.min_scalar_type(-count)), computes


def _mask_info(
    blocks: Int[Array, "query_steps key_steps"], computes: Bool[Array, "query_steps key_steps"], queries: Queries
) -> MaskInfo:
    """A schedule as the kernel takes it. All heads share it."""
    return MaskInfo(
        data_next=blocks[None],
        block_mask=computes[None].astype(jnp.int8),
        mask_next=None,
        partial_mask_blocks=None,
        q_sequence=queries.window_starts,  # type: ignore[arg-type]  # the kernel takes a traced array too
    )

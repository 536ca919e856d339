"""Attention on TPU: JAX's splash kernel, with a causal mask over the row and segment ids within it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Float, Int

from jaxrl.parallel.sharding import Layout, row_order

_BLOCK = 1024


def splash_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads dim"],
    visible_until: Int[Array, " keys"],
    places: Int[Array, " queries"],
    layout: Layout,
) -> Float[Array, "queries heads dim"]:
    """Attention of one context shard's queries, which lie at `places` in their row, over the keys of the whole row.

    No prompt may be shared. The tokens of a sequence then have the same `visible_until`, which is their segment id.
    """
    row_kernel = _row_kernel(len(k), q.shape[1], layout.context, layout.interpret)
    shard = lax.axis_index("context")

    def for_this_shard(info: MaskInfo | None) -> MaskInfo:
        assert info is not None
        fields = info._asdict()
        fields["q_sequence"] = places
        # The kernel's tables cover the whole row: [heads, query blocks, key blocks].
        for name in ("data_next", "mask_next", "block_mask"):
            table = fields[name]
            if table is not None:
                blocks = table.shape[1] // layout.context
                fields[name] = lax.dynamic_slice_in_dim(table, shard * blocks, blocks, axis=1)
        return MaskInfo(**fields)

    kernel = SplashAttentionKernel(
        for_this_shard(row_kernel.fwd_mask_info),
        for_this_shard(row_kernel.dq_mask_info),
        for_this_shard(row_kernel.dkv_mask_info),
        **row_kernel.kwargs,
    )
    segments = splash.SegmentIds(q=visible_until[places], kv=visible_until)
    q = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    out = kernel(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), segment_ids=segments)
    assert not isinstance(out, tuple)  # as it would be with residuals
    return out.swapaxes(0, 1)


@functools.cache
def _row_kernel(row_length: int, heads: int, context: int, interpret: bool) -> SplashAttentionKernel:
    """The kernel for a whole row, whose queries are in `row_order`."""
    mask = splash.CausalMask((row_length, row_length))
    mask.q_sequence = row_order(row_length, context).astype(np.int32)
    block = math.gcd(row_length if context == 1 else row_length // (2 * context), _BLOCK)
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=min(block, 512),
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=min(block, 512),
        block_q_dq=block,
        block_kv_dq=block,
    )
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=sizes,
            head_shards=1,
            q_seq_shards=context,
            residual_checkpoint_name="attention",
            interpret=interpret,
        )
        return jax.tree.map(np.asarray, kernel)

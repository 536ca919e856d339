"""Attention on TPU: JAX's splash kernel, with a causal mask over the row and segment ids within it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel

from jaxrl.parallel.sharding import Layout, row_order

_BLOCK = 1024


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, places: jax.Array, layout: Layout
) -> jax.Array:
    """Needs plain packing, where the tokens of a sequence share their `visible_until`, which is then its id."""
    kernel = _kernel(len(k), q.shape[1], layout.context, layout.interpret)
    shard = lax.axis_index("context")

    def own_part(info: Any) -> Any:
        # The kernel's tables cover the whole row: [heads, query blocks, key blocks].
        tables = {name: getattr(info, name) for name in ("data_next", "mask_next", "block_mask")}
        parts = {
            name: lax.dynamic_slice_in_dim(table, shard * (size := table.shape[1] // layout.context), size, axis=1)
            for name, table in tables.items()
            if table is not None
        }
        return info._replace(q_sequence=places, **parts)

    infos = (own_part(info) for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info))
    kernel = SplashAttentionKernel(*infos, **kernel.kwargs)
    segments = splash.SegmentIds(q=visible_until[places], kv=visible_until)
    q = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    out: Any = kernel(q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), segment_ids=segments)
    return out.swapaxes(0, 1)


@functools.cache
def _kernel(row_length: int, heads: int, context: int, interpret: bool) -> SplashAttentionKernel:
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

"""JAX's splash kernel, with the step that masks a block's scores replaced by one that reads `visible_until`.

None of the kernel's own masks can share a prompt. Segment ids are compared only for equality; a mask function gets one
integer for each query and none for a key; and stored mask blocks are several times the size of the keys that they mask.
But the kernel does bring each block its segment ids. Here those of the queries are their places in the row, and those
of the keys are `visible_until`. It also brings a second integer for each query, which here is the start of its window.
"""

import importlib.util
from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel
from jaxtyping import Array, Float, Int

from jaxrl.kernels.mask import Queries

LANES = 128  # the width of a TPU's vector registers


def _mask_scores(
    scores: Float[Array, "rows columns"],
    mask_value: float,
    _is_whole_block_visible: bool,
    _stored_mask: None,
    window_starts_ref: Ref | None,
    places_ref: Ref,
    visible_until_ref: Ref,
    *,
    attn_logits_soft_cap: None,
    k_slice: pl.Slice,
    k_offset: Int[Array, ""],
    bq: int,
    k_in_lanes: bool = True,
    mask_function: Callable[[Array, Array, Queries], Array],
) -> Float[Array, "rows columns"]:
    """Takes the arguments of JAX's `_apply_mask_and_soft_cap`. The keys' gradient has its scores transposed.

    The ids that go with the scores' rows come as [rows, LANES], and those of the columns as [8, columns].
    `mask_function` is `is_visible`. JAX's own masking step cannot call that, and so fails if it is ever reached.
    """
    repeats = (1, scores.shape[1] // LANES)

    def by_query(ref: Ref) -> Array:
        return jnp.tile(ref[...], repeats) if k_in_lanes else ref[:1, :]

    queries = Queries(by_query(places_ref), None if window_starts_ref is None else by_query(window_starts_ref))
    visible_until = visible_until_ref[:1, k_slice] if k_in_lanes else jnp.tile(visible_until_ref[k_slice, :], repeats)
    keys = k_offset + lax.broadcasted_iota(jnp.int32, scores.shape, 1 if k_in_lanes else 0)
    return jnp.where(mask_function(keys, visible_until, queries), scores, mask_value)


def _load_kernel() -> ModuleType:
    """Loads JAX's module a second time, so that other users of splash in this process keep the original."""
    spec = splash_attention_kernel.__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["_apply_mask_and_soft_cap"] = _mask_scores
    return module


splash = _load_kernel()

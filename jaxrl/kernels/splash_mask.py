"""JAX's splash kernel, with the step that masks a block's scores replaced by one that reads `visible_until`.

None of the kernel's own masks can share a prompt. Segment ids are compared only for equality; a mask function gets one
integer for each query and none for a key; and stored mask blocks are several times the size of the keys that they mask.
But the kernel does bring each block its segment ids. Here those of the queries are their places in the row, and those
of the keys are `visible_until`.
"""

import importlib.util
from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel
from jaxtyping import Array, Bool, Float, Int

LANES = 128  # the width of a TPU's vector registers


def is_visible(
    key: Int[Array, "#rows #columns"], query: Int[Array, "#rows #columns"], visible_until: Int[Array, "#rows #columns"]
) -> Bool[Array, "rows columns"]:
    """The kernel's `mask_function`. JAX's own masking step cannot call it, and so fails if it is ever reached."""
    return (key <= query) & (query <= visible_until)


def _mask_scores(
    scores: Float[Array, "rows columns"],
    mask_value: float,
    _is_whole_block_visible: bool,
    _stored_mask: None,
    _query_numbers: None,
    places_ref: Ref,
    visible_until_ref: Ref,
    *,
    attn_logits_soft_cap: None,
    k_slice: pl.Slice,
    k_offset: Int[Array, ""],
    bq: int,
    k_in_lanes: bool = True,
    mask_function: Callable[[Array, Array, Array], Array],
) -> Float[Array, "rows columns"]:
    """Takes the arguments of JAX's `_apply_mask_and_soft_cap`. The keys' gradient has its scores transposed.

    The ids that go with the scores' rows come as [rows, LANES], and those of the columns as [8, columns].
    """
    repeats = (1, scores.shape[1] // LANES)
    if k_in_lanes:
        places = jnp.tile(places_ref[...], repeats)
        visible_until = visible_until_ref[:1, k_slice]
    else:
        places = places_ref[:1, :]
        visible_until = jnp.tile(visible_until_ref[k_slice, :], repeats)
    keys = k_offset + lax.broadcasted_iota(jnp.int32, scores.shape, 1 if k_in_lanes else 0)
    return jnp.where(mask_function(keys, places, visible_until), scores, mask_value)


def _load_kernel() -> ModuleType:
    """Loads JAX's module a second time, so that other users of splash in this process keep the original."""
    spec = splash_attention_kernel.__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["_apply_mask_and_soft_cap"] = _mask_scores
    return module


splash = _load_kernel()

"""Grouped matmul: the first `sizes[0]` rows meet `weights[0]`, the next `sizes[1]` meet `weights[1]`, and so on.

Rows are [rows, in] and weights [groups, out, in]. Rows past the last group give 0.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.experimental.pallas.ops.tpu import megablox

from jaxrl.kernels.flash import tile_dot
from jaxrl.parallel.sharding import Layout, round_up

KERNEL_NAMES = {"cpu": "tiled", "gpu": "grouped (Pallas on Triton)", "tpu": "megablox"}


def reference_grouped_matmul(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(rows)), side="right")
    return jnp.einsum("rg,ri,goi->ro", jax.nn.one_hot(group, len(sizes), dtype=rows.dtype), rows, weights)


def grouped_matmul(rows: jax.Array, weights: jax.Array, sizes: jax.Array, layout: Layout) -> jax.Array:
    """Runs on one device's arrays, inside `shard_map`."""
    if layout.platform == "cpu":
        return _tiled(rows, weights, sizes)
    # The fused kernels leave rows past the last group unwritten, in the result and in the gradient.
    used = (jnp.arange(len(rows)) < sizes.sum())[:, None]
    kernel = _megablox if layout.platform == "tpu" else _triton
    return jnp.where(used, kernel(jnp.where(used, rows, 0), weights, sizes.astype(jnp.int32), layout.interpret), 0)


def _tiles(sizes: jax.Array, rows: int, height: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cuts each group into tiles of `height` rows. Returns each tile's group, first row and its group's end."""
    counts = (sizes + height - 1) // height
    tile = jnp.arange(min(rows, (rows + len(sizes) * (height - 1)) // height))
    group = jnp.minimum((tile[:, None] >= jnp.cumsum(counts)).sum(1), len(sizes) - 1)
    end = jnp.cumsum(sizes)[group]
    return group, end - sizes[group] + (tile - (jnp.cumsum(counts) - counts)[group]) * height, end


def _tiled(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """One batched matmul over tiles, small enough that padding adds at most a quarter. (`ragged_dot` is dense here.)"""
    height = max(1, len(rows) // (4 * len(sizes)))
    group, first, end = _tiles(sizes, len(rows), height)
    index = first[:, None] + jnp.arange(height)
    index = jnp.where(index < end[:, None], index, len(rows))
    products = jnp.einsum("tri,toi->tro", rows.at[index].get(mode="fill", fill_value=0), weights[group])
    return jnp.zeros((len(rows), weights.shape[1]), rows.dtype).at[index].add(products, mode="drop")


def _megablox(rows: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool) -> jax.Array:
    height = min(512, round_up(len(rows), 128))
    padded = jnp.pad(rows, ((0, round_up(len(rows), height) - len(rows)), (0, 0)))

    def tiling(_: int, *widths: int) -> tuple[int, ...]:
        most = 2048 // rows.dtype.itemsize
        return height, *(next((t for t in range(most, 0, -128) if width % t == 0), 128) for width in widths)

    return megablox.gmm(padded, weights, sizes, rows.dtype, tiling, None, None, True, interpret)[: len(rows)]


def _triton_tile(rows: jax.Array, sizes: jax.Array) -> int:
    """Decoding has a few rows for each expert, training has many."""
    return min(256 // rows.dtype.itemsize, max(16, pl.next_power_of_2(len(rows) // len(sizes))))


def _load_rows(ref: Any, first: jax.Array, end: jax.Array, height: int, columns: Any) -> jax.Array:
    mask = (first + jnp.arange(height) < end)[:, None]
    return triton.load(ref.at[pl.ds(first, height), columns], mask=mask, other=0)


def _triton_product(
    rows: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool, *, transposed: bool
) -> jax.Array:
    inner, outer = weights.shape[1:] if transposed else weights.shape[:0:-1]
    height, depth, width = _triton_tile(rows, sizes), math.gcd(inner, 64), math.gcd(outer, 128)
    tiles = _tiles(sizes, len(rows), height)

    def kernel(rows_ref: Any, weights_ref: Any, group_ref: Any, first_ref: Any, end_ref: Any, out_ref: Any) -> None:
        tile, columns = pl.program_id(1), pl.ds(pl.program_id(0) * width, width)
        group, first, end = group_ref[tile], first_ref[tile], end_ref[tile]

        def add_slab(i: jax.Array, total: jax.Array) -> jax.Array:
            slab = pl.ds(i * depth, depth)
            x = _load_rows(rows_ref, first, end, height, slab)
            if transposed:
                return total + tile_dot(x, weights_ref[group, slab, columns])
            return total + tile_dot(x, weights_ref[group, columns, slab], (1, 1))

        @pl.when(first < end)
        def _() -> None:
            total = lax.fori_loop(0, inner // depth, add_slab, jnp.zeros((height, width), jnp.float32))
            mask = (first + jnp.arange(height) < end)[:, None]
            triton.store(out_ref.at[pl.ds(first, height), columns], total.astype(out_ref.dtype), mask=mask)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows), outer), rows.dtype),
        grid=(outer // width, len(tiles[0])),
        compiler_params=triton.CompilerParams(num_warps=8 if height > 64 else 4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(rows, weights, *tiles)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _triton(rows: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool) -> jax.Array:
    return _triton_product(rows, weights, sizes, interpret, transposed=False)


def _triton_backward(interpret: bool, saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    rows, weights, sizes = saved
    groups, outer, inner = weights.shape
    height, tall, wide = min(64, _triton_tile(rows, sizes)), math.gcd(outer, 128), math.gcd(inner, 128)

    def kernel(d_out_ref: Any, rows_ref: Any, sizes_ref: Any, ends_ref: Any, d_weights_ref: Any) -> None:
        size, end = sizes_ref[pl.program_id(2)], ends_ref[pl.program_id(2)]
        outs, ins = pl.ds(pl.program_id(1) * tall, tall), pl.ds(pl.program_id(0) * wide, wide)

        def add_tile(i: jax.Array, total: jax.Array) -> jax.Array:
            first = end - size + i * height
            return total + tile_dot(
                _load_rows(d_out_ref, first, end, height, outs).T, _load_rows(rows_ref, first, end, height, ins)
            )

        total = lax.fori_loop(0, lax.div(size + height - 1, height), add_tile, jnp.zeros((tall, wide), jnp.float32))
        d_weights_ref[...] = total.astype(d_weights_ref.dtype)

    d_weights = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(weights.shape, weights.dtype),
        grid=(inner // wide, outer // tall, groups),
        out_specs=pl.BlockSpec((None, tall, wide), lambda i, o, g: (g, o, i)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=3),
        interpret=interpret,
        name="grouped_weight_gradient",
    )(d_out, rows, sizes, jnp.cumsum(sizes))
    return _triton_product(d_out, weights, sizes, interpret, transposed=True), d_weights, None


_triton.defvjp(
    lambda rows, weights, sizes, interpret: (_triton(rows, weights, sizes, interpret), (rows, weights, sizes)),
    _triton_backward,
)

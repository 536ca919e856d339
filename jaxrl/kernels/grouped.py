"""Grouped matmul: the first `sizes[0]` rows are multiplied by `weights[0]`, the next `sizes[1]` by `weights[1]`, ...

Rows past the last group give 0.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jaxtyping import Array, Float, Int

from jaxrl.kernels.gpu_libraries import uses_tokamax
from jaxrl.parallel.sharding import Layout, round_up

KERNEL_NAMES = {"cpu": "tiled", "gpu": "grouped", "tpu": "megablox"}

_Rows = Float[Array, "rows inputs"]
_Weights = Float[Array, "groups outputs inputs"]
_Sizes = Int[Array, " groups"]
_Products = Float[Array, "rows outputs"]


def reference_grouped_matmul(rows: _Rows, weights: _Weights, sizes: _Sizes) -> _Products:
    """`grouped_matmul` as one dense product. The kernels are tested against it."""
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(rows)), side="right")
    return jnp.einsum("rg,ri,goi->ro", jax.nn.one_hot(group, len(sizes), dtype=rows.dtype), rows, weights)


def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    weights: Float[Array, "groups outputs inputs"],
    sizes: Int[Array, " groups"],
    layout: Layout,
    bias: Float[Array, "groups outputs"] | None = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies each row by the transpose of its group's weights. Runs on one device's arrays, inside `shard_map`."""
    products = _multiply(rows, weights, sizes, layout)
    if bias is None:
        return products
    # As a product, because the gradient of a gather would be a scatter.
    ends = jnp.cumsum(sizes)
    row = jnp.arange(len(rows))[:, None]
    in_group = ((ends - sizes <= row) & (row < ends)).astype(layout.stack_dtype)
    return products + jnp.matmul(in_group, bias.astype(in_group.dtype)).astype(products.dtype)


def _multiply(rows: _Rows, weights: _Weights, sizes: _Sizes, layout: Layout) -> _Products:
    kernel: Callable[[Array, Array, Array], Array]
    if layout.platform == "tpu":
        kernel = partial(_megablox, interpret=layout.interpret)
    elif layout.fused_on_gpu and layout.for_sampling:
        kernel = _triton
    elif uses_tokamax(layout):
        from jaxrl.kernels.gpu.ragged_dot import ragged_dot

        kernel = ragged_dot
    else:
        return _tiled(rows, weights, sizes)
    # The fused kernels leave rows past the last group unwritten, in the result and in the gradient.
    used = (jnp.arange(len(rows)) < sizes.sum())[:, None]
    return jnp.where(used, kernel(jnp.where(used, rows, 0), weights, sizes.astype(jnp.int32)), 0)


def _cut_into_tiles(
    sizes: _Sizes, rows: int, height: int
) -> tuple[Int[Array, " tiles"], Int[Array, " tiles"], Int[Array, " tiles"]]:
    """Cuts each group into tiles of `height` rows. Returns each tile's group, its first row and its group's end."""
    tile_counts = (sizes + height - 1) // height
    most_tiles = min(rows, (rows + len(sizes) * (height - 1)) // height)
    tile = jnp.arange(most_tiles)
    group = jnp.minimum((tile[:, None] >= jnp.cumsum(tile_counts)).sum(1), len(sizes) - 1)
    group_end = jnp.cumsum(sizes)[group]
    group_start = group_end - sizes[group]
    tile_in_group = tile - (jnp.cumsum(tile_counts) - tile_counts)[group]
    return group, group_start + tile_in_group * height, group_end


def _tiled(rows: _Rows, weights: _Weights, sizes: _Sizes) -> _Products:
    """One batched matmul over tiles, small enough that padding adds at most a quarter. `ragged_dot` is dense on CPU."""
    height = max(1, len(rows) // (4 * len(sizes)))
    group, first, end = _cut_into_tiles(sizes, len(rows), height)
    index = first[:, None] + jnp.arange(height)
    index = jnp.where(index < end[:, None], index, len(rows))
    products = jnp.einsum("tri,toi->tro", rows.at[index].get(mode="fill", fill_value=0), weights[group])
    return jnp.zeros((len(rows), weights.shape[1]), rows.dtype).at[index].add(products, mode="drop")


def _megablox(rows: _Rows, weights: _Weights, sizes: _Sizes, interpret: bool) -> _Products:
    height = min(512, round_up(len(rows), 128))
    padded = jnp.pad(rows, ((0, round_up(len(rows), height) - len(rows)), (0, 0)))

    def tile_width(width: int) -> int:
        """The largest multiple of 128 that divides `width` and takes at most 2048 bytes."""
        widest = 2048 // rows.dtype.itemsize
        if width % 128 and width > widest:  # None divides gpt-oss's 2,880. The kernel masks the end of its last tile.
            return round_up(math.ceil(width / math.ceil(width / widest)), 128)
        candidates = range(widest, 0, -128)
        return next((candidate for candidate in candidates if width % candidate == 0), 128)

    def tiling(_: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        return height, tile_width(inputs), tile_width(outputs)

    products = megablox.gmm(padded, weights, sizes, rows.dtype, tiling, transpose_rhs=True, interpret=interpret)
    return products[: len(rows)]


def _triton(rows: _Rows, weights: _Weights, sizes: _Sizes) -> _Products:
    from jaxrl.kernels.gpu import experts

    height = experts.tile_height(len(rows), len(sizes))
    return experts.multiply(rows, weights, _cut_into_tiles(sizes, len(rows), height), height)

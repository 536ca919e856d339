"""Grouped matmul: the first `sizes[0]` rows are multiplied by `weights[0]`, the next `sizes[1]` by `weights[1]`, ...

Rows past the last group give 0.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.experimental.pallas.ops.tpu import megablox
from jaxtyping import Array, Float, Int

from jaxrl.kernels.flash import tile_dot
from jaxrl.parallel.sharding import Layout, round_up

KERNEL_NAMES = {"cpu": "tiled", "gpu": "grouped (Pallas on Triton)", "tpu": "megablox"}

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
    if layout.platform == "cpu":
        return _tiled(rows, weights, sizes)
    # The fused kernels leave rows past the last group unwritten, in the result and in the gradient.
    used = (jnp.arange(len(rows)) < sizes.sum())[:, None]
    kernel = _megablox if layout.platform == "tpu" else _triton
    return jnp.where(used, kernel(jnp.where(used, rows, 0), weights, sizes.astype(jnp.int32), layout.interpret), 0)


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


def _triton_tile_height(rows: Float[Array, "rows _"], sizes: _Sizes) -> int:
    """Follows the mean size of a group: decoding has a few rows for each expert, and training has many."""
    return min(256 // rows.dtype.itemsize, max(16, pl.next_power_of_2(len(rows) // len(sizes))))


def _load_rows(ref: Ref, first: Int[Array, ""], end: Int[Array, ""], height: int, columns: pl.Slice | slice) -> Array:
    """`height` rows from `first` on, with zeros from `end` on."""
    mask = (first + jnp.arange(height) < end)[:, None]
    return triton.load(ref.at[pl.ds(first, height), columns], mask=mask, other=0)


def _triton_product(
    rows: Float[Array, "rows _"], weights: _Weights, sizes: _Sizes, interpret: bool, *, backward: bool
) -> Float[Array, "rows _"]:
    """rows weights^T, or with `backward` rows weights. Each program computes one tile of the result."""
    inner = rows.shape[1]
    outer = weights.shape[2] if backward else weights.shape[1]
    height = _triton_tile_height(rows, sizes)
    depth = math.gcd(inner, 64)
    width = math.gcd(outer, 128)
    groups, firsts, ends = _cut_into_tiles(sizes, len(rows), height)

    def kernel(rows_ref: Ref, weights_ref: Ref, group_ref: Ref, first_ref: Ref, end_ref: Ref, out_ref: Ref) -> None:
        tile = pl.program_id(1)
        columns = pl.ds(pl.program_id(0) * width, width)
        group, first, end = (ref[tile] for ref in (group_ref, first_ref, end_ref))

        def add_slice(i: Array, total: Array) -> Array:
            summed = pl.ds(i * depth, depth)
            x = _load_rows(rows_ref, first, end, height, summed)
            if backward:
                return total + tile_dot(x, weights_ref[group, summed, columns])
            return total + tile_dot(x, weights_ref[group, columns, summed], (1, 1))

        @pl.when(first < end)
        def _() -> None:
            total = lax.fori_loop(0, inner // depth, add_slice, jnp.zeros((height, width), jnp.float32))
            mask = (first + jnp.arange(height) < end)[:, None]
            triton.store(out_ref.at[pl.ds(first, height), columns], total.astype(out_ref.dtype), mask=mask)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows), outer), rows.dtype),
        grid=(outer // width, len(groups)),
        compiler_params=triton.CompilerParams(num_warps=8 if height > 64 else 4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(rows, weights, groups, firsts, ends)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _triton(rows: _Rows, weights: _Weights, sizes: _Sizes, interpret: bool) -> _Products:
    return _triton_product(rows, weights, sizes, interpret, backward=False)


def _triton_forward(
    rows: _Rows, weights: _Weights, sizes: _Sizes, interpret: bool
) -> tuple[_Products, tuple[_Rows, _Weights, _Sizes]]:
    return _triton(rows, weights, sizes, interpret), (rows, weights, sizes)


def _triton_backward(
    interpret: bool, residuals: tuple[_Rows, _Weights, _Sizes], d_out: _Products
) -> tuple[_Rows, _Weights, None]:
    rows, weights, sizes = residuals
    groups, outputs, inputs = weights.shape
    height = min(64, _triton_tile_height(rows, sizes))
    tile_outputs = math.gcd(outputs, 128)
    tile_inputs = math.gcd(inputs, 128)

    def kernel(d_out_ref: Ref, rows_ref: Ref, sizes_ref: Ref, ends_ref: Ref, d_weights_ref: Ref) -> None:
        """Sums one tile of a group's weight gradient over that group's rows."""
        size = sizes_ref[pl.program_id(2)]
        end = ends_ref[pl.program_id(2)]
        output_columns = pl.ds(pl.program_id(1) * tile_outputs, tile_outputs)
        input_columns = pl.ds(pl.program_id(0) * tile_inputs, tile_inputs)

        def add_rows(i: Array, total: Array) -> Array:
            first = end - size + i * height
            d_out_tile = _load_rows(d_out_ref, first, end, height, output_columns)
            return total + tile_dot(d_out_tile.T, _load_rows(rows_ref, first, end, height, input_columns))

        row_tiles = lax.div(size + height - 1, height)
        total = lax.fori_loop(0, row_tiles, add_rows, jnp.zeros((tile_outputs, tile_inputs), jnp.float32))
        d_weights_ref[...] = total.astype(d_weights_ref.dtype)

    d_weights = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(weights.shape, weights.dtype),
        grid=(inputs // tile_inputs, outputs // tile_outputs, groups),
        out_specs=pl.BlockSpec((None, tile_outputs, tile_inputs), lambda i, o, group: (group, o, i)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=3),
        interpret=interpret,
        name="grouped_weight_gradient",
    )(d_out, rows, sizes, jnp.cumsum(sizes))
    return _triton_product(d_out, weights, sizes, interpret, backward=True), d_weights, None


_triton.defvjp(_triton_forward, _triton_backward)

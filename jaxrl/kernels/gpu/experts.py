"""The sampler's grouped matmul, in Triton. Rows past the last group are left unwritten.

Decoding costs what it takes to read the weights. On Ampere and Hopper, tokamax's kernels need them transposed, and a
copy for every token would triple that. This one reads them as they are stored.
"""

import jax
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

_WIDTH = 128  # outputs in a tile
_DEPTH_BYTES = 128  # of each row, in one step of a tile's sum


def tile_height(rows: int, groups: int) -> int:
    """Follows the mean size of a group: decoding has a few rows for each expert, and prefill has many."""
    return min(64, max(16, triton.next_power_of_2(rows // groups)))


def multiply(
    rows: Float[Array, "rows inputs"],
    weights: Float[Array, "groups outputs inputs"],
    tiles: tuple[Int[Array, " tiles"], Int[Array, " tiles"], Int[Array, " tiles"]],
    height: int,
) -> Float[Array, "rows outputs"]:
    """`tiles` has each one's group, its first row and its group's end."""
    _, outputs, inputs = weights.shape
    return jax_triton.triton_call(
        rows,
        weights,
        *tiles,
        kernel=_multiply_tile,
        out_type=jax.ShapeDtypeStruct((len(rows), outputs), rows.dtype),
        grid=(len(tiles[0]), triton.cdiv(outputs, _WIDTH)),
        name="grouped_matmul",
        inputs=inputs,
        outputs=outputs,
        height=height,
        width=_WIDTH,
        depth=_DEPTH_BYTES // rows.dtype.itemsize,
    )


@triton.jit
def _multiply_tile(
    rows: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    first = tl.load(firsts + tile)
    end = tl.load(ends + tile)
    if first < end:
        row = (first + tl.arange(0, height)).to(tl.int64)[:, None]
        column = (tl.program_id(1) * width + tl.arange(0, width))[None, :]
        matrix = weights + tl.load(groups + tile).to(tl.int64) * outputs * inputs
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, inputs, depth):
            inner = start + tl.arange(0, depth)
            x = tl.load(rows + row * inputs + inner[None, :], (row < end) & (inner[None, :] < inputs), 0.0)
            w = tl.load(matrix + column * inputs + inner[:, None], (column < outputs) & (inner[:, None] < inputs), 0.0)
            total = tl.dot(x, w, total, input_precision="ieee")
        tl.store(out + row * outputs + column, total.to(out.dtype.element_ty), (row < end) & (column < outputs))

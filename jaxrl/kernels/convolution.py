"""Unpadded square convolutions, whose stride divides the sides of both the kernel and the image.

`convolve` is XLA's own. On CPU it runs at a third of a matmul's speed, and its gradient slower still, so there
`convolve_image` takes its place. Each stride x stride cell of the image becomes one pixel, and each such cell of the
kernel one tap. One matmul multiplies every pixel by every tap, and the products are added with their offsets, so that
no patches are copied.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float


def convolve(
    images: Float[Array, "batch side side channels"], kernel: Float[Array, "size size channels outputs"], stride: int
) -> Float[Array, "batch new_side new_side outputs"]:
    """XLA's own convolution."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def as_taps(
    kernel: Float[Array, "size size channels outputs"], stride: int
) -> Float[Array, "taps taps outputs cell_channels"]:
    """Lays a kernel out for `convolve_image`. This is a copy, so it belongs outside the loop over images."""
    size, _, channels, outputs = kernel.shape
    taps = size // stride
    kernel = kernel.reshape(taps, stride, taps, stride, channels, outputs).transpose(0, 2, 5, 1, 3, 4)
    return kernel.reshape(taps, taps, outputs, -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_image(
    image: Float[Array, "side side channels"], kernel: Float[Array, "taps taps outputs cell_channels"], stride: int
) -> Float[Array, "new_side new_side outputs"]:
    """`convolve` for one image, whose products fit in a core's cache. `kernel` is from `as_taps`."""
    taps, _, outputs, cell_channels = kernel.shape
    cells = len(image) // stride
    new_side = cells - taps + 1

    def add_shifted(products: Float[Array, "cells cells taps taps outputs"]) -> Array:
        offsets = product(range(taps), repeat=2)
        first, *others = (products[i : i + new_side, j : j + new_side, i, j] for i, j in offsets)
        return sum(others, first)

    products = _as_cells(image, stride) @ kernel.reshape(-1, cell_channels).T
    return unfused(add_shifted, products.reshape(cells, cells, taps, taps, outputs))


def unfused(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, as a call that XLA does not fuse with what is around it.

    A CPU loop that ends in a reshape of its last axis is not vectorised, and XLA fuses through a barrier there.
    """
    result: Array = set_xla_metadata(jax.jit(function)(x), inlineable="false")
    return result


def _backward(
    stride: int, inputs: tuple[Array, Array], d_out: Float[Array, "new_side new_side outputs"]
) -> tuple[Float[Array, "side side channels"], Float[Array, "taps taps outputs cell_channels"]]:
    """Lays the products' gradient out once for each matmul, since XLA's quick one takes no transposed left operand.

    With a row for each cell, a tap's gradient is `d_out` moved down by a fixed number of rows.
    """
    image, kernel = inputs
    taps, _, outputs, cell_channels = kernel.shape
    cells = len(image) // stride
    shifts = np.array([i * cells + j for i, j in product(range(taps), repeat=2)])
    margin = shifts[-1]
    starts = margin - shifts
    rows = unfused(lambda x: jnp.pad(x, ((0, taps - 1), (0, taps - 1), (0, 0))), d_out).reshape(-1, outputs)
    rows = unfused(lambda x: jnp.pad(x, ((margin, 0), (0, 0))), rows)

    def windows(columns: Float[Array, "outputs rows"]) -> Float[Array, "all_taps outputs all_cells"]:
        return jax.vmap(lambda start: lax.dynamic_slice_in_dim(columns, start, cells**2, axis=1))(starts)

    by_tap = unfused(windows, unfused(jnp.transpose, rows))
    d_kernel = by_tap.reshape(-1, cells**2) @ _as_cells(image, stride)
    by_cell = unfused(lambda x: x[(np.arange(cells**2)[:, None] + starts).ravel()], rows)
    d_cells = by_cell.reshape(cells**2, -1) @ kernel.reshape(-1, cell_channels)
    d_image = _swap_axes(d_cells.reshape(cells, cells, stride, stride, -1))
    return d_image.reshape(image.shape), d_kernel.reshape(kernel.shape)


def _as_cells(image: Float[Array, "side side channels"], stride: int) -> Float[Array, "all_cells cell_channels"]:
    cells = len(image) // stride
    return _swap_axes(image.reshape(cells, stride, cells, stride, -1)).reshape(cells**2, -1)


def _swap_axes(x: Float[Array, "a b c stride channels"]) -> Float[Array, "a c b stride channels"]:
    if 1 in x.shape[1:3]:  # nothing moves
        return x.swapaxes(1, 2)
    return unfused(lambda x: x.swapaxes(1, 2), x)


convolve_image.defvjp(lambda image, kernel, stride: (convolve_image(image, kernel, stride), (image, kernel)), _backward)

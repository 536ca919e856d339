"""Unpadded square convolutions, whose stride divides the sides of both the kernel and the image."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def convolve(
    images: Float[Array, "batch side side channels"], kernel: Float[Array, "size size channels outputs"], stride: int
) -> Float[Array, "batch new_side new_side outputs"]:
    """XLA's own convolution."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def convolve_by_matmul(
    images: Float[Array, "batch side side channels"], kernel: Float[Array, "size size channels outputs"], stride: int
) -> Float[Array, "batch new_side new_side outputs"]:
    """`convolve` for CPUs, where XLA's own gradient takes twice as long, and twenty times as long inside a loop.

    Each stride x stride cell of the image becomes one pixel, and each such cell of the kernel one tap. One matmul
    multiplies every pixel by every tap, and the products are added with their offsets, so that no patches are copied.
    """
    batch, side, _, channels = images.shape
    size, _, _, outputs = kernel.shape
    cells = side // stride
    taps = size // stride
    images = images.reshape(batch, cells, stride, cells, stride, channels).transpose(0, 1, 3, 2, 4, 5)
    kernel = kernel.reshape(taps, stride, taps, stride, channels, outputs).transpose(1, 3, 4, 0, 2, 5)
    products = images.reshape(batch * cells * cells, -1) @ kernel.reshape(-1, taps * taps * outputs)
    return _add_shifted(products.reshape(batch, cells, cells, -1), taps)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _add_shifted(
    products: Float[Array, "batch cells cells tap_outputs"], taps: int
) -> Float[Array, "batch new_side new_side outputs"]:
    new_side = products.shape[1] - taps + 1
    outputs = products.shape[-1] // taps**2
    first, *others = (
        products[:, i : i + new_side, j : j + new_side, tap * outputs : (tap + 1) * outputs]
        for tap, (i, j) in enumerate(product(range(taps), repeat=2))
    )
    return sum(others, first)


def _add_shifted_backward(
    taps: int, _: None, d_out: Float[Array, "batch new_side new_side outputs"]
) -> tuple[Float[Array, "batch cells cells tap_outputs"]]:
    """Concatenates the taps' gradients. Autodiff would pad each to the full width and add them all."""
    margins = [(i, taps - 1 - i) for i in range(taps)]
    shifted = [jnp.pad(d_out, ((0, 0), rows, columns, (0, 0))) for rows, columns in product(margins, repeat=2)]
    return (jnp.concatenate(shifted, -1),)


_add_shifted.defvjp(lambda products, taps: (_add_shifted(products, taps), None), _add_shifted_backward)

"""Training's grouped matmul, by tokamax. Rows past the last group are left unwritten, in their gradient too.

tokamax takes all three products of a gradient from one backend, and Mosaic has the weights' only on Hopper. So each is
a call of its own.
"""

import jax
import tokamax
from jax.lax import RaggedDotDimensionNumbers
from jaxtyping import Array, Float, Int

from jaxrl.kernels.gpu_libraries import BLACKWELL, HOPPER, generation

_BY_ROWS = RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_SUMMED_OVER_ROWS = RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
_MOSAIC_TILE = 256  # its widest

_Rows = Float[Array, "rows inputs"]
_Weights = Float[Array, "groups outputs inputs"]
_Sizes = Int[Array, " groups"]
_Products = Float[Array, "rows outputs"]


@jax.custom_vjp
def ragged_dot(rows: _Rows, weights: _Weights, sizes: _Sizes) -> _Products:
    return _product(rows, weights.mT, sizes, _BY_ROWS, _backend(weights, HOPPER, BLACKWELL))


def _forward(rows: _Rows, weights: _Weights, sizes: _Sizes) -> tuple[_Products, tuple[_Rows, _Weights, _Sizes]]:
    return ragged_dot(rows, weights, sizes), (rows, weights, sizes)


def _backward(residuals: tuple[_Rows, _Weights, _Sizes], d_out: _Products) -> tuple[_Rows, _Weights, None]:
    rows, weights, sizes = residuals
    d_rows = _product(d_out, weights, sizes, _BY_ROWS, _backend(weights, HOPPER, BLACKWELL))
    return d_rows, _product(d_out, rows, sizes, _SUMMED_OVER_ROWS, _backend(weights, HOPPER)), None


ragged_dot.defvjp(_forward, _backward)


def _backend(weights: _Weights, *with_mosaic: int) -> str:
    has_whole_tiles = all(width % _MOSAIC_TILE == 0 for width in weights.shape[1:])
    return "mosaic_gpu" if has_whole_tiles and generation() in with_mosaic else "triton"


def _product(left: Array, right: Array, sizes: _Sizes, dimensions: RaggedDotDimensionNumbers, backend: str) -> Array:
    # tokamax has tuned none of our shapes, and would log each one that it looks up.
    with tokamax.config.ignore_autotuning_cache(True):
        return tokamax.ragged_dot_general(left, right, sizes, dimensions, implementation=backend)

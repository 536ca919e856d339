"""The forms that decoding and bfloat16 take on CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.matmul import project
from tests import tiny


@pytest.mark.parametrize("shape", [(128, 32, 48), (3, 5, 1)])
def test_bfloat16_products_and_their_gradients_are_the_exact_ones_rounded(shape):
    (tokens, inputs, outputs), layout, random = shape, tiny.model(dtype="bfloat16").layout, np.random.default_rng(0)
    # Small whole numbers, so that every sum is exact in float32.
    x, weight, d_out = (random.integers(-9, 9, size) for size in ((tokens, inputs), (outputs, inputs), shape[::2]))

    def both(x, weight, d_out):
        out, backward = jax.vjp(lambda *operands: project(*operands, layout), x, weight)
        return out, project(x, weight, dataclasses.replace(layout, for_sampling=True)), *backward(d_out)

    found = jax.jit(both)(*(jnp.asarray(array, jnp.bfloat16) for array in (x, weight, d_out)))
    for ours, exact in zip(found, (x @ weight.T, x @ weight.T, d_out @ weight, d_out.T @ x), strict=True):
        np.testing.assert_array_equal(ours, jnp.asarray(exact, jnp.bfloat16))

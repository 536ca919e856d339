from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.grouped import grouped_matmul, reference_grouped_matmul
from tests import tiny

PLATFORMS = ["cpu", "gpu", "tpu"] if jax.default_backend() == "cpu" else [jax.default_backend()]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_outputs_and_gradients_match_the_reference(platform):
    rng = np.random.default_rng(0)
    inputs = 576 if platform == "tpu" else 128  # like gpt-oss's width, no multiple of megablox's tiles
    shapes = [(300, inputs), (4, 256, inputs), (4, 256), (300, 256)]
    rows, weights, bias, d_out = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    layout = tiny.layout(platform=platform)

    def plain(rows, weights, bias, sizes):
        biases = reference_grouped_matmul(jnp.ones((300, 1)), bias[..., None], sizes)
        return reference_grouped_matmul(rows, weights, sizes) + biases

    def kernel(rows, weights, bias, sizes):
        return grouped_matmul(rows, weights, sizes, layout, bias)

    @partial(jax.jit, static_argnums=0)
    def results(matmul, sizes):
        out, pull = jax.vjp(lambda *x: matmul(*x, sizes), rows, weights, bias)
        return out, pull(d_out)

    for sizes in ([75, 75, 75, 75], [0, 300, 0, 0], [1, 0, 130, 169], [5, 140, 0, 3]):  # the last leaves rows unused
        tiny.assert_close(results(kernel, jnp.array(sizes)), results(plain, jnp.array(sizes)), 1e-5)

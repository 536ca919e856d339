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
    rows, weights, d_out = (rng.normal(size=s).astype(np.float32) for s in [(300, 128), (4, 256, 128), (300, 256)])
    layout = tiny.layout(platform=platform)

    def results(matmul, sizes):
        out, pull = jax.vjp(lambda *x: matmul(*x, sizes), rows, weights)
        return out, pull(d_out)

    run = jax.jit(lambda sizes: results(lambda *x: grouped_matmul(*x, layout), sizes))
    for sizes in ([75, 75, 75, 75], [0, 300, 0, 0], [1, 0, 130, 169], [5, 140, 0, 3]):  # the last leaves rows unused
        tiny.assert_close(run(jnp.array(sizes)), results(reference_grouped_matmul, jnp.array(sizes)), 1e-5)

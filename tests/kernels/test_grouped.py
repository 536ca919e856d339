import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.grouped import grouped_matmul, reference_grouped_matmul
from tests import tiny

ON_GPU = jax.default_backend() == "gpu"
PLATFORMS = {"cpu": ["cpu", "fused", "tpu"], "gpu": ["gpu", "fused"], "tpu": ["tpu"]}[jax.default_backend()]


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


@pytest.mark.parametrize("platform", ["fused"])
@pytest.mark.parametrize("for_sampling", [True, *[False] * ON_GPU])  # On a CPU, the test above has training's.
@pytest.mark.parametrize(("dtype", "inputs", "outputs"), [("bfloat16", 256, 512) if ON_GPU else ("float32", 72, 136)])
def test_the_gpus_kernels_for_sampling_and_for_bfloat16(platform, for_sampling, dtype, inputs, outputs):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(70, inputs), (4, outputs, inputs)]]
    layout = dataclasses.replace(tiny.layout(platform=platform, dtype=dtype), for_sampling=for_sampling)

    def results(matmul, dtype):
        def product(rows, weights):
            return matmul(rows.astype(dtype), weights.astype(dtype), jnp.array([1, 0, 40, 20])).astype(jnp.float32)

        if for_sampling:
            return product(*arrays)
        out, pull = jax.vjp(product, *arrays)
        return out, pull(out)

    got = jax.jit(lambda: results(partial(grouped_matmul, layout=layout), dtype))()
    tiny.assert_close(got, results(reference_grouped_matmul, "float32"), 1e-5 if dtype == "float32" else 3e-2)

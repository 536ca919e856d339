import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.attention import KERNELS, packed_attention, reference_attention
from jaxrl.kernels.blockwise import visible_blocks
from jaxrl.parallel.sharding import row_order
from tests import tiny

ON_CPU = jax.default_backend() == "cpu"
PLATFORMS = ["cpu", "gpu", "tpu"] if ON_CPU else [jax.default_backend()]
ROW = 512


def inputs(platform, head_dim):
    """Sequences that straddle blocks and shards, then padding. Where the kernel can, two of them share a prompt."""
    until = np.arange(ROW, dtype=np.int32)
    for start, end in [(0, 70), (70, 71), (71, 300), (300, 490)]:
        until[start:end] = end - 1
    if KERNELS[platform].shares_prompts:
        until[71:150] = 489
    rng = np.random.default_rng(0)
    return [rng.normal(size=(ROW, heads, head_dim)).astype(np.float32) for heads in (4, 2, 2, 4)], until


def with_gradients(attend, q, k, v, d_out):
    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(d_out.astype(out.dtype))


def kernel_results(layout, arrays, until):
    order = row_order(ROW, layout.context)
    run = jax.jit(lambda *arrays: with_gradients(lambda *qkv: packed_attention(*qkv, until[order], layout), *arrays))
    results = run(*(jnp.asarray(x[order], layout.dtype) for x in arrays))
    return [np.asarray(x, np.float32)[np.argsort(order)] for x in results]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("mesh", "dtype", "head_dim"),
    [({}, "float32", 24), ({}, "bfloat16", 128), *[({"context": 2, "tensor": 2}, "float32", 16)] * ON_CPU],
)
def test_outputs_and_gradients_match_the_reference(platform, mesh, dtype, head_dim):
    arrays, until = inputs(platform, head_dim)
    wanted = with_gradients(lambda *qkv: reference_attention(*qkv, until), *arrays)
    got = kernel_results(tiny.layout(platform=platform, dtype=dtype, **mesh), arrays, until)
    tiny.assert_close(got, list(wanted), 1e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_changing_one_sequence_or_the_padding_leaves_the_others_alone(platform):
    arrays, until = inputs(platform, 16)
    changed = np.zeros(ROW, bool)
    changed[150:300] = changed[490:] = True
    layout = tiny.layout(platform=platform)
    before = kernel_results(layout, arrays, until)[0]
    after = kernel_results(layout, [x + 3 * changed[:, None, None] for x in arrays], until)[0]
    np.testing.assert_array_equal(after[~changed], before[~changed])
    assert (after[changed] != before[changed]).any()


def test_the_reference_is_causal_attention():
    (q, k, v, _), _ = inputs("cpu", 16)
    wanted = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    tiny.assert_close(reference_attention(q, k, v, np.full(ROW, ROW - 1)), wanted, 1e-5)


def test_context_shards_get_equal_work():
    shards = row_order(4096, 4).reshape(4, -1)
    work = {int(visible_blocks(places, np.full(4096, 4095), 128, 128).sum()) for places in shards}
    assert work == {32 * 33 // 2 // 4}


def test_blockwise_memory_grows_with_the_row_and_not_its_square():
    def temporary_bytes(tokens):
        x, until = jax.ShapeDtypeStruct((tokens, 2, 16), jnp.float32), jax.ShapeDtypeStruct((tokens,), jnp.int32)
        loss = jax.grad(lambda q, k, v, until: packed_attention(q, k, v, until, tiny.layout()).sum(), (0, 1, 2))
        return jax.jit(loss).lower(x, x, x, until).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 16384**2 / 8

import collections
import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

from jaxrl.kernels import splash
from jaxrl.kernels.attention import keys_scored, packed_attention, reference_attention
from jaxrl.kernels.mask import Queries, visible_blocks, window_starts
from jaxrl.parallel.sharding import row_order
from tests import tiny
from tests.kernels.lowering import pretend_to_have_chips
from tests.kernels.rows import packed_row, positions_of

ON_CPU = jax.default_backend() == "cpu"
# Interpreted, the fused GPU kernels are too slow for these sizes. test_gpu.py has smaller ones.
PLATFORMS = {"cpu": ["cpu", "gpu", "tpu"], "gpu": ["gpu", "fused"], "tpu": ["tpu"]}[jax.default_backend()]
ROW = 512
on_cpu = pytest.mark.skipif(not ON_CPU, reason="needs many CPU devices")


def inputs(head_dim):
    """Sequences that straddle blocks and shards, then padding. Two of them share a prompt."""
    until = np.arange(ROW, dtype=np.int32)
    for start, end in [(0, 70), (70, 71), (71, 300), (300, 490)]:
        until[start:end] = end - 1
    until[71:150] = 489
    rng = np.random.default_rng(0)
    return [rng.normal(size=(ROW, heads, head_dim)).astype(np.float32) for heads in (4, 2, 2, 4)], until


def with_gradients(attend, q, k, v, d_out):
    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(d_out.astype(out.dtype))


def kernel_results(layout, arrays, until):
    order = row_order(len(until), layout.context)
    run = jax.jit(lambda *arrays: with_gradients(lambda *qkv: packed_attention(*qkv, until[order], layout), *arrays))
    results = run(*(jnp.asarray(x[order], layout.dtype) for x in arrays))
    return [np.asarray(x, np.float32)[np.argsort(order)] for x in results]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("mesh", "dtype", "head_dim"),
    [({}, "float32", 24), ({}, "bfloat16", 128), *[({"context": 2, "tensor": 2}, "float32", 16)] * ON_CPU],
)
def test_outputs_and_gradients_match_the_reference(platform, mesh, dtype, head_dim):
    arrays, until = inputs(head_dim)
    wanted = with_gradients(lambda *qkv: reference_attention(*qkv, until), *arrays)
    got = kernel_results(tiny.layout(platform=platform, dtype=dtype, **mesh), arrays, until)
    tiny.assert_close(got, list(wanted), 1e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_changing_one_sequence_or_the_padding_leaves_the_others_alone(platform):
    arrays, until = inputs(16)
    changed = np.zeros(ROW, bool)
    changed[150:300] = changed[490:] = True
    layout = tiny.layout(platform=platform)
    before = kernel_results(layout, arrays, until)[0]
    after = kernel_results(layout, [x + 3 * changed[:, None, None] for x in arrays], until)[0]
    np.testing.assert_array_equal(after[~changed], before[~changed])
    assert (after[changed] != before[changed]).any()


def test_the_reference_is_causal_attention():
    (q, k, v, _), _ = inputs(16)
    wanted = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    tiny.assert_close(reference_attention(q, k, v, np.full(ROW, ROW - 1)), wanted, 1e-5)


def test_context_shards_get_equal_work():
    shards = row_order(4096, 4).reshape(4, -1)
    work = {int(visible_blocks(Queries(places), np.full(4096, 4095), 128, 128).sum()) for places in shards}
    assert work == {32 * 33 // 2 // 4}


@pytest.mark.parametrize("platform", ["cpu", "gpu"] if ON_CPU else PLATFORMS)
def test_memory_grows_with_the_row_and_not_its_square(platform):
    layout = tiny.layout(platform=platform)

    def temporary_bytes(tokens):
        x, until = jax.ShapeDtypeStruct((tokens, 2, 16), jnp.float32), jax.ShapeDtypeStruct((tokens,), jnp.int32)
        loss = jax.grad(lambda q, k, v, until: packed_attention(q, k, v, until, layout).sum(), (0, 1, 2))
        return jax.jit(loss).lower(x, x, x, until).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) < 65536**2 / 8


@on_cpu
@pytest.mark.parametrize(("length", "context", "block"), [(1280, 1, 128), (1536, 2, 512), (1280, 1, 1024)])
def test_splash_matches_the_reference_where_it_skips_blocks(monkeypatch, length, context, block):
    """With 512 a block spans a shard's two chunks. With 1024 the kernel slices its blocks. Both need padding."""
    monkeypatch.setattr(splash, "BLOCK", block)
    until = packed_row(length, [(3, [5, 1, 20]), (150, [290, 2, 300, 140]), (0, [70]), (40, [100, 90])])
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(length, heads, 16)).astype(np.float32) for heads in (4, 2, 2, 4)]
    wanted = jax.jit(lambda *arrays: with_gradients(lambda *qkv: reference_attention(*qkv, until), *arrays))(*arrays)
    tiny.assert_close(kernel_results(tiny.layout(platform="tpu", context=context), arrays, until), list(wanted), 1e-5)


def splash_tables(monkeypatch, layout, rows):
    """For each row, {(kernel, shard): (data_next, block_mask)} as `pallas_call` gets them. No kernel runs."""
    tables = {}

    def pallas_call(_, *, name, out_shape, **__):
        def record(shard, data_next, block_mask):
            tables[name.split("_")[2], int(shard)] = np.array(data_next[0]), np.array(block_mask[0])

        def call(data_next, block_mask, *_):
            jax.debug.callback(record, jax.lax.axis_index("context"), data_next, block_mask)
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_shape)

        return call

    monkeypatch.setattr(pl, "pallas_call", pallas_call)
    x = jnp.zeros((len(rows[0]), 1, 2))  # of a shape that no other test has, since JAX keeps this trace
    run = jax.jit(lambda x, until: with_gradients(lambda *qkv: packed_attention(*qkv, until, layout), x, x, x, x))
    compiled = run.lower(x, rows[0]).compile()  # once, for all masks
    for until in rows:
        tables.clear()
        jax.block_until_ready(compiled(x, until[row_order(len(until), layout.context)]))
        jax.effects_barrier()
        yield tables


def blocks_of_the_plain_mask(places, until, block):
    """Whether each block of the mask holds a visible pair."""
    keys = np.arange(len(until), dtype=np.uint16)
    until = until.astype(np.uint16)
    stripes = np.split(places.astype(np.uint16)[:, None], range(block, len(places), block))
    seen = [((keys <= queries) & (queries <= until)).any(0) for queries in stripes]
    return np.logical_or.reduceat(seen, range(0, len(keys), block), axis=1)


@on_cpu
@pytest.mark.parametrize(("length", "context"), [(32768, 1), (32768, 4), (11 * 128 * 8, 4)])
def test_splash_visits_and_fetches_only_the_blocks_that_hold_a_visible_pair(monkeypatch, length, context):
    groups = [(200, [2048] * 8)] * 2
    rows = {"shared": packed_row(length, groups), "plain": packed_row(length, groups, share=False)}
    layout = tiny.layout(platform="tpu", context=context)
    shards = row_order(length, context).reshape(context, -1)
    for name, tables in zip(rows, splash_tables(monkeypatch, layout, list(rows.values())), strict=True):
        counts = collections.Counter()
        for shard, places in enumerate(shards):
            needed = blocks_of_the_plain_mask(places, rows[name], splash.BLOCK)
            counts["needed"] += int(needed.sum())
            for kernel in ("fwd", "dq", "dkv"):
                # One row for each run of the kernel's inner loop.
                loops = [x.T if kernel == "dkv" else x for x in (*tables[kernel, shard], needed)]
                for held, computes, wanted in zip(*loops, strict=True):
                    counts[kernel] += int(np.count_nonzero(computes))
                    np.testing.assert_array_equal(held[computes > 0], np.flatnonzero(wanted))
                    fetches = 1 + np.count_nonzero(np.diff(held))
                    assert fetches == max(1, wanted.sum())
        print(name, dict(counts))


@pytest.mark.parametrize(
    ("length", "sequence", "window"),
    [(32768, 2300, None), (32768, 300, None), (8192, 8192, None), (32768, 16000, 128), (32768, 16000, 4096)],
)
def test_a_plan_counts_the_keys_that_splash_scores(length, sequence, window):
    places = np.arange(length)
    until = np.minimum(places // sequence * sequence + sequence, length) - 1
    queries = Queries(places, window and np.maximum(places - window + 1, places // sequence * sequence))
    blocks = visible_blocks(queries, until, splash.BLOCK, splash.BLOCK)
    planned = keys_scored(length, sequence, window, tiny.layout(platform="tpu"))
    assert planned == pytest.approx(int(blocks.sum()) / len(blocks) * splash.BLOCK, rel=0.2)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_window_sinks_a_scale_and_narrower_values_match_the_reference(platform, monkeypatch):
    """Windows reach back into a shared prompt, over the responses between. Splash takes 10 of its 12 steps."""
    monkeypatch.setattr(splash, "BLOCK", 128)
    length = 1536 if platform == "tpu" else ROW
    until = packed_row(length, [(3, [5, 1, 20]), (150, [170, 2, 30, 100]), (300, [500, 40, 130]), (0, [70])])
    positions = positions_of(until)
    layout = tiny.layout(platform=platform, **({"context": 2, "tensor": 2} if ON_CPU else {}))
    order = row_order(length, layout.context)
    rng = np.random.default_rng(0)
    shapes = [(length, 4, 24), (length, 2, 24), (length, 2, 16), (4,), (length, 4, 16)]
    *arrays, d_out = (rng.normal(size=shape).astype(np.float32) for shape in shapes)

    def plain(q, k, v, sinks):
        return reference_attention(q, k, v, until, scale=0.3, window=50, positions=positions, sinks=sinks)

    def packed(q, k, v, sinks):
        ordered = (x[order] for x in (q, k, v, until))
        out = packed_attention(*ordered, layout, scale=0.3, window=50, positions=positions[order], sinks=sinks)
        return out[np.argsort(order)]

    def results(attend, *arrays):
        out, pull = jax.vjp(attend, *arrays)
        return out, pull(d_out)

    run = jax.jit(results, static_argnums=0)
    tiny.assert_close(run(packed, *arrays), run(plain, *arrays), 1e-5)


@pytest.mark.parametrize(("window", "context"), [(128, 1), (1000, 4)])
def test_a_window_skips_every_block_that_holds_no_visible_pair(window, context):
    length, block = 8192, 128
    until = packed_row(length, [(1500, [1900, 30, 2100, 700]), (90, [1000, 800])])
    positions = positions_of(until)
    keys = np.arange(length, dtype=np.int16)
    starts = np.asarray(jax.jit(window_starts, static_argnums=1)(positions, window))
    count_blocks = jax.jit(visible_blocks, static_argnums=(2, 3))
    visited = without_window = 0
    for places in row_order(length, context).reshape(context, -1):
        rows = places[:, None].astype(np.int16)
        mask = (keys <= rows) & (rows <= until) & (positions > positions[rows] - window)
        needed = mask.reshape(-1, block, length // block, block).any((1, 3))
        np.testing.assert_array_equal(count_blocks(Queries(places, starts[places]), until, block, block), needed)
        assert needed.sum(1).max() <= splash._most_key_blocks(window, block, tiny.layout())
        visited += needed.sum()
        without_window += count_blocks(Queries(places), until, block, block).sum()
    print(visited, without_window)
    assert visited < (0.2 if window == 128 else 0.6) * without_window


@on_cpu
@pytest.mark.parametrize(("dim", "value_dim", "window"), [(64, 64, 128), (192, 128, None), (512, 512, 1024)])
def test_each_head_width_lowers_for_tpu_with_its_gradient(monkeypatch, dim, value_dim, window):
    pretend_to_have_chips(monkeypatch)
    layout = dataclasses.replace(tiny.layout(dtype="bfloat16"), platform="tpu")

    def loss(q, k, v, sinks, until):
        return packed_attention(q, k, v, until, layout, window=window, positions=until, sinks=sinks).sum()

    shapes = [jax.ShapeDtypeStruct((32768, *shape), jnp.bfloat16) for shape in [(8, dim), (2, dim), (2, value_dim)]]
    traced = jax.jit(jax.grad(loss, (0, 1, 2, 3))).trace(*shapes, np.zeros(8, "f"), np.zeros(32768, np.int32))
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("custom_call @tpu_custom_call") == 3


@on_cpu
@pytest.mark.parametrize(("length", "context"), [(131072, 4), (131072 + 128, 1)])
def test_splash_lowers_for_tpu_with_small_tables_and_no_array_of_queries_by_keys(monkeypatch, length, context):
    pretend_to_have_chips(monkeypatch)
    layout = dataclasses.replace(tiny.layout(dtype="bfloat16", context=context), platform="tpu")
    q, k = (jax.ShapeDtypeStruct((length, heads, 128), jnp.bfloat16) for heads in (8, 2))
    run = jax.jit(lambda q, k, until: with_gradients(lambda *qkv: packed_attention(*qkv, until, layout), q, k, k, q))
    program = run.trace(q, k, jax.ShapeDtypeStruct((length,), jnp.int32)).lower(lowering_platforms=("tpu",)).as_text()

    def sizes(text):
        """The bytes of each array that is named in `text`."""
        arrays = re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", text)
        return [math.prod(map(int, shape.split("x"))) * math.ceil(int(bits) / 8) for shape, bits in arrays]

    for kernel in ("splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"):
        (call,) = (line for line in program.splitlines() if "tpu_custom_call" in line and kernel in line)
        assert sum(sizes(call.rpartition(" : (")[2])[:2]) < 64 * 1024  # of a core's 1 MiB of scalar memory
    assert max(sizes(program)) < 1.01 * 4 * q.size  # the queries in float32


@on_cpu
def test_jaxs_own_splash_is_left_as_it_was():
    (q, _, _, v), _ = inputs(16)
    q, v = q[:128, :1], v[:128, :1]
    until = np.repeat([49, 127], [50, 78])
    kernel = jax_splash.make_splash_mha_single_device(
        jax_splash.MultiHeadMask([jax_splash.CausalMask((128, 128))]), interpret=True
    )
    got = kernel(*(x.swapaxes(0, 1) for x in (q / 4, q, v)), jax_splash.SegmentIds(until, until))
    tiny.assert_close(got.swapaxes(0, 1), reference_attention(q, q, v, until), 1e-5)

"""Each platform's paged attention against a loop in NumPy. Without a GPU, its kernel is interpreted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

from jaxrl.kernels.paged import tpu_rows
from jaxrl.kernels.paged.attention import (
    PagedAttention,
    describe_latent_pages,
    describe_pages,
    reference_paged_attention,
)
from jaxrl.kernels.paged.types import CacheSize, PagedBatch
from tests import tiny
from tests.kernels.lowering import pretend_to_have_chips

PAGE, HEADS = 16, 6
SINKS = np.float32([-2, 0, 1, 2, 3, 4])
PLATFORMS = {"cpu": ["cpu", "fused", "tpu"], "gpu": ["gpu", "fused"], "tpu": ["tpu"]}[jax.default_backend()]
# Sequences 0, 1 and 3 begin with the same two pages, and 2 has the first of them.
TABLES = np.array(
    [[5, 2, 7, 0, 0, 0], [5, 2, 9, 3, 11, 12], [5, 8, 0, 0, 0, 0], [5, 2, 4, 0, 0, 0], [1, 0, 0, 0, 0, 0]]
)
SHARED = [2, 2, 1, 2, 0]
LENGTHS = [33, 90, 20, 48, 1]


def batch_of(spans, tokens, decoding):
    """`spans` has each slot's sequence, first position and end."""
    slots = np.concatenate([[slot] * (end - start) for slot, (_, start, end) in enumerate(spans)])
    positions = np.concatenate([np.arange(start, end) for _, start, end in spans])
    sequences = np.resize([sequence for sequence, _, _ in spans], 8)
    live = np.arange(tokens) < len(slots)
    slots = np.arange(tokens) if decoding else np.pad(slots, (0, tokens - len(slots)))
    columns = (np.zeros(tokens), np.pad(positions, (0, tokens - len(positions))), slots)
    shared = jnp.int32(SHARED)[sequences] if decoding else None
    return PagedBatch(
        *map(jnp.int32, columns), jnp.array(live), jnp.int32(TABLES[sequences]), jnp.zeros(8, int), shared
    ), sequences


def the_librarys_reference(queries, pages, *, kv_lens, page_indices, cu_q_lens, num_seqs, **options):
    """No interpreter can run the TPU kernel, so JAX's own checks and reference take the arguments meant for it."""
    maths = {name: options[name] for name in ("sm_scale", "sliding_window")}

    def run(queries, pages, *tables):
        tables = [np.asarray(table) for table in tables]
        ragged.dynamic_validate_inputs(queries, pages, *tables, **options)
        attended = jax.jit(lambda *arrays: ragged.ref_ragged_paged_attention(*arrays, *tables, **maths))(queries, pages)
        return np.pad(attended, ((0, len(queries) - len(attended)), (0, 0), (0, 0)), constant_values=np.nan)

    ragged.get_min_heads_per_blk(queries.shape[1], pages.shape[2], queries.dtype, pages.dtype)
    return jax.pure_callback(run, queries, queries, pages, kv_lens, page_indices, cu_q_lens, num_seqs)


@dataclasses.dataclass(frozen=True)
class Layer:
    kv_heads: int = 3
    dim: int = 16
    latent_value_dim: int | None = None
    window: int | None = None
    scale: float | None = None
    sinks: bool = False

    def describe(self, size, layout):
        if self.latent_value_dim:
            return describe_latent_pages(size, self.dim, layout)
        return describe_pages(size, self.kv_heads, self.dim, layout, window=self.window, sinks=self.sinks)

    def run(self, layout, batch, cache, queries, keys, values, sinks):
        attend = PagedAttention(batch, cache, layout, window=self.window)
        if self.latent_value_dim:
            return attend.latent(queries, keys[:, 0], cache, value_dim=self.latent_value_dim, scale=self.scale)
        return attend(queries, keys, values, cache, scale=self.scale, sinks=sinks if self.sinks else None)


LAYERS = {
    "plain": Layer(),
    "window": Layer(window=20, scale=0.4),
    "sinks": Layer(window=40, sinks=True),
    "latent": Layer(kv_heads=1, dim=48, latent_value_dim=32, scale=0.2),
}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_prefill_and_decoding_through_shared_pages_give_plain_attention(name, platform, monkeypatch):
    if platform == "tpu" and jax.default_backend() == "cpu":
        monkeypatch.setattr("jaxrl.kernels.paged.tpu.ragged_paged_attention", the_librarys_reference)
    monkeypatch.setattr(tpu_rows, "_MOST_PAGES_PER_STEP", 2)
    layer, random = LAYERS[name], np.random.default_rng(0)
    layout = tiny.layout(
        platform=platform, **({"tensor": 3} if name in ("sinks", "latent") and jax.device_count() > 8 else {})
    )
    counts = (HEADS, layer.kv_heads, layer.kv_heads)
    queries, keys, values = (random.normal(size=(13, PAGE, count, layer.dim)).astype("f") for count in counts)
    if layer.latent_value_dim:
        values = keys[..., : layer.latent_value_dim]
    described = layer.describe(CacheSize(13, PAGE, 0, window_pages=14), layout)
    cache = {name: layout.put(np.full(array.shape, 7, array.dtype), *array.axes) for name, array in described.items()}
    run = jax.jit(lambda *arguments: layer.run(layout, *arguments, SINKS))
    options = {"scale": layer.scale, "window": layer.window, "sinks": SINKS if layer.sinks else None}
    reference = jax.jit(lambda *arguments: reference_paged_attention(*arguments, **options))

    def plain(sequence, position):
        query, own_keys, own_values = (np.concatenate(x[TABLES[sequence]]) for x in (queries, keys, values))
        seen = slice(max(0, position + 1 - (layer.window or 999)), position + 1)
        own_keys, own_values = (x[seen].repeat(HEADS // layer.kv_heads, 1) for x in (own_keys, own_values))
        mass = np.exp(np.einsum("khd,hd->hk", own_keys, query[position]) * (layer.scale or layer.dim**-0.5))
        return np.einsum("hk,khd->hd", mass / (mass.sum(1) + layer.sinks * np.exp(SINKS))[:, None], own_values)

    chunks = [[(1, 0, 64)], [(1, 64, 89), (2, 16, 19), (3, 32, 47)]]
    last_tokens = [(sequence, length - 1, length) for sequence, length in enumerate(LENGTHS)]
    for spans, tokens, decoding in (*((chunk, 64, False) for chunk in chunks), (last_tokens, 8, True)):
        batch, sequences = batch_of(spans, tokens, decoding)
        if layer.window:  # Its pages are numbered otherwise, and those before the window are gone.
            oldest = np.resize([start - layer.window + 1 for _, start, _ in spans], 8)
            is_held = np.arange(6) >= oldest[:, None] // PAGE
            batch = batch._replace(window_tables=jnp.where(is_held, 13 - batch.page_tables, 0))
        sequence, position, live = sequences[batch.slots], np.array(batch.positions), np.array(batch.live)
        where = (TABLES[sequence, position // PAGE], position % PAGE)
        # Padding carries values that would spoil the cache if they were written.
        new = [np.where(live[:, None, None], x[where], 99) for x in (queries, keys, values)]
        attended, cache = run(batch, cache, *new)
        attended = np.asarray(attended)
        wanted = [plain(*token) for token in zip(sequence[live], position[live], strict=True)]
        np.testing.assert_allclose(attended[live], wanted, atol=1e-5)
        assert not attended[~live].any()

    pages = (x.transpose(2, 0, 1, 3) for x in (keys, values))
    np.testing.assert_allclose(reference(new[0], *pages, TABLES[sequence], position)[:5], wanted, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels themselves run here")
@pytest.mark.parametrize(
    "layer",
    [
        Layer(kv_heads=2, dim=64, window=128, sinks=True),  # gpt-oss
        Layer(kv_heads=1, dim=576, latent_value_dim=512, scale=0.1),  # DeepSeek-V3
        Layer(kv_heads=2, dim=256, window=1024),  # Gemma
        Layer(kv_heads=1, dim=512),  # Gemma 4's full layers
    ],
)
@pytest.mark.parametrize("decoding", [False, True])
def test_real_layers_lower_to_a_fused_kernel_for_tpu(layer, decoding, monkeypatch):
    pretend_to_have_chips(monkeypatch)
    layout = dataclasses.replace(tiny.layout(dtype="bfloat16"), platform="tpu")
    tokens = 256 if decoding else 1024
    page_size = 128
    described = layer.describe(CacheSize(4096, page_size, 0, 1024), layout)
    cache = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in described.items()}
    by_token, by_slot, tables = (np.zeros(shape, np.int32) for shape in (tokens, 256, (256, 32768 // page_size)))
    batch = PagedBatch(*[by_token] * 3, by_token > 0, tables, by_slot, by_slot if decoding else None, tables)
    queries, keys = (jax.ShapeDtypeStruct((tokens, heads, layer.dim), jnp.bfloat16) for heads in (16, layer.kv_heads))
    run = jax.jit(lambda *arguments: layer.run(layout, *arguments))
    program = run.trace(batch, cache, queries, keys, keys, np.zeros(16, "f")).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in program.as_text()

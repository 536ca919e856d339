"""Each platform's paged attention against a loop in NumPy. Without a GPU, its kernel is interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

from jaxrl.kernels.paged.attention import PagedAttention, describe_pages, reference_paged_attention
from jaxrl.kernels.paged.types import CacheSize, PagedBatch
from tests import tiny

PAGE, HEADS, KV_HEADS, DIM = 16, 6, 3, 16
PLATFORMS = ["cpu", "gpu", "tpu"] if jax.default_backend() == "cpu" else [jax.default_backend()]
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


def the_librarys_reference(queries, pages, *, sm_scale, kv_lens, page_indices, cu_q_lens, num_seqs, **tuning):
    """No interpreter can run the TPU kernel, so JAX's own checks and reference take the arguments meant for it."""

    def run(*arrays):
        ragged.dynamic_validate_inputs(*arrays, sm_scale=sm_scale, **tuning)
        attended = np.asarray(ragged.ref_ragged_paged_attention(*arrays, sm_scale=sm_scale))
        return np.pad(attended, ((0, len(queries) - len(attended)), (0, 0), (0, 0)), constant_values=np.nan)

    ragged.get_min_heads_per_blk(queries.shape[1], pages.shape[2], queries.dtype, pages.dtype)
    return jax.pure_callback(run, queries, queries, pages, kv_lens, page_indices, cu_q_lens, num_seqs)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
@pytest.mark.parametrize("platform", PLATFORMS)
def test_prefill_and_decoding_through_shared_pages_give_plain_attention(platform, monkeypatch):
    if platform == "tpu" and jax.default_backend() == "cpu":
        monkeypatch.setattr("jaxrl.kernels.paged.tpu.ragged_paged_attention", the_librarys_reference)
    layout, random = tiny.layout(platform=platform), np.random.default_rng(0)
    queries, keys, values = (random.normal(size=(13, PAGE, n, DIM)).astype("f") for n in (HEADS, KV_HEADS, KV_HEADS))
    described = describe_pages(CacheSize(13, PAGE, 0), KV_HEADS, DIM, layout)
    cache = {name: jnp.full(array.shape, 7, array.dtype) for name, array in described.items()}
    run = jax.jit(lambda batch, cache, *new: PagedAttention(batch, cache, layout)(*new, cache))

    def plain(sequence, position):
        query, own_keys, own_values = (np.concatenate(x[TABLES[sequence]]) for x in (queries, keys, values))
        mass = np.exp(np.einsum("khd,hd->hk", own_keys[: position + 1].repeat(2, 1), query[position]) / DIM**0.5)
        return np.einsum("hk,khd->hd", mass / mass.sum(1, keepdims=True), own_values[: position + 1].repeat(2, 1))

    chunks = [[(1, 0, 64)], [(1, 64, 89), (2, 16, 19), (3, 32, 47)]]
    last_tokens = [(sequence, length - 1, length) for sequence, length in enumerate(LENGTHS)]
    for spans, tokens, decoding in (*((chunk, 64, False) for chunk in chunks), (last_tokens, 8, True)):
        batch, sequences = batch_of(spans, tokens, decoding)
        sequence, position, live = sequences[batch.slots], np.array(batch.positions), np.array(batch.live)
        where = (TABLES[sequence, position // PAGE], position % PAGE)
        # Padding carries values that would spoil the cache if they were written.
        new = [np.where(live[:, None, None], x[where], 99) for x in (queries, keys, values)]
        attended, cache = run(batch, cache, *new)
        wanted = [plain(*token) for token in zip(sequence[live], position[live], strict=True)]
        np.testing.assert_allclose(attended[live], wanted, atol=1e-5)
        assert not attended[~live].any()

        pages = (jnp.array(x.transpose(2, 0, 1, 3)) for x in (keys, values))
        reference = reference_paged_attention(jnp.array(new[0]), *pages, jnp.array(TABLES[sequence]), batch.positions)
        np.testing.assert_allclose(reference[live], wanted, atol=1e-5)

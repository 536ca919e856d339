"""The gated delta rule and its convolution, packed and in the sampler's forms, against a token at a time."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.linear import delta_rule, fused
from jaxrl.kernels.linear.convolution import cached_convolution, describe_convolution, packed_convolution
from jaxrl.kernels.linear.delta_rule import (
    cached_delta_rule,
    describe_delta_rule,
    packed_delta_rule,
    reference_delta_rule,
)
from jaxrl.kernels.paged.types import CacheSize, PagedBatch
from jaxrl.parallel.sharding import row_order
from tests import tiny
from tests.kernels import triton_interpreter
from tests.kernels.lowering import pretend_to_have_chips

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS = 2, 4, 16, 8, 4
CHANNELS = HEADS * VALUE_DIM
WEIGHT = np.random.default_rng(1).normal(size=(CHANNELS, TAPS)).astype(np.float32)
PLATFORMS = {"cpu": ["cpu", "fused", "tpu"], "gpu": ["gpu", "fused"], "tpu": ["tpu"]}[jax.default_backend()]
MESHES = [{}, *[{"context": 2, "tensor": 2}] * (jax.device_count() >= 4)]


def inputs(tokens, key_dim=KEY_DIM, value_dim=VALUE_DIM):
    """One head forgets at once, and one hardly at all. A stretch of keys repeats, and overwrites in full."""
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, tokens, KEY_HEADS, key_dim))
    beta = rng.random((tokens, HEADS)) * [0.01, 1, 1, 1]
    k[60:130], beta[60:130, 1:] = k[60], 1
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    log_decay = -rng.random((tokens, HEADS)) * [0.001, 0.01, 0.3, 20]
    return [x.astype(np.float32) for x in (q, k, rng.normal(size=(tokens, HEADS, value_dim)), log_decay, beta)]


def plain_convolution(x, weight, lengths):
    def convolve(sequence):
        channels_first = sequence.T[None]
        return jax.lax.conv_general_dilated(
            channels_first, weight[:, None], (1,), [(TAPS - 1, 0)], feature_group_count=CHANNELS
        )[0].T

    return jnp.concatenate([convolve(sequence) for sequence in jnp.split(x, np.cumsum(lengths)[:-1])])


@pytest.mark.parametrize(("mesh", "dtype"), [({}, "bfloat16"), (MESHES[-1], "float32")])
def test_packed_outputs_and_gradients_match_a_token_at_a_time(mesh, dtype, monkeypatch):
    """One sequence crosses three of the four parts of a row. Others start just before a part, or last one token."""
    monkeypatch.setattr(delta_rule, "_MOST_CHUNKS_AT_ONCE", 2)
    lengths = [5, 1, 472, 32, 130]
    positions = np.concatenate([np.arange(length) for length in lengths])
    layout = tiny.layout(platform=PLATFORMS[-1], dtype=dtype, **mesh)  # On CPU, its products would be float32.
    order = row_order(640, layout.context)
    cotangents = tuple(np.random.default_rng(2).normal(size=(2, 640, HEADS, VALUE_DIM)).astype(np.float32))

    def plain(arrays, weight):
        convolved = plain_convolution(arrays[2].reshape(640, -1), weight, lengths)
        return reference_delta_rule(*arrays, positions), convolved.reshape(arrays[2].shape)

    def packed(arrays, weight):
        arrays = [x[order] for x in arrays]
        convolved = packed_convolution(arrays[2].reshape(640, -1), weight, positions[order], layout)
        out = packed_delta_rule(*arrays, positions[order], layout), convolved.reshape(arrays[2].shape)
        return tuple(x[np.argsort(order)] for x in out)

    def results(function):
        def run(*arguments):
            out, pull = jax.vjp(function, *arguments)
            return out, pull(cotangents)

        return jax.jit(run)(inputs(640), WEIGHT)

    tiny.assert_close(results(packed), results(plain), 2e-5 if dtype == "float32" else 3e-2)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs several devices")
def test_tokamaxs_kernel_matches_a_token_at_a_time_and_lowers_for_tpu(monkeypatch):
    """On a CPU, tokamax interprets it. The row ends in padding, where each token is a sequence."""
    triton_interpreter.prepare(monkeypatch)
    pytest.importorskip("tokamax.ops", reason="needs tokamax, which the tpu extra has on Python 3.12")
    from tokamax import config

    if jax.default_backend() == "cpu":
        pretend_to_have_chips(monkeypatch)
    monkeypatch.setattr(delta_rule, "_MOST_CHUNKS_AT_ONCE", 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert fused.can_run(128, 128) and not fused.can_run(KEY_DIM, VALUE_DIM)
    positions = np.concatenate([np.arange(length) for length in [5, 1, 390, 40, *[1] * 76]])
    layout = tiny.layout(platform="tpu", context=2, tensor=2)
    order = row_order(512, 2)
    arrays = inputs(512, 128, 128)

    def packed(arrays):
        return packed_delta_rule(*(x[order] for x in arrays), positions[order], layout)[np.argsort(order)]

    def results(function, arrays):
        out, pull = jax.vjp(function, arrays)
        return out, pull(arrays[2])

    with config.cross_compile(True):
        full_size = at_full_size(dataclasses.replace(layout, dtype=jnp.bfloat16), 32768)
        assert "tpu_custom_call" in full_size.lower(lowering_platforms=("tpu",)).as_text()
        monkeypatch.setenv("PALLAS_INTERPRET", str(int(layout.interpret)))
        got = jax.jit(partial(results, packed))(arrays)
    wanted = jax.jit(partial(results, lambda arrays: reference_delta_rule(*arrays, positions)))(arrays)
    tiny.assert_close(got, wanted, 1e-4)


def test_a_layer_that_keeps_its_attention_does_not_run_the_row_again():
    def loops(policy):
        def layer(arrays):
            return jnp.square(packed_delta_rule(*arrays, np.arange(2048), tiny.layout())).sum()

        return str(jax.make_jaxpr(jax.grad(jax.checkpoint(layer, policy=policy)))(inputs(2048))).count("length=16")

    assert loops(jax.checkpoint_policies.save_only_these_names("attention")) == loops(None) - 1


def test_the_reference_is_transformers_rule():
    torch = pytest.importorskip("torch")
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    q, *others = inputs(140)
    wanted, _ = torch_recurrent_gated_delta_rule(*(torch.tensor(x[None]) for x in (q, *others)))
    tiny.assert_close(reference_delta_rule(q / KEY_DIM**0.5, *others, np.arange(140)), wanted[0].numpy(), 1e-5)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
@pytest.mark.parametrize("platform", PLATFORMS)
def test_prefill_of_several_sequences_and_decoding_continue_from_their_states(platform):
    lengths = [150, 70, 3, 1]
    places = np.int32([4, 2, 0, 1])  # of their states
    firsts = np.cumsum([0, *lengths])
    arrays = inputs(sum(lengths))
    wanted = (
        jax.jit(reference_delta_rule)(*arrays, np.concatenate([np.arange(length) for length in lengths])),
        jax.jit(lambda x: plain_convolution(x, WEIGHT, lengths))(arrays[2].reshape(-1, CHANNELS)),
    )
    layout = tiny.layout(platform=platform, **({"tensor": 2} if jax.device_count() > 1 else {}))
    size = CacheSize(0, 0, 5)
    described = describe_delta_rule(size, HEADS, KEY_DIM, VALUE_DIM), describe_convolution(size, CHANNELS, TAPS, layout)
    cache = [layout.put(np.full(array.shape, 7, array.dtype), *array.axes) for array in described]  # left by others

    @jax.jit
    def run(arrays, batch, states, recent):
        out, states = cached_delta_rule(*arrays, batch, states, layout)
        convolved, recent = cached_convolution(arrays[2].reshape(-1, CHANNELS), WEIGHT, batch, recent, layout)
        return (out, convolved), (states, recent)

    # Each slot's sequence, first position and end. Padding points at the state of sequence 2.
    prefills = [[(2, 0, 1), (1, 0, 66), (0, 0, 61)], [(0, 61, 148), (1, 66, 68)]]
    decodings = [[(0, 148, 149), (1, 68, 69), (2, 1, 2)], [(3, 0, 1), (2, 2, 3), (1, 69, 70), (0, 149, 150)]]
    for spans in (*prefills, *decodings):
        decoding = spans in decodings
        tokens = 6 if decoding else 128
        by_token = [(slot, n, p) for slot, (n, start, end) in enumerate(spans) for p in range(start, end)]
        slots, sequences, positions = np.pad(np.int32(by_token), ((0, tokens - len(by_token)), (0, 0))).T
        live = np.arange(tokens) < len(by_token)
        states = np.pad(places[[sequence for sequence, _, _ in spans]], (0, 6 - len(spans)))
        slots = np.arange(6) if decoding else slots
        batch = PagedBatch(slots, positions, slots, live, np.zeros((6, 1), int), states, states if decoding else None)
        rows = firsts[sequences] + positions
        if decoding:  # a pass in which every slot has finished
            _, cache = run([x[rows] for x in arrays], batch._replace(live=live & False), *cache)
        got, cache = run([x[rows] for x in arrays], batch, *cache)
        tiny.assert_close([np.asarray(x)[live] for x in got], [np.asarray(x)[rows[live]] for x in wanted], 2e-5)
    assert all((np.asarray(array)[3] == 7).all() for array in cache)


def at_full_size(layout, tokens):
    """The gradient of one of Qwen3.5-9B's layers."""
    keys, values = (jax.ShapeDtypeStruct((tokens, heads, 128), layout.dtype) for heads in (16, 32))
    gates = jax.ShapeDtypeStruct((tokens, 32), jnp.float32)
    gradient = jax.grad(lambda arrays, positions: packed_delta_rule(*arrays, positions, layout).sum())
    return jax.jit(gradient).trace((keys, keys, values, gates, gates), jax.ShapeDtypeStruct((tokens,), jnp.int32))


def test_at_32k_tokens_the_backward_pass_holds_less_than_a_state_for_each_chunk():
    memory = at_full_size(tiny.layout(), 32768).lower().compile().memory_analysis()
    print(memory.temp_size_in_bytes / 2**30)
    assert memory.temp_size_in_bytes < 32768 // 64 * 32 * 128 * 128 * 4


@pytest.mark.skipif(jax.device_count() < 4, reason="needs many devices")
def test_context_shards_exchange_only_a_state_for_each_part_of_a_row():
    layout = dataclasses.replace(tiny.layout(dtype="bfloat16", context=4), platform="tpu")
    program = at_full_size(layout, 131072).lower(lowering_platforms=("tpu",)).as_text()
    (gather,) = (line for line in program.splitlines() if "stablehlo.all_gather" in line)
    assert gather.endswith("-> tensor<4x2x32x128x256xf32>")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels themselves run here")
def test_decoding_lowers_to_a_kernel_that_updates_the_states_in_place(monkeypatch):
    pretend_to_have_chips(monkeypatch)
    layout = dataclasses.replace(tiny.layout(dtype="bfloat16"), platform="tpu")
    keys, values = (jax.ShapeDtypeStruct((256, heads, 128), layout.dtype) for heads in (16, 32))
    gates = jax.ShapeDtypeStruct((256, 32), jnp.float32)
    by_slot = np.zeros(256, np.int32)
    batch = PagedBatch(by_slot, by_slot, by_slot, by_slot > 0, by_slot[:, None], by_slot, by_slot)
    states = jax.ShapeDtypeStruct((640, 32, 128, 128), jnp.float32)
    run = jax.jit(lambda *arguments: cached_delta_rule(*arguments, layout))
    program = run.trace(keys, keys, values, gates, gates, batch, states).lower(lowering_platforms=("tpu",)).as_text()
    assert "output_operand_alias" in program and "256x32x128x128" not in program

"""What is particular to GPUs: the tiles of attention, lowering for CUDA, and the check of the kernels at start-up."""

import dataclasses
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config import Config, ModelConfig
from jaxrl.errors import UserError
from jaxrl.kernels import gathered, gpu_libraries
from jaxrl.kernels.attention import packed_attention, reference_attention
from jaxrl.kernels.mask import Queries
from jaxrl.models import kernel_checks
from jaxrl.parallel.sharding import row_order
from jaxrl.planning import shapes
from tests import tiny, tiny_families
from tests.kernels.rows import packed_row, positions_of
from tests.kernels.triton_interpreter import needs_gpu_libraries

ON_CPU = jax.default_backend() == "cpu"


@pytest.mark.parametrize(
    ("platform", "dtype", "dim", "value_dim"),
    [
        ("gpu", "float32", 24, 16),
        ("fused", "float32", 24, 16),
        *[("fused", "bfloat16", *widths) for widths in [(64, 64), (128, 128), (192, 128), (256, 256)] if not ON_CPU],
    ],
)
def test_tiles_over_several_turns_join_into_the_reference(platform, dtype, dim, value_dim, monkeypatch):
    """The last response sees nothing in some tiles of its block. The row ends in part of a block."""
    unit = 1 if ON_CPU else 8  # On a CPU, tokamax's kernels are interpreted, so all is an eighth of its real size.
    monkeypatch.setattr(gathered, "KEY_BLOCK", 16 * unit)
    monkeypatch.setattr(gathered, "_SMALL_TILE", (32 * unit, 32 * unit))
    length = 144 * unit
    until = packed_row(length, [(20 * unit, [60 * unit, 1, 25 * unit]), (3, [30 * unit])])
    rng = np.random.default_rng(0)
    sizes = [(length, 2, dim), (length, 1, dim), (length, 1, value_dim), (2,), (length, 2, value_dim)]
    *arrays, d_out = (rng.normal(size=size).astype(np.float32) for size in sizes)
    options = {"scale": 0.1, "window": 45 * unit, "positions": positions_of(until)}
    layout = tiny.layout(platform=platform, dtype=dtype)

    def results(attend):
        out, pull = jax.vjp(attend, *arrays)
        return out, pull(d_out)

    def packed(q, k, v, sinks):
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return packed_attention(q, k, v, until, layout, sinks=sinks, **options).astype(jnp.float32)

    def plain(q, k, v, sinks):
        return reference_attention(q, k, v, until, sinks=sinks, **options)

    run = jax.jit(results, static_argnums=0)
    tiny.assert_close(run(packed), run(plain), 1e-5 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize(
    ("length", "groups", "context", "most_keys"),
    [
        (8192, [(200, [1990] * 4)], 1, 1800),
        (32768, [(200, [2048] * 8)] * 2, 1, 2300),
        (32768, [(200, [2048] * 8)] * 2, 4, 2600),
        (32768, [(0, [32768])], 1, 17000),
    ],
)
def test_the_keys_scored_follow_the_sequences_and_not_the_row(length, groups, context, most_keys):
    until = packed_row(length, groups)
    lay_out = jax.jit(lambda places: gathered.lay_out(Queries(places), until, None, 2**16 // 12))
    for places in row_order(length, context).reshape(context, -1):
        schedule = lay_out(places).schedule
        query_blocks, _, per_tile = schedule.key_blocks.shape
        keys = int(schedule.turns) * len(schedule.first_tiles) * per_tile * gathered.KEY_BLOCK / query_blocks
        print(f"{keys:.0f} keys scored for each query, of which it sees {positions_of(until)[places].mean() + 1:.0f}")
        assert keys <= most_keys


def test_a_layer_that_keeps_its_attention_does_not_run_the_tiles_again():
    def loops(policy):
        def layer(x):
            return jnp.square(packed_attention(x, x, x, np.full(256, 255), tiny.layout(platform="gpu"))).sum()

        gradient = jax.value_and_grad(jax.checkpoint(layer, policy=policy))
        return jax.jit(gradient).lower(jnp.zeros((256, 1, 16))).as_text().count("stablehlo.while")

    assert (loops(None), loops(jax.checkpoint_policies.save_only_these_names("attention"))) == (3, 2)


@needs_gpu_libraries
@pytest.mark.skipif(not ON_CPU or not find_spec("jax_cuda13_plugin"), reason="needs jax-cuda13-plugin, and no GPU")
def test_the_step_and_the_sampler_lower_for_an_h100():
    command = [sys.executable, "-m", "tests.kernels.cuda_lowering", "9.0", "step", "sampler", "delta-rule"]
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    step, sampler, delta_rule = map(json.loads, done.stdout.splitlines())
    assert step["mosaic_calls"] >= 3 + 3 * 3  # attention's, and those of each of an expert's matrices
    assert not step["triton_shared_bytes"]
    assert set(sampler["triton_shared_bytes"]) == {"_attend_to_part", "_multiply_tile"}
    assert delta_rule["in_place"]


@pytest.mark.parametrize("platform", ["fused"])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
def test_working_kernels_pass_the_check_at_start_up(platform, family, caplog):
    caplog.set_level("INFO", "jaxrl")
    kernel_checks.check_sampling_kernels(tiny_families.model(family, platform=platform))
    assert ("latent attention" if family == "deepseek_v3" else "the delta rule") in caplog.text


@pytest.mark.skipif(not ON_CPU, reason="here the kernels can start")
def test_a_kernel_that_cannot_start_is_named_with_the_setting(monkeypatch):
    """No CPU can start one, with or without the libraries."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UserError, match=r"for attention fails on this cpu\. Set model\.gpu_kernels=xla .* not start"):
        kernel_checks.check_training_kernels(tiny.model(platform="fused", dtype="bfloat16"))


@pytest.mark.parametrize("error", [0.3, np.nan])
def test_a_kernel_with_a_wrong_result_is_refused(error, monkeypatch):
    def attend(layout, q, k, v):
        return q * (1 + error if layout.fused_on_gpu else 1) + k + v

    monkeypatch.setattr(kernel_checks, "_attend", attend)
    with pytest.raises(UserError, match=r"model\.gpu_kernels=xla .* differs"):
        kernel_checks.check_training_kernels(tiny.model(platform="fused", dtype="bfloat16"))


@pytest.mark.parametrize(
    ("setting", "missing", "is_fused"), [("fused", [], True), ("fused", ["tokamax"], False), ("xla", [], False)]
)
def test_a_gpu_takes_the_plain_kernels_when_told_to_or_with_a_warning(setting, missing, is_fused, monkeypatch, caplog):
    @dataclasses.dataclass
    class Gpu:
        platform: str = "gpu"

    monkeypatch.setattr(shapes, "build_mesh", lambda *_: tiny.layout().mesh)
    monkeypatch.setattr(gpu_libraries, "missing_packages", lambda: missing)
    monkeypatch.setattr(shapes, "uses_fused_kernels", gpu_libraries.uses_fused_kernels.__wrapped__)
    model = shapes.build_model(Config(model=ModelConfig(gpu_kernels=setting)), tiny.model().arch, [Gpu()])
    assert model.layout.fused_on_gpu == is_fused
    assert ("Python 3.12" in caplog.text and "without tokamax" in caplog.text) == bool(missing)

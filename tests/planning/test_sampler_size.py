"""The sampler's sizes for each kind of cache. Nothing compiles."""

import math

import jax
import numpy as np
import pytest

from jaxrl.config import Config, RolloutConfig
from jaxrl.errors import UserError
from jaxrl.planning.sampler_size import least_cache_bytes, sampler_memory, sampler_spec, sequence_bytes
from jaxrl.samplers.embedded.programs import describe_cache
from jaxrl.telemetry.chips import GIB
from tests import tiny_families


def spec_for(model, longest, cache_bytes=0.0):
    return sampler_spec(Config(rollout=RolloutConfig(cache_gib=cache_bytes / GIB)), model, longest, ())


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("case", ["mistral", "gpt_oss", "gemma4", "deepseek_v3", "qwen3_5"])
def test_the_plan_counts_the_arrays_that_the_sampler_allocates_and_fills_its_budget(case, platform):
    model = tiny_families.model(case, platform=platform)
    least = least_cache_bytes(model, spec_for(model, 32768))
    for budget in (1.001 * least, 5 * least, 5000 * least):
        spec = spec_for(model, 32768, budget)
        arrays = jax.tree.leaves(describe_cache(model, spec))
        allocated = sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)
        assert sampler_memory(model, spec)[0]["kv_cache"] == allocated
        assert 0.9 * budget < allocated <= budget
        assert spec.pages > spec.columns and spec.window_pages >= spec.most_window_columns
    with pytest.raises(UserError, match="cannot hold one sequence"):
        spec_for(model, 32768, least / 100)


def test_windowed_layers_take_the_same_memory_at_any_length():
    model = tiny_families.model("mistral")
    short, long = (spec_for(model, longest) for longest in (1024, 32768))
    assert sampler_memory(model, short)[0]["kv_cache"] == sampler_memory(model, long)[0]["kv_cache"]
    pages = 4  # of 16 tokens, for a window of 12 and a burst of 32
    assert sequence_bytes(model, long, 32768) == pages * 16 * model.arch.layers * 2 * 2 * 16 * 4


def test_a_window_that_no_sequence_outgrows_needs_no_second_pool():
    spec = spec_for(tiny_families.model("mistral"), 12)
    assert spec.window == spec.window_pages == 0


def test_latents_are_stored_once_and_borrowed_keys_not_at_all():
    deepseek, gemma = (tiny_families.model(case) for case in ("deepseek_v3", "gemma4"))
    assert sequence_bytes(deepseek, spec_for(deepseek, 64), 64) == 64 * 3 * (24 + 8) * 4
    assert [bool(layer) for layer in describe_cache(gemma, spec_for(gemma, 64))] == [True, True, False, False, False]

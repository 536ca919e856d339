import pytest

from jaxrl.learner.packing import pack
from jaxrl.telemetry.chips import chip_of
from jaxrl.telemetry.utilization import seconds_at_peak
from tests import tiny

# The tiny models: 2 layers of width 32, 4 query heads and 2 key-value heads of 16, and 96 words.
ATTENTION, HEAD = 2 * 32 * 64 + 2 * 32 * 32, 96 * 32
ADAPTERS = 4 * (2 * (32 + 64) + 2 * (32 + 32) + 3 * (32 + 64))


@pytest.mark.parametrize(
    ("family", "lora", "layer", "head"),
    [
        ("qwen3", 0, 6 * (ATTENTION + 3 * 32 * 64), 6 * HEAD),
        ("qwen3_moe", 0, 6 * (ATTENTION + 8 * 32 + 2 * 3 * 32 * 32), 6 * HEAD),
        ("qwen3", 4, 4 * (ATTENTION + 3 * 32 * 64) + 6 * ADAPTERS, 4 * HEAD),
    ],
)
def test_mfu_counts_real_tokens_and_active_weights(family, lora, layer, head):
    model = tiny.model(family, lora=lora, data=2)
    # The prompt's first 3 tokens are shared; the responses lie at positions 3-4 and 3-5.
    batch = pack([tiny.trajectory([1, 2, 3, 4], r) for r in ([5, 6], [7, 8, 9])], [1, -1], tiny.packing(model))
    assert seconds_at_peak(model, [batch]) is None
    keys_seen = (1 + 2 + 3) + (4 + 5) + (4 + 5 + 6)
    flops = 2 * (8 * layer + keys_seen * 3 * 2 * 2 * 64) + 5 * head
    assert seconds_at_peak(model, [batch], epochs=3, peak_tflops=1e-6) == pytest.approx(3 * flops / (2 * 1e6))


def test_chips_are_known_by_the_names_that_jax_gives_them():
    names = ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"]
    assert [chip_of(name).tflops for name in names] == [275, 197, 459, 918, 989, 756]
    assert chip_of("NVIDIA A100-SXM4-40GB").memory_gib == 40 and chip_of("cpu") is None

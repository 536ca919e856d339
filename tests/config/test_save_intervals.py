"""The full-size presets' save intervals, against the calculation in docs/recipes.md."""

import math

import pytest

from jaxrl.flags import load_config

DOLLARS_PER_GB_WRITTEN = 0.02 * 7 / 30  # kept for 7 days after it is deleted
DOLLARS_PER_CHIP_HOUR = 1
HOURS_BETWEEN_PREEMPTIONS = 6


@pytest.mark.parametrize(
    ("preset", "billions_trained", "chips"),
    [
        ("dapo:qwen3-8b", 8.2, 16),
        ("dapo:qwen3-30b-a3b", 30.5, 32),
        ("gspo:qwen3-30b-a3b", 30.5, 32),
        ("dapo:qwen2.5-32b", 32.8, 128),
        ("dapo:deepseek-v4-flash", 284, 64),
        ("delethink:r1-1.5b-24k", 1.8, 8),
        ("ppo:qwen2.5-1.5b-gsm8k", 3.1, 2),
        ("grpo:qwen2.5-3b-math", 0.12, 2),
    ],
)
def test_saves_and_lost_work_together_cost_near_the_least(preset, billions_trained, chips):
    def dollars_an_hour(hours):
        saves = 12 * billions_trained * DOLLARS_PER_GB_WRITTEN / hours
        return saves + chips * DOLLARS_PER_CHIP_HOUR * hours / 2 / HOURS_BETWEEN_PREEMPTIONS

    checkpoint = load_config(preset).checkpoint
    assert checkpoint.every_seconds and (checkpoint.every or math.inf) >= 50, "steps must not set the pace"
    least = min(dollars_an_hour(minutes / 60) for minutes in range(1, 600))
    assert dollars_an_hour(checkpoint.every_seconds / 3600) < 1.5 * least

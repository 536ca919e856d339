"""The warnings, on made-up histories of runs."""

import logging

import numpy as np
import pytest

from jaxrl.flags import load_config
from jaxrl.telemetry.alarms import Alarms

MIXED, WRONG, RIGHT = [0, 1] * 4, [0] * 8, [1] * 8


@pytest.fixture
def warnings(monkeypatch):
    """Plays steps to the alarms, and returns the step and the text of each warning."""

    def play(steps, *flags, recipe="dapo", history=()):
        alarms, given = Alarms(load_config(recipe, [f"--config.{flag}" for flag in flags]), history), []
        monkeypatch.setattr(logging.getLogger("jaxrl"), "warning", lambda text: given.append((line["step"], text)))
        for number, (line, rewards) in enumerate(steps, len(history) + 1):
            line["step"] = number
            alarms.check_groups(line, rewards)
            alarms.check_metrics(line)
        return given

    return play


def step(rewards=(MIXED,) * 4, kept=4, truncated=0.0, entropy=0.5, gap=1e-6, **more):
    line = {"groups/kept": kept, "response/truncated": truncated, "reward/accuracy": np.mean(rewards)}
    return line | {"entropy": entropy, "mismatch/mean_logprob_gap": gap} | more, rewards


def test_a_small_run_that_starts_badly_and_learns_gets_no_warning(warnings):
    """Like the default recipe, it starts with 78% cut off. Two steps are unlucky, and most are short of groups."""
    kept, cut_off = [3, 0, 0, 2, 4, 3, 2, 3, 4, 3, 3, 2, 2, 3, 1, 3], np.linspace(0.78, 0.01, 16)
    steps = [
        step([MIXED] * k + [WRONG] * (12 - k), k, cut_off[i], entropy=1.5 * 0.8**i if k else None)
        for i, k in enumerate(kept)
    ]
    assert warnings(steps) == []


def test_a_long_run_with_spikes_and_a_slow_fall_in_entropy_gets_no_warning(warnings):
    steps = [step(entropy=0.6 - i / 1000, gap=0.01 + i / 50_000) for i in range(400)]
    steps[::7] = [step([WRONG] * 12, 0, truncated=0.9, entropy=0.001, gap=1.0) for _ in steps[::7]]
    assert warnings(steps) == []


@pytest.mark.parametrize(
    ("rewards", "truncated", "setting"),
    [
        (WRONG, 0.0, "reward.name"),
        (WRONG, 0.8, "rollout.max_new_tokens=16"),
        (RIGHT, 0.0, "data.train"),
        ([0.2, 0.3] * 4, 0.0, "algorithm.dynamic_sampling=false"),
    ],
)
def test_no_signal_names_its_cause_and_is_repeated_rarely(warnings, rewards, truncated, setting):
    given = warnings([step([rewards] * 12, 0, truncated) for _ in range(60)])
    assert [number for number, _ in given] == [3, 53]
    assert "no learning signal" in given[0][1] and setting in given[0][1]


def test_no_signal_is_judged_by_what_the_algorithm_compares(warnings):
    alike = [step([WRONG, RIGHT] * 16, 32, grad_norm=1.0)]
    assert "no learning signal" in warnings(alike, "kl.coef=0.1", recipe="grpo")[0][1]
    assert warnings(alike, recipe="ppo") == []
    assert warnings(alike, "algorithm.advantage=none", "distill.teacher=big", recipe="grpo") == []


def test_a_large_batch_that_is_mostly_cut_off_is_warned_of_at_once(warnings):
    steps = [step([MIXED] * 128, truncated=0.6)]
    assert "60% of responses were cut off at rollout.max_new_tokens=16" in warnings(steps)[0][1]
    assert "delethink.chunks" in warnings(steps, recipe="delethink")[0][1]
    assert [number for number, _ in warnings([step(truncated=0.6) for _ in range(40)])] == [32]


def test_refills_that_keep_running_out_are_named(warnings):
    ((number, text),) = warnings([step(kept=2) for _ in range(10)])
    assert number == 8 and "algorithm.max_refills" in text


def test_entropy_collapse_is_measured_from_before_a_resume(warnings):
    collapsed = [step(entropy=0.02) for _ in range(30)]
    ((number, text),) = warnings(collapsed, history=[step()[0]] * 100)
    assert number == 106 and "from 0.5 to 0.02" in text and "algorithm.clip_high" in text
    assert warnings(collapsed) == []


def test_a_growing_gap_names_what_would_help_this_run(warnings):
    def growing(**more):
        return [step(gap=0.01 * 1.05**i, **more) for i in range(60)]

    ((number, text),) = warnings(growing(), "rollout.engine=sglang", "rollout.max_staleness=2")
    assert number == 39 and "rollout.max_staleness" in text and "routing_replay" not in text
    ((_, text),) = warnings(growing(**{"moe/max_load": 2}))
    assert "algorithm.routing_replay" in text and "max_staleness" not in text


def test_a_gap_that_is_large_from_the_start_is_warned_of(warnings):
    given = warnings([step(gap=0.4) for _ in range(60)])
    assert [number for number, _ in given] == [3, 53] and "is 0.4 in step 3" in given[0][1]
    assert warnings([step(gap=0.04) for _ in range(60)]) == []

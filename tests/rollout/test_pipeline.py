"""Scheduling, with groups whose durations the test chooses."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.config import AlgorithmConfig, Config, RolloutConfig
from jaxrl.data.types import Problem
from jaxrl.rewards.types import Score
from jaxrl.rollout.draws import Draws
from jaxrl.rollout.mixture import Mixture
from jaxrl.rollout.pipeline import Pipeline
from jaxrl.rollout.types import Attempt, Group
from tests import tiny

TRAINING = 30  # turns of the event loop
PROBLEMS = [Problem(i, np.array([i]), "", {}) for i in range(1000)]


class Runner:
    def __init__(self, duration, uniform=lambda draw: False):
        self.duration, self.uniform, self.version, self.running = duration, uniform, 0, 0
        self.sampler, self.started, self.most = SimpleNamespace(ready=lambda _: asyncio.sleep(0)), {}, 0

    async def run(self, draws, key):
        ((draw, problem),) = draws
        self.started[draw], self.running = self.version, self.running + 1
        self.most = max(self.most, self.running)
        try:
            await turns(self.duration(draw))
        finally:
            self.running -= 1
        scores = [Score(0, correct, {}) for correct in (True, self.uniform(draw))]
        return [Group(draw, problem, tuple(Attempt(tiny.trajectory([1], [2]), "", score) for score in scores))]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def train(runner, steps, first=1, draws=Draws(), last=None, refills=100, **rollout):  # noqa: B008
    """Returns each step's collection, and the ages of its groups."""

    async def run():
        algorithm = AlgorithmConfig(dynamic_sampling=True, max_refills=refills)
        config = Config(steps=steps, rollout=RolloutConfig(prompts_per_step=3, **rollout), algorithm=algorithm)
        pipeline, made = Pipeline(runner, Mixture({"": PROBLEMS}, config, draws), config), []
        for step in range(first, (last or steps) + 1):
            runner.version = step - 1
            out = await asyncio.wait_for(pipeline.collect(step), 20)
            made.append((out, {group.draw: step - 1 - runner.started[group.draw] for group in out.kept}))
            await turns(TRAINING)
        await pipeline.close()
        return made

    return asyncio.run(run())


def test_a_straggler_is_overtaken_as_long_as_its_age_allows_and_then_waited_for():
    runner = Runner(lambda draw: 2000 if draw == 1 else 5)
    ages = [ages for _, ages in train(runner, 6, max_staleness=2)]
    assert [1 in step for step in ages] == [False, False, True, False, False, False]
    assert ages[2][1] == 2 == max(age for step in ages for age in step.values())
    assert sorted(draw for step in ages for draw in step) == sorted(runner.started) == list(range(18))


def test_staleness_0_leaves_nothing_running():
    runner = Runner(lambda draw: 50 - draw)
    made = train(runner, 3)
    assert [ages for _, ages in made] == [dict.fromkeys(range(3 * i, 3 * i + 3), 0) for i in range(3)]
    assert [out.draws for out, _ in made] == [Draws(3), Draws(6), Draws(9)]


def test_oversampling_aborts_the_slowest_draws_it_again_and_then_drops_it():
    runner = Runner(lambda draw: 10**9 if draw == 1 else 5)
    (first, ages), (second, _) = train(runner, 2, oversample=1)
    assert (sorted(ages), first.aborted, first.draws) == ([0, 2, 3], 1, Draws(4, (1,)))
    assert (second.draws, [group.draw for group in second.slow], runner.running) == (Draws(7), [1], 0)


def test_a_step_goes_ahead_short_when_its_refills_run_out():
    ((out, _),) = train(Runner(lambda draw: 5, lambda draw: draw != 1), 1, refills=1)
    assert ([group.draw for group in out.kept], len(out.uniform), out.refills) == ([1], 8, 6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 3), st.integers(0, 2), st.integers(0, 2), st.integers(1, 6), st.integers(0, 99))
def test_ages_are_bounded_and_each_draw_is_settled_once_across_a_resume(staleness, extra, refills, stop, seed):
    rng = np.random.default_rng(seed)
    durations, uniform = rng.lognormal(3, 1.2, 1000).astype(int), rng.random(1000) < 0.4
    options = {"max_staleness": staleness, "oversample": extra, "refills": refills}
    runner = Runner(durations.__getitem__, uniform.__getitem__)
    made = train(runner, 7, last=stop, **options)
    made += train(runner, 7, first=stop + 1, draws=made[-1][0].draws, **options)
    draws = made[-1][0].draws
    settled = Counter(group.draw for out, _ in made for group in (*out.kept, *out.uniform, *out.slow))
    assert settled == Counter(set(range(draws.cursor)) - set(draws.unused))
    assert all(0 <= age <= staleness for _, ages in made for age in ages.values())
    assert runner.most <= 3 * (1 + staleness) + extra
    assert all(len(out.kept) == 3 or len(out.uniform) > 6 * refills for out, _ in made)
    assert extra or not any(out.aborted or out.surplus for out, _ in made)

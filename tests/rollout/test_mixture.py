"""Which problem each draw names, with groups whose outcomes the test chooses."""

import asyncio
import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from jaxrl.config import AlgorithmConfig, Config, CurriculumConfig, DataConfig, RolloutConfig
from jaxrl.data.generated import GeneratedProblems, held_out_rows
from jaxrl.data.problems import load_problems
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped, UserError
from jaxrl.rewards.types import Score
from jaxrl.rollout.collection import Rounds
from jaxrl.rollout.draws import Draws, problem_of
from jaxrl.rollout.mixture import Mixture
from jaxrl.rollout.types import Attempt, Group
from tests import tiny

SAMPLES = 8


def problems(count):
    return [Problem(i, np.array([i]), "", {}) for i in range(count)]


class Policy:
    """Always solves the even problems, and each odd one half of the time."""

    async def run(self, draws, key):
        return [self.group(draw, problem) for draw, problem in draws]

    def group(self, draw, problem):
        correct = (np.random.default_rng(draw).random(SAMPLES) < 0.5) | (problem.index % 2 == 0)
        trajectory = tiny.trajectory([1], [2])
        return Group(draw, problem, tuple(Attempt(trajectory, "", Score(c, c, {})) for c in correct.tolist()))


def configure(curriculum, **sections):
    rollout = RolloutConfig(prompts_per_step=8, samples_per_prompt=SAMPLES)
    algorithm = AlgorithmConfig(dynamic_sampling=True)
    return Config(rollout=rollout, algorithm=algorithm, curriculum=CurriculumConfig(curriculum), **sections)


def collect(sources, config, steps, after=None):
    saved = (after.draws, json.loads(json.dumps(after.mixture))) if after else ()
    rounds = Rounds(Policy(), Mixture(sources, config, *saved), config)
    return [asyncio.run(rounds.collect(step)) for step in range(steps)]


def named(collections):
    return [[(group.draw, group.problem.task, group.problem.index) for group in each.sampled] for each in collections]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0, 0.1, 1, 2.5, 7, 100]), min_size=1, max_size=5).filter(any))
def test_every_task_stays_near_its_share_at_every_draw(weights):
    config = Config(tasks={f"t{i}": {"weight": weight} for i, weight in enumerate(weights)})
    mixture = Mixture(dict.fromkeys(config.tasks, problems(7)), config)
    drawn = Counter()
    for draw in range(300):
        drawn[mixture.problem(draw).task] += 1
        for i, weight in enumerate(weights):
            assert abs(drawn[f"t{i}"] - (draw + 1) * weight / sum(weights)) < 1.5 * bool(weight) + 1e-9


def test_a_checkpoint_of_the_first_release_goes_on_in_its_order():
    mixture = Mixture({"": problems(10)}, Config(), Draws(25, (21, 23)))
    draws = [21, 23, *range(25, 40)]
    assert [mixture.problem(draw).index for draw in draws] == [problem_of(n, 10, 0, DataConfig()) for n in draws]


def test_the_curriculum_needs_30_per_cent_fewer_samples_for_each_kept_group():
    def sampled_per_kept(curriculum):
        collections = collect({"": problems(200)}, configure(curriculum), steps=120)
        return sum(len(each.sampled) for each in collections) / sum(len(each.kept) for each in collections)

    with_it = sampled_per_kept(True)
    without = sampled_per_kept(False)
    print(f"{with_it:.2f} groups sampled for each that is kept, against {without:.2f}")
    assert with_it < 0.7 * without


def test_pass_rates_follow_the_groups_and_solved_problems_still_come_back():
    config = configure(True)
    mixture = Mixture({"": problems(20)}, config)
    rounds = Rounds(Policy(), mixture, config)
    wanted = {}
    visits = Counter()
    for step in range(150):
        for group in sorted(asyncio.run(rounds.collect(step)).scored, key=lambda group: group.draw):
            share = np.mean(group.correct)
            wanted[group.problem.index] = (wanted.get(group.problem.index, share) + share) / 2
            visits[group.problem.index % 2] += 1
    assert mixture.pass_rates("") == pytest.approx(wanted, abs=2e-3)
    assert visits[0] / visits[1] == pytest.approx(config.curriculum.draw_solved, abs=0.04)
    assert mixture.take_metrics()["curriculum/solved"] == 0.5


@pytest.fixture(scope="module")
def generated(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)

    def load(rows, name, report):
        return load_problems(rows, "train", DataConfig(max_prompt_tokens=20), tokenizer, setting=name, report=report)

    return partial(GeneratedProblems, run_seed=0, load=load)


def row(seed):
    return {"question": "too long " * 9 if seed % 5 == 4 else str(seed), "answer": seed}


def rows():
    yield from map(row, range(50))


@pytest.mark.parametrize("generator", [row, rows])
def test_a_resume_draws_what_an_unbroken_run_does(generated, generator):
    config = configure(True, tasks={"listed": {"weight": 2}, "generated": {"weight": 1}})

    def sources():
        return {"listed": problems(12), "generated": generated(generator)}

    whole = collect(sources(), config, steps=30)
    assert any(each.draws.unused for each in whole)
    for stop in range(0, 29, 3):
        assert named(collect(sources(), config, 29 - stop, after=whole[stop])) == named(whole[stop + 1 :])
    made = {
        group.problem.index: group.problem.answer for each in whole for group in each.sampled if group.problem.answer
    }
    assert len(made) > 60
    assert made == {i: str(i if generator is row else i % 50) for i in range(max(made) + 1) if i % 5 != 4}


def test_held_out_rows_have_other_seeds():
    assert [each["answer"] for each in held_out_rows(row, 2)] == [2**31 - 1, 2**31 - 2]


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        (lambda seed: 1 / 0, r"generator .*<lambda> failed: ZeroDivisionError.*test_mixture.py, line"),
        (lambda seed: "What?", "a row must be a dict"),
        (lambda: row(0), "must take a seed"),
        (lambda: iter(()), "yields no rows"),
    ],
)
def test_a_bad_generator_is_named_at_the_start(generated, generator, message):
    with pytest.raises(UserError, match=message):
        generated(generator)


def test_a_generator_that_fails_later_stops_the_run(generated):
    source = generated(lambda seed: row(seed) if seed < 40 else {}["gone"])
    with pytest.raises(Stopped, match="KeyError: 'gone'"):
        source.at(32)

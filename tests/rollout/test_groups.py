import asyncio

import numpy as np
import pytest

from jaxrl.config import AlgorithmConfig, Config, DataConfig
from jaxrl.data.types import Problem
from jaxrl.learner.batches import make_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.rewards.types import Score
from jaxrl.rollout.collection import Rounds
from jaxrl.rollout.draws import Draws, problem_of
from jaxrl.rollout.mixture import Mixture
from jaxrl.rollout.types import Attempt, Group
from jaxrl.trainer.evaluation import pass_at_k
from tests import tiny

PROBLEMS = [Problem(i, np.array([i]), "", {}) for i in range(10)]


def group(draw, outcomes, lengths=(1, 1)):
    """Rewards differ even where outcomes do not."""
    scores = [None if outcome is None else Score(outcome + i / 10, outcome, {}) for i, outcome in enumerate(outcomes)]
    attempts = [Attempt(tiny.trajectory([1], [2] * n), "", score) for n, score in zip(lengths, scores, strict=True)]
    return Group(draw, PROBLEMS[0], tuple(attempts))


class Scripted:
    def __init__(self, outcomes):
        self.outcomes, self.rounds = outcomes, []

    async def run(self, draws, key):
        self.rounds.append([draw for draw, _ in draws])
        return [group(draw, self.outcomes(draw)) for draw, _ in draws]


def run(outcomes, draws=Draws(), **algorithm):  # noqa: B008
    runner = Scripted(outcomes)
    config = Config(algorithm=AlgorithmConfig(**algorithm))
    result = asyncio.run(Rounds(runner, Mixture({"": PROBLEMS}, config, draws), config).collect(1))
    return result, runner.rounds


def test_dynamic_sampling_asks_for_twice_the_shortfall_and_returns_the_surplus():
    result, rounds = run(lambda draw: (True, draw in (0, 2, 5)), dynamic_sampling=True)
    assert rounds == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [[g.draw for g in groups] for groups in (result.kept, result.uniform)] == [[1, 3, 4, 6], [0, 2, 5]]
    assert result.draws == Draws(8, (7,))
    assert run(lambda _: (True, False), result.draws)[1] == [[7, 8, 9, 10]]


def test_refills_are_bounded():
    result, rounds = run(lambda _: (False, False), dynamic_sampling=True, max_refills=2)
    assert (len(rounds), result.kept, result.draws) == (3, [], Draws(20))


def test_a_failed_reward_drops_its_group_which_is_replaced():
    result, _ = run(lambda draw: (False, None if draw == 1 else False))
    assert [[g.draw for g in groups] for groups in (result.kept, result.failed)] == [[0, 2, 3, 4], [1]]


def test_each_epoch_draws_every_problem_in_a_new_order():
    first, second = ([problem_of(10 * epoch + i, 10, 0, DataConfig()) for i in range(10)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second != [problem_of(10 + i, 10, 1, DataConfig()) for i in range(10)]


def test_draws_with_replacement_are_uniform_and_have_no_epochs():
    drawn = [problem_of(draw, 10, 0, DataConfig(replacement=True)) for draw in range(2000)]
    assert np.bincount(drawn) == pytest.approx([200] * 10, abs=45)
    # Ten independent draws hold 10 (1 - 0.9^10) = 6.5 different problems; an epoch holds 10.
    assert np.mean([len(set(ten)) for ten in np.reshape(drawn, (-1, 10))]) == pytest.approx(6.5, abs=0.3)


def test_overlong_shaping_reaches_the_advantages_and_mini_batches_hold_whole_groups():
    config = Config(algorithm=AlgorithmConfig(overlong_buffer=8, mini_batches=2))
    config.rollout.samples_per_prompt = 2
    groups = [group(0, (True, True), (8, 12)), group(1, (True, True), (8, 8)), group(2, (True, False), (16, 1))]
    batches, penalty = make_batches(groups, 1, config, PackingSpec(64, 1, None, 4, 17, 96))
    assert [np.sign(batch.advantages).tolist() for batch in batches] == [[1, -1, -1, 1], [-1, 1, 0, 0]]
    assert penalty == (0.5 + 1) / 6


def test_regrouping_saves_micro_batches_and_keeps_each_group_whole_with_its_own_rewards():
    config = Config(algorithm=AlgorithmConfig(mini_batches=4))
    config.rollout.prompts_per_step, config.rollout.samples_per_prompt = 64, 2
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.arange(1, 129)).reshape(64, 2)  # a length names its trajectory
    groups = [group(i, (i % 3 > 0, i % 2 > 0), pair) for i, pair in enumerate(lengths)]

    def made(regroup):
        batches, _ = make_batches(groups, 1, config, PackingSpec(256, 4, None, 32, 129, 96, regroup=regroup))
        for batch in batches:
            assert (np.bincount(batch.micro.trajectory[batch.micro.loss_mask]) == batch.lengths).all()
        pairs = [np.stack([b.lengths, b.rewards, b.advantages], 1).reshape(16, 6).tolist() for b in batches]
        return sum(batch.count for batch in batches), [pair for each in pairs for pair in each]

    (before, drawn), (after, regrouped) = made(False), made(True)
    assert [[pair[0], pair[3]] for pair in drawn] == lengths.tolist()
    assert sorted(regrouped) == sorted(drawn)
    assert before > after == np.ceil(lengths.sum() / (4 * 256))


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at_k(4, 0, 4) == 0

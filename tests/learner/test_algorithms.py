"""Whole steps, from scored groups to Adam's state, against `plain`.

With no clipping, Adam's first moment is linear in the raw gradient of every update, so a wrong scale shows in it.
"""

import dataclasses
import json

import jax
import numpy as np
import pytest

from jaxrl.checks import check_config
from jaxrl.config import (
    AlgorithmConfig,
    Config,
    CriticConfig,
    DistillConfig,
    ImportanceConfig,
    KLConfig,
    MeshConfig,
    OptimizerConfig,
    RolloutConfig,
)
from jaxrl.data.types import Problem
from jaxrl.errors import UserError
from jaxrl.learner.batches import make_batches
from jaxrl.learner.objectives import BUILT_IN, check_objective
from jaxrl.models.critic import Critic
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes
from jaxrl.rewards.types import Score
from jaxrl.rollout.types import Attempt, Group, Trajectory
from jaxrl.samplers.types import Sequence
from jaxrl.telemetry.summaries import update_metrics
from tests import tiny
from tests.learner import plain

many_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
NEW_TOKENS, SEEDS = 90, {"critic": 1, "reference": 2, "teacher": 3}
OBJECTIVES = """
def bold(tokens, scale):
    return {"loss": -scale * tokens.advantages * tokens.logprobs * tokens.entropy, "doubled": 2 * tokens.entropy}

def averaged(tokens):
    return tokens.logprobs.mean()

def broken(tokens):
    return tokens.rewards
"""


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    (folder / "config.json").write_text(json.dumps(tiny.hf_config("llama")))
    return str(folder)


@pytest.fixture(scope="module")
def objectives(tmp_path_factory):
    file = tmp_path_factory.mktemp("objectives") / "mine.py"
    file.write_text(OBJECTIVES)
    return file


def adam(rate):
    """A large epsilon keeps an update smooth in the gradient."""
    return OptimizerConfig(learning_rate=rate, b1=0.5, eps=0.1, clip_norm=None)


def scored_groups(config, policy, own_temperatures):
    """Very unequal lengths, tool output, and a sampler that disagrees with the trainer."""
    rng, groups = np.random.default_rng(0), []

    def sequence(prompt):
        length = rng.choice([1, 4, 25, 70, NEW_TOKENS], p=[0.1, 0.1, 0.2, 0.3, 0.3])
        mask, zeros = np.ones(length, bool), np.zeros(length, np.int32)
        mask[length // 3 : length // 2] = False
        response = rng.integers(tiny.VOCAB, size=length, dtype=np.int32)
        made = Sequence(prompt, response, zeros, mask, zeros, "length" if rng.random() < 0.2 else "stop")
        if own_temperatures and rng.random() < 0.7:
            made = dataclasses.replace(made, temperatures=rng.choice([0, 0.5, 1.5], length).astype(np.float32))
        ids = plain.ids_of(made)
        temperatures = plain.temperatures_of(made, config.rollout.temperature)
        true = plain.picked(plain.distribution(policy, ids, temperatures), ids)[len(prompt) - 1 :]
        return dataclasses.replace(made, logprobs=true[:length] + rng.normal(rng.normal(0, 0.3), 0.3, length))

    for draw, length in enumerate([20, 1, 9, 24]):
        prompt, attempts = rng.integers(tiny.VOCAB, size=length, dtype=np.int32), []
        for _ in range(3):
            carries = [rng.integers(tiny.VOCAB, size=6) for _ in range(rng.integers(config.rollout.max_sequences))]
            made = [sequence(np.append(prompt, carry).astype(np.int32)) for carry in ([], *carries)]
            turns = sum(1 if each.loss_mask.all() else 2 for each in made) if config.critic.enabled and draw % 2 else 0
            score = Score(float(draw and rng.normal()), True, {}, tuple(np.linspace(-1, 2, turns).tolist()))
            attempts.append(Attempt(Trajectory(tuple(made)), "", score))
        groups.append(Group(draw, Problem(draw, prompt, "", {}), tuple(attempts)))
    return groups


class Both:
    """The learner and the plain trainer, with the same weights, settings and groups."""

    def __init__(self, sequences=1, objective=None, own_temperatures=False, **sections):
        rollout = RolloutConfig(samples_per_prompt=3, max_new_tokens=NEW_TOKENS, temperature=0.7)
        if sequences > 1:
            rollout.episode, rollout.max_sequences = "mine.py:episode", sequences
        self.config = config = Config(rollout=rollout, optimizer=adam(0.01), **sections)
        config.data.max_prompt_tokens = 30
        config.memory.tokens_per_device = 256  # so that there are several micro-batches
        check_config(config)
        devices = jax.devices()[: (config.mesh.replica or 1) * config.mesh.tensor * config.mesh.context]
        model = shapes.build_model(config, read_architecture(tiny.hf_config("qwen3")), devices)
        self.spec = shapes.packing_spec(config, model, 30)
        self.learner = tiny.learner(model, config, self.spec, **SEEDS)

        alone = tiny.model()
        critic = Critic(alone.arch, alone.layout, alone.lora, "full")
        models = {"policy": alone, "reference": alone, "teacher": tiny.model("llama"), "critic": critic}
        weights = jax.device_get({role: tiny.params(each, SEEDS.get(role, 0)) for role, each in models.items()})
        self.groups = scored_groups(config, weights["policy"], own_temperatures)
        self.plain = plain.Trainer(config, sequences * NEW_TOKENS, weights, objective)

    def step(self, number=1, train_policy=True):
        """Checks the losses and the first moments, and returns what is logged."""
        batches, _ = make_batches(self.groups, number, self.config, self.spec, self.config.kl.coef)
        assert max(batch.count for batch in batches) > 1
        for batch in batches:
            self.learner.stage(batch)
        updates, state = self.learner.update(), self.learner.state
        for got, wanted in zip(updates, self.plain.step(self.groups, train_policy), strict=True):
            assert {name: got[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
        if train_policy:
            tiny.assert_close(state.adam.mu, self.plain.moments["policy"][0])
        if state.critic:
            tiny.assert_close(state.critic.adam.mu, self.plain.moments["critic"][0])
        return update_metrics(batches, updates)


def in_part(logged, *names):
    """A clip that is always or never reached would leave one of its branches untested."""
    assert all(0.02 < logged[name] < 0.9 for name in names), logged


def test_gspo_off_policy_with_entropy_k3_and_a_mask_over_several_sequences():
    algorithm = AlgorithmConfig(objective="gspo", clip_low=0.005, clip_high=0.005, reduction="trajectory_mean")
    algorithm.mini_batches, algorithm.entropy_coef, algorithm.mask_truncated = 2, 0.1, True
    importance = ImportanceConfig("sequence", "mask", 0.7, 1.3)
    logged = Both(3, algorithm=algorithm, importance=importance, kl=KLConfig(0.1, "k3", clamp=2.0)).step()
    in_part(logged, "clip_fraction", "mismatch/masked")


def test_cispo_with_a_constant_divisor_whitening_kl_in_the_reward_and_sampled_distillation(teacher):
    algorithm = AlgorithmConfig("mean", objective="cispo", clip_low=0.1, clip_high=0.05, reduction="constant")
    algorithm.mini_batches, algorithm.epochs, algorithm.whiten, algorithm.positive_only = 3, 1, True, True
    importance, kl = ImportanceConfig("token", "clip", 0.7, 1.3), KLConfig(0.01, "k1", placement="reward")
    both = Both(2, algorithm=algorithm, importance=importance, kl=kl, distill=DistillConfig(teacher, 0.3))
    del both.groups[1:3]  # a short step, with fewer groups than mini-batches
    in_part(both.step(), "clip_fraction", "mismatch/clipped")


@many_devices
def test_ppo_through_chunks_and_tools_after_the_critics_warm_up():
    algorithm = AlgorithmConfig("gae", gamma=0.99, gae_lambda=0.9, whiten=True, dual_clip=1.2, mini_batches=2, epochs=2)
    both = Both(
        3,
        algorithm=algorithm,
        critic=CriticConfig(enabled=True, value_clip=0.1, warmup_steps=1, optimizer=adam(0.003)),
        importance=ImportanceConfig("token", "mask", 0.7, 1.3),
        kl=KLConfig(0.02, "k2", placement="reward"),
        mesh=MeshConfig(tensor=2, context=2),
    )
    before = jax.tree.map(np.array, both.learner.state[:2])
    both.step(1, train_policy=False)
    jax.tree.map(np.testing.assert_array_equal, both.learner.state[:2], before)
    in_part(both.step(2), "clip_fraction", "critic/clip_fraction", "mismatch/masked")
    assert (both.learner.state.adam.count, both.learner.state.critic.adam.count) == (4, 8)


@many_devices
def test_a_users_objective_with_exact_divergences_and_a_token_mask(teacher, objectives):
    algorithm = AlgorithmConfig(std="population", objective=f"{objectives}:bold", reduction="trajectory_mean")
    algorithm.objective_args = {"scale": 0.25}
    logged = Both(
        objective=lambda logprobs, advantages, entropy: -0.25 * advantages * logprobs * entropy,
        algorithm=algorithm,
        importance=ImportanceConfig("token", "mask", 0.7, 1.3),
        kl=KLConfig(0.5, "exact", clamp=2.5),
        distill=DistillConfig(teacher, 0.3, "exact"),
        mesh=MeshConfig(replica=2, tensor=2),
    ).step()
    in_part(logged, "mismatch/masked")
    assert logged["objective/doubled"] == pytest.approx(2 * logged["entropy"]) and logged["kl"] < 2.49


@pytest.mark.parametrize(("kl", "distill"), [("k3", "exact"), ("exact", "sampled")])
def test_every_model_scores_a_token_at_the_temperature_that_sampled_it(teacher, kl, distill):
    Both(
        2,
        own_temperatures=True,
        algorithm=AlgorithmConfig(mini_batches=2, entropy_coef=0.1),
        kl=KLConfig(0.1, kl, clamp=5.0),
        distill=DistillConfig(teacher, 0.3, distill),
    ).step()


def test_responses_with_no_advantage_skip_the_model_and_change_nothing():
    algorithm = AlgorithmConfig("leave_one_out", positive_only=True, reduction="trajectory_mean")
    both = Both(3, algorithm=algorithm, importance=ImportanceConfig("product", "clip", 0.5, 2.0))
    sampled = sum(attempt.trajectory.length for group in both.groups for attempt in group.attempts)
    assert both.step()["tokens/packed"] < 0.7 * sampled


def test_an_objective_may_be_a_callable():
    check_objective(Config(algorithm=AlgorithmConfig(objective=lambda tokens: -tokens.advantages * tokens.logprobs)))
    with pytest.raises(UserError, match=r"<lambda> failed: AttributeError.*test_algorithms.py, line"):
        check_objective(Config(algorithm=AlgorithmConfig(objective=lambda tokens: tokens.rewards)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_file_of_built_in_objectives_can_be_chosen(name):
    config = Config(algorithm=AlgorithmConfig(objective=name))
    check_config(config)
    check_objective(config)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("averaged", "must return a loss for each token"),
        ("broken", r"AttributeError.*rewards.*mine.py, line 9"),
        ("bold", "scale"),
        ("absent", "no function `absent`"),
    ],
)
def test_a_users_mistakes_show_before_the_model_is_loaded(objectives, name, message):
    with pytest.raises(UserError, match=message):
        check_objective(Config(algorithm=AlgorithmConfig(objective=f"{objectives}:{name}")))

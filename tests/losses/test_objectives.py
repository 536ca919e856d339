import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses
from jaxrl.config import Config, ImportanceConfig, RolloutConfig
from jaxrl.learner.loss import importance
from jaxrl.learner.settings import StepSettings

seeds = pytest.mark.parametrize("seed", range(5))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.0, 2, -2, -2),
        (1.25, 2, -2.5, -2.5),  # past 1.2, but inside the higher clip
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1, -1),
        (0.5, -2, 1.6, 0),
        (5.0, -2, 10, 10),
        (11.0, -2, 20, 0),  # the dual clip
    ],
)
def test_clipped_surrogate(ratio, advantage, loss, slope):
    def objective(logprob):
        clips = {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 10.0}
        return losses.clipped_surrogate(logprob, jnp.array(0.0), jnp.array(advantage, float), **clips)

    (value, clipped), gradient = jax.value_and_grad(objective, has_aux=True)(jnp.log(ratio))
    assert (value, gradient) == pytest.approx((loss, slope), rel=1e-5)
    assert clipped == (slope == 0)


def test_clipped_surrogate_is_the_published_formula_and_stays_finite():
    rng = np.random.default_rng(0)
    log_ratio, advantages = np.append(rng.normal(0, 2, 500), [1e4, -1e4]), rng.normal(size=502)
    ratio = np.exp(np.clip(log_ratio, -20, 20))
    surrogate = np.minimum(ratio * advantages, np.clip(ratio, 0.8, 1.28) * advantages)
    got, _ = losses.clipped_surrogate(jnp.array(log_ratio), jnp.zeros(502), jnp.array(advantages), clip_high=0.28)
    np.testing.assert_allclose(got, -surrogate, rtol=1e-5)


def test_gspo_clips_whole_sequences_by_their_geometric_mean():
    ratios = jnp.array([2.42, 0.5, 99, 4, 1, 0.25, 1, 4, 1])  # means 1.1, 2, 0.5 and 2, with the third token masked
    numbers, advantages = jnp.array([0, 0, 0, 1, 1, 2, 2, 3, 3]), jnp.array([2.0, 2, -1, -1])

    def total(logprobs, old):
        sequences = (ratios < 99, numbers, 4)
        loss, clipped = losses.gspo_surrogate(
            logprobs, old, advantages[numbers], *sequences, clip_low=0.2, clip_high=0.2
        )
        return loss.sum(where=ratios < 99), (loss, clipped)

    (slopes, to_old), (loss, clipped) = jax.jit(jax.grad(total, (0, 1), has_aux=True))(jnp.log(ratios), jnp.zeros(9))
    assert loss == pytest.approx([-2.2, -2.2, -2.2, -2.4, -2.4, 0.8, 0.8, 2, 2])
    assert slopes == pytest.approx([-2.2, -2.2, 0, 0, 0, 0, 0, 2, 2]) and not to_old.any()
    assert clipped.tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 0]


@jax.jit
def gspo_two_ways(logprobs, old, advantages, mask):
    def ours(logprobs):
        numbers = jnp.indices(mask.shape)[0]
        return (
            losses.gspo_surrogate(logprobs, old, advantages[numbers], mask, numbers, 16)[0].mean(1, where=mask).mean()
        )

    def published(logprobs):
        ratio = jnp.exp((logprobs - old).mean(1, where=mask))
        return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - 3e-4, 1 + 4e-4) * advantages).mean()

    return jax.value_and_grad(ours)(logprobs), jax.value_and_grad(published)(logprobs)


@seeds
def test_gspo_has_the_loss_and_gradient_of_the_papers_equation(seed):
    rng = np.random.default_rng(seed)
    old, mask = -rng.exponential(size=(16, 9)), np.arange(9) < rng.integers(1, 10, (16, 1))
    ours, published = gspo_two_ways(old + rng.normal(0, 2e-3, old.shape), old, rng.normal(size=16), mask)
    assert 0 < published[1].any(1).sum() < 16
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ours, published)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope", "clipped"),
    [(1.0, 2, 4, -2, False), (1.5, -2, -6, 3, False), (3.0, 2, 8, -4, True), (0.1, -2, -2, 1, True)],
)
def test_cispo_clips_the_weight_and_keeps_the_gradient(ratio, advantage, loss, slope, clipped):
    arrays = jnp.array(-2.0), -2 - jnp.log(ratio), jnp.array(advantage, float)
    (value, flag), slopes = jax.value_and_grad(losses.cispo, (0, 1), has_aux=True)(*arrays, clip_low=0.5, clip_high=1.0)
    assert (value, *slopes) == pytest.approx((loss, slope, 0), rel=1e-5) and flag == clipped


@jax.jit
def slopes_of_each_objective(logprobs, old, advantages):
    alone, clips = (jnp.ones(40, bool), jnp.arange(40), 40), {"clip_low": 0.2, "clip_high": 0.2}
    objectives = (
        lambda x: losses.clipped_surrogate(x, old, advantages, **clips),
        lambda x: losses.gspo_surrogate(x, old, advantages, *alone, **clips),
        lambda x: losses.cispo(x, old, advantages, **clips),
    )
    return [jax.grad(lambda x, f=objective: f(x)[0].sum())(logprobs) for objective in objectives]


@seeds
def test_every_objective_is_reinforce_on_policy_and_differs_only_where_it_clips(seed):
    old, moved, advantages = np.random.default_rng(seed).normal(0, 0.3, (3, 40))
    np.testing.assert_allclose(slopes_of_each_objective(old, old, advantages), [-advantages] * 3, rtol=1e-5)
    ppo, gspo, cispo = map(np.asarray, slopes_of_each_objective(old + moved, old, advantages))
    np.testing.assert_allclose(gspo, ppo, rtol=1e-5)  # each sequence has one token
    np.testing.assert_allclose(cispo, -advantages * np.exp(moved).clip(0.8, 1.2), rtol=1e-5)
    assert not ppo.all()


@pytest.mark.parametrize(
    ("value", "target", "clip", "loss", "slope"),
    [
        (1.25, 3, 0.5, 1.53125, -1.75),
        (2.0, 3, 0.5, 1.125, 0),  # too far towards the target: counted as 1.5
        (0.0, 3, 0.5, 4.5, -3),  # too far away from it, which is never forgiven
        (2.0, 1.5, 0.5, 0.125, 0.5),  # past it
        (2.0, 3, None, 0.5, -1),
    ],
)
def test_value_loss(value, target, clip, loss, slope):
    arrays = jnp.array(value), jnp.array(1.0), jnp.array(target, float)
    (got, clipped), slopes = jax.value_and_grad(losses.value_loss, (0, 1, 2), has_aux=True)(*arrays, clip=clip)
    assert (got, *slopes) == (loss, slope, 0, 0) and clipped == (slope == 0)


@seeds
def test_value_loss_is_the_larger_of_two_errors(seed):
    values, old, returns = np.random.default_rng(seed).normal(size=(3, 40))
    wanted = np.maximum((values - returns) ** 2, (old + np.clip(values - old, -0.3, 0.3) - returns) ** 2) / 2
    np.testing.assert_allclose(jax.jit(losses.value_loss)(values, old, returns, clip=0.3)[0], wanted, atol=1e-5)


@pytest.mark.parametrize(("action", "wanted"), [("clip", [0.5, 0.75, 1, 1.5, 2, 2]), ("mask", [0, 0.75, 1, 1.5, 0, 0])])
def test_importance_weights(action, wanted):
    def weigh(log_ratio):
        return losses.importance_weights(log_ratio, low=0.5, high=2.0, action=action)

    log_ratio = jnp.log(jnp.array([0.25, 0.75, 1, 1.5, 3, jnp.inf]))
    weights, outside = weigh(log_ratio)
    assert weights == pytest.approx(wanted) and outside.tolist() == [1, 0, 0, 0, 1, 1]
    assert not jax.grad(lambda x: weigh(x)[0].sum())(log_ratio).any()
    assert losses.importance_weights(jnp.array(0.0), low=1.0, high=1.0, action=action) == (1, False)


@seeds
def test_importance_weights_turn_the_samplers_mean_into_the_trainers(seed):
    rng = np.random.default_rng(seed)
    (trainer, sampler), values = rng.dirichlet(np.ones(6), 2), rng.normal(size=6)
    weights, _ = losses.importance_weights(jnp.log(trainer / sampler), high=np.inf)
    assert sampler * weights @ values == pytest.approx(trainer @ values, abs=1e-5)


@pytest.mark.parametrize(("level", "kept"), [("auto", 1), ("sequence", 1), ("product", 0.63)])
def test_rounding_noise_masks_long_responses_only_under_the_product(level, kept):
    """The sum of 4,096 errors of 0.012 has a deviation of 0.77, and lies within ln 2 with probability 0.63."""
    noise, numbers = np.random.default_rng(0).normal(0, 0.012, 256 * 4096), np.arange(256).repeat(4096)
    config = Config(rollout=RolloutConfig(max_staleness=1), importance=ImportanceConfig(level, "mask", low=0.5))
    bounds = StepSettings.of(config).importance
    _, outside = jax.jit(lambda *arrays: importance(bounds, *arrays, 256))(-noise, numbers >= 0, numbers)
    assert 1 - np.mean(outside) == pytest.approx(kept, abs=0.09 * (kept < 1))

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import losses


def test_group_advantages_use_the_sample_standard_deviation():
    got = losses.group_advantages(jnp.array([[1.0, 0, 0, 0], [3, 3, 1, 1]]))
    root = math.sqrt(3) / 2
    np.testing.assert_allclose(got, [[1.5, -0.5, -0.5, -0.5], [root, root, -root, -root]], rtol=1e-5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(-100, 100, width=32))
def test_equal_rewards_give_exactly_no_advantage(reward):
    assert not losses.group_advantages(np.full(7, reward, np.float32)).any()


def test_only_mixed_groups_are_informative():
    assert losses.is_informative(jnp.array([[1, 1], [0, 1], [0, 0]])).tolist() == [False, True, False]


def test_overlong_penalty_rises_through_the_buffer():
    lengths = jnp.array([1, 16384, 17408, 20480])
    assert losses.overlong_penalty(lengths, max_length=20480, buffer=4096).tolist() == [0, 0, 0.25, 1]
    assert not losses.overlong_penalty(lengths, max_length=20480, buffer=0).any()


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


def test_k3_averages_to_the_exact_kl():
    p, q = np.array([0.7, 0.2, 0.1]), np.array([0.3, 0.3, 0.4])
    assert (p * losses.kl_k3(jnp.log(p), jnp.log(q))).sum() == pytest.approx((p * np.log(p / q)).sum(), rel=1e-5)


@pytest.mark.parametrize(("reduction", "wanted"), [("token_mean", 10 / 4), ("trajectory_mean", (4 / 1 + 6 / 3) / 2)])
def test_reductions_ignore_empty_trajectories(reduction, wanted):
    weights, divisor = losses.token_weights(jnp.array([1, 3, 0]), reduction)
    assert (weights * jnp.array([4, 6, 0])).sum() / divisor == pytest.approx(wanted)

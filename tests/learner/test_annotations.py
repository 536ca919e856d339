"""The shapes in annotations are checked while the tests run."""

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from jaxrl import losses
from jaxrl.config import Config
from jaxrl.kernels.head import target_logprobs
from jaxrl.learner.loss import sequence_count
from jaxrl.learner.packing import PackingSpec, pack
from jaxrl.learner.settings import StepSettings
from tests import tiny


def test_a_loss_given_the_wrong_shape_is_caught():
    with pytest.raises(TypeCheckError, match="advantages"):
        losses.clipped_surrogate(jnp.zeros(4), jnp.zeros(4), jnp.zeros((4, 1)))


def test_a_kernel_given_the_wrong_shape_is_caught():
    targets = jnp.zeros(4, int)
    with pytest.raises(TypeCheckError, match="temperature"):  # which would otherwise be broadcast
        target_logprobs(jnp.zeros((4, 8)), jnp.zeros((16, 8)), targets, targets == 0, jnp.ones(1), tiny.layout())


def test_a_batch_with_a_field_of_the_wrong_shape_is_caught():
    settings = StepSettings.of(Config())
    batch = pack([tiny.trajectory([1], [2, 3])], [1.0], PackingSpec(8, 1, None, 2, 4, 96))
    assert sequence_count(settings, batch) == 2
    short_rewards = batch._replace(rewards=batch.rewards[:1])
    unstacked_returns = batch._replace(micro=batch.micro._replace(returns=np.zeros(8)))
    for wrong in (short_rewards, unstacked_returns):
        with pytest.raises(TypeCheckError, match="batch"):
            sequence_count(settings, wrong)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl.config import AlgorithmConfig, Config, KLConfig, MemoryConfig, OptimizerConfig
from jaxrl.learner.optimizer import TrainState, apply_gradients, learning_rate
from jaxrl.learner.packing import pack
from jaxrl.learner.state import describe_state
from jaxrl.telemetry.compiles import CompileCounter
from tests import tiny


def update(trainer, batches):
    for batch in batches:
        trainer.stage(batch)
    return trainer.update()


def batch_of(model, members=slice(None), rate=1e-2):
    trajectories, advantages = tiny.groups()
    return pack(trajectories[members], advantages[members], tiny.packing(model))._replace(
        learning_rate=np.float32(rate)
    )


def start(params):
    return TrainState(params, optax.scale_by_adam().init(params))


def test_the_update_is_adamw_after_clipping_with_no_decay_on_norms():
    params = {"a.weight": jnp.array([[1.0, -2.0]]), "norm.weight": jnp.array([3.0])}
    oracle = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(0.1, weight_decay=0.5, mask={"a.weight": True, "norm.weight": False}),
    )
    state, wanted, oracle_state = start(params), params, oracle.init(params)
    for scale in (5.0, 0.01, -1.0):
        grads = jax.tree.map(lambda p, scale=scale: scale * jnp.cos(p), params)
        state, _ = apply_gradients(state, grads, 0.1, OptimizerConfig(weight_decay=0.5), decayed="a.weight".__eq__)
        updates, oracle_state = oracle.update(grads, oracle_state, wanted)
        wanted = optax.apply_updates(wanted, updates)
    tiny.assert_close(state.params, wanted, 1e-6)


def test_many_tiny_steps_move_a_weight_of_one_in_bfloat16_training():
    dtype = describe_state(tiny.model(dtype="bfloat16"), Config()).params["norm.weight"].dtype
    step = jax.jit(lambda state: apply_gradients(state, {"w": jnp.ones(1)}, 1e-6, OptimizerConfig())[0])
    state = start({"w": jnp.ones(1, dtype)})
    for _ in range(100):
        state = step(state)
    assert 1 - state.params["w"][0] == pytest.approx(1e-4, rel=0.05)


def test_a_gradient_that_is_not_finite_changes_nothing():
    before = start({"w": jnp.ones(2)})
    after, norm = apply_gradients(before, {"w": jnp.array([1.0, jnp.nan])}, 0.1, OptimizerConfig())
    assert np.isnan(norm)
    jax.tree.map(np.testing.assert_array_equal, after, before)


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.75, 1.5, 1.25]),
        ("cosine", [1, 2, 2, 1.8536, 1.5, 1.1464]),
    ],
)
def test_schedules(schedule, wanted):
    config = OptimizerConfig(learning_rate=2, schedule=schedule, warmup_steps=2, final_fraction=0.5)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(wanted, abs=1e-4)


def test_later_updates_are_measured_against_the_weights_that_sampled():
    model = tiny.model()
    halves = [batch_of(model, slice(6)), batch_of(model, slice(6, None))]
    updates = update(tiny.learner(model, Config(algorithm=AlgorithmConfig(mini_batches=2, epochs=2))), halves)
    assert [bool(u["clipped"]) for u in updates] == [False, True, True, True]
    # The gap is between the old log-probabilities and the sampler's, so it must not move with the weights.
    assert [float(u["gap"]) for u in updates[2:]] == pytest.approx([float(u["gap"]) for u in updates[:2]], rel=1e-5)


def test_nothing_compiles_after_the_first_step_and_an_empty_batch_still_steps():
    model = tiny.model(data=2)
    trainer = tiny.learner(model, Config(algorithm=AlgorithmConfig(mini_batches=2)))
    update(trainer, [batch_of(model)])
    compiles = CompileCounter()
    update(trainer, [batch_of(model, slice(3)), batch_of(model, slice(5, 9))])
    compiles.take()  # the forward-only pass, at its first use
    (empty,) = update(trainer, [batch_of(model, slice(0))])
    update(trainer, [batch_of(model, slice(1)), batch_of(model)])
    assert compiles.take() == 0
    assert (empty["tokens"], empty["grad_norm"], trainer.state.adam.count) == (0, 0, 6)


@pytest.mark.parametrize("lora", [0, 4])
def test_host_memory_changes_nothing(lora):
    model, results = tiny.model(lora=lora, data=2, replica=2 if lora else 1), []
    for offload in (False, True):
        memory = MemoryConfig(offload_optimizer=offload, offload_frozen=offload)
        trainer = tiny.learner(model, Config(kl=KLConfig(0.1), memory=memory))
        kl = [update(trainer, [batch_of(model, rate=1e-3)])[0]["kl"] for _ in range(2)]
        held = jax.tree.leaves((trainer.state.adam.mu, trainer.frozen, trainer.auxiliary_params))
        assert {array.sharding.memory_kind == "pinned_host" for array in held} == {offload}
        results.append((kl[1], trainer.state.params))
    assert lora or kl[0] == pytest.approx(0, abs=1e-6)
    tiny.assert_close(*results)


def test_an_empty_batch_still_steps_where_there_is_room_for_one_micro_batch():
    model = tiny.model()
    trainer = tiny.learner(model, Config())
    trainer.capacity = 1
    (empty,) = update(trainer, [batch_of(model, slice(0))])
    assert (empty["grad_norm"], trainer.state.adam.count) == (0, 1)

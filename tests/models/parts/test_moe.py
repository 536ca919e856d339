import dataclasses

import jax
import numpy as np
import pytest

from jaxrl.learner.packing import pack
from jaxrl.models import weights
from jaxrl.models.transformer import Rows
from tests import tiny

ROUTER = "layers.mlp.gate.weight"
REPLAY = (2, 2, 8)


def with_routes(trajectories, choices):
    """Random routes among `choices`. A prompt's routes depend only on its tokens."""
    out = []
    for i, trajectory in enumerate(trajectories):
        (sequence,) = trajectory.sequences
        parts = [(sequence.prompt.sum(), len(sequence.prompt) - 1), (i, len(sequence.response))]
        drawn = [
            np.random.default_rng(seed).permuted(np.tile(choices, (n, 2, 1)), axis=-1)[..., :2] for seed, n in parts
        ]
        out.append(tiny.trajectory(sequence.prompt, sequence.response, np.concatenate(drawn).astype(np.int16)))
    return out


@pytest.mark.parametrize("mesh", [{"expert": 4}, {"data": 2, "tensor": 2, "expert": 2, "context": 2}], ids=str)
def test_nothing_is_dropped_when_every_token_goes_to_one_shard(mesh):
    trajectories, advantages = tiny.groups()
    trajectories = with_routes(trajectories, [0, 1])

    def crowd(batch):  # padding too, so that the exchange overflows its buffers
        rows = batch.micro.rows
        routes = np.where(batch.micro.real[..., None, None], rows.routes, np.int16([0, 1]))
        return batch._replace(micro=batch.micro._replace(rows=rows._replace(routes=routes)))

    def run(model):
        return tiny.run_gradients(model, trajectories, advantages, tiny.packing(model, 256, replay=REPLAY), edit=crowd)

    (got, metrics), (wanted, wanted_metrics) = run(tiny.model("qwen3_moe", **mesh)), run(tiny.model("qwen3_moe"))
    assert metrics["expert_tokens"][:, :2].all() and not metrics["expert_tokens"][:, 2:].any()
    tiny.assert_close((got, metrics["entropy"]), (wanted, wanted_metrics["entropy"]))


def test_replay_uses_exactly_the_recorded_experts_and_the_router_still_learns():
    model = tiny.model("qwen3_moe", expert=2, context=2)
    trajectories, advantages = tiny.groups()
    trajectories = with_routes(trajectories, [0, 2, 3, 4, 5, 7])
    spec, params = tiny.packing(model, 256, replay=REPLAY), tiny.params(model)
    params[ROUTER] = tiny.params(model, seed=1)[ROUTER]

    batch = pack(trajectories, advantages, spec)
    forward = jax.jit(lambda micro: model.hidden(params, micro.rows)[1])
    checked = 0
    for micro in (jax.tree.map(lambda x, i=i: x[i], batch.micro) for i in range(batch.count)):
        used = np.asarray(forward(micro)).swapaxes(0, 1)
        own = np.asarray(forward(micro._replace(rows=micro.rows._replace(routes=None)))).swapaxes(0, 1)
        assert (np.sort(own) != np.sort(used)).mean() > 0.5
        for place in np.flatnonzero(micro.loss_mask):
            recorded = trajectories[micro.trajectory[place]].sequences[0].routes[micro.rows.positions[place]]
            np.testing.assert_array_equal(used[place], recorded)
            checked += 1
    assert checked == sum(trajectory.length for trajectory in trajectories)

    grads, _ = tiny.run_gradients(model, trajectories, advantages, spec, values=params)
    touched = np.abs(grads["layers.mlp.experts.up_proj.weight"]).max((2, 3)) > 0
    assert touched.tolist() == [[True, False, True, True, True, True, False, True]] * 2
    assert np.abs(grads[ROUTER]).max((1, 2)).min() > 1e-5


def test_replay_shares_only_identical_prompt_routes_and_needs_them_all():
    spec = tiny.packing(tiny.model("qwen3_moe"), replay=REPLAY)
    routes = np.zeros((11, 2, 2), np.int16)
    made = [tiny.trajectory(range(10), [1, 2], r) for r in (routes, routes, routes + 1)]
    assert pack(made, [1, 1, 1], spec).micro.real.sum() == 2 * 9 + 3 * 2
    assert pack(made, [1, 1, 1], dataclasses.replace(spec, replay=None)).micro.real.sum() == 9 + 3 * 2
    with pytest.raises(ValueError, match="needs the routes"):
        pack([tiny.trajectory(range(10), [1, 2])], [1], spec)


def test_flops_hardly_grow_with_the_number_of_experts():
    def flops(experts):
        # One layer, because XLA counts a loop's body once. The experts are most of its work.
        sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 256, "num_experts": experts}
        model = tiny.model("qwen3_moe", changes=sizes)
        ints = jax.ShapeDtypeStruct((4096,), np.int32)
        step = jax.jit(jax.grad(lambda params, rows: model.logits(params, rows).sum()))
        compiled = step.lower(weights.describe(model, model.weights), Rows(ints, ints, ints)).compile()
        return compiled.cost_analysis()["flops"]

    few, many = flops(8), flops(64)
    print(f"FLOPs grow {many / few:.3f}x")
    assert few > 4096 * 2 * 6 * 3 * 128 * 256, "the count misses the experts"
    assert many < 1.5 * few

"""DeepSeek-V4 against transformers, which takes one document at a time, and against itself on other meshes."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.families.deepseek_v4.names import native_name
from jaxrl.models.transformer import Rows
from jaxrl.rollout.types import Trajectory
from tests import tiny, tiny_deepseek

DOCUMENTS, ADVANTAGES = tiny_deepseek.documents()
INPUTS = [np.append(t.sequences[0].prompt, t.sequences[0].response[:-1]) for t in DOCUMENTS]
MODEL = tiny_deepseek.model()


def packing(model, row_length=384, **changes):
    return tiny.packing(model, row_length, longest_sequence=140, **changes)


def largest_error(got, wanted):
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), got, wanted)))


@functools.cache
def gradients_on_one_device():
    return tiny.run_gradients(MODEL, DOCUMENTS, ADVANTAGES, packing(MODEL), values=tiny_deepseek.params(MODEL))


@jax.jit
def logits_and_routes(params, rows):
    hidden, routes = MODEL.hidden(params, rows)
    return hidden @ MODEL.head(params).T, routes


def forward(documents, routes=None):
    """Each document's logits and routes, from one row that holds them in this order."""
    rows = Rows(*(x[0] for x in Rows.padding((1, 384), tiny.VOCAB)[:3]), routes)
    ends = np.cumsum([len(tokens) for tokens in documents])
    rows.tokens[: ends[-1]] = np.concatenate(documents)
    rows.positions[: ends[-1]] = np.concatenate([np.arange(len(tokens)) for tokens in documents])
    logits, routes = jax.device_get(logits_and_routes(tiny_deepseek.params(MODEL), rows))
    return np.split(logits, ends)[:-1], np.split(routes.swapaxes(0, 1), ends)[:-1]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
    transformers = pytest.importorskip("transformers", minversion="5.27.1")
    folder = tiny_deepseek.write_model(tmp_path_factory.mktemp("v4"))
    oracle, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return oracle


def oracle_logits(oracle, tokens):
    import torch

    return oracle(torch.tensor(tokens, dtype=torch.long)[None], use_cache=False).logits[0]


def test_logits_of_packed_documents_match_transformers(oracle):
    wanted = [oracle_logits(oracle, tokens).detach().numpy() for tokens in INPUTS]
    got = forward(INPUTS)[0]
    print(f"largest logit error {largest_error(got, wanted):.1e}")
    tiny.assert_close(got, wanted)


def test_gradients_match_transformers(oracle):
    import torch

    total = sum(trajectory.length for trajectory in DOCUMENTS)
    for trajectory, tokens, advantage in zip(DOCUMENTS, INPUTS, ADVANTAGES, strict=True):
        targets = torch.tensor(trajectory.sequences[0].response, dtype=torch.long)
        logprobs = oracle_logits(oracle, tokens)[-len(targets) :].log_softmax(-1).gather(1, targets[:, None])
        (-float(advantage) * logprobs.sum() / total).backward()
    got = tiny_deepseek.tensors(MODEL, gradients_on_one_device()[0])
    wanted = {native_name(name): p.grad.numpy() for name, p in oracle.named_parameters() if p.grad is not None}
    for name in [name for name in wanted if ".experts." in name]:
        stack, matrices = wanted.pop(name), ("w1", "w3") if "gate_up" in name else ("w2",)
        for expert, fused in enumerate(stack):
            for matrix, part in zip(matrices, np.split(fused, len(matrices)), strict=True):
                wanted[f"{name.rpartition('.')[0]}.{expert}.{matrix}.weight"] = part
    assert got.keys() == wanted.keys(), "the weights that are trained are not those that have a gradient"
    print(f"largest gradient error {largest_error(got, wanted):.1e}")
    tiny.assert_close(got, wanted)


@pytest.mark.parametrize("original", [True, False], ids=["as transformers saves", "as transformers holds"])
def test_checkpoints_of_transformers_load(oracle, tmp_path, original):
    oracle.save_pretrained(tmp_path, save_original_format=original)
    stacked = "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert stacked != original
    pretrained = HFCheckpoint(str(tmp_path))
    assert pretrained.arch == MODEL.arch
    pretrained.check(MODEL.weights)
    loaded = weights.load(MODEL, pretrained, weights.describe(MODEL, MODEL.weights))
    jax.tree.map(np.testing.assert_array_equal, loaded, tiny_deepseek.values(MODEL))


def test_packed_equals_unpacked_in_any_order():
    alone = [forward([tokens])[0][0] for tokens in INPUTS]
    for order in np.random.default_rng(0).random((6, len(INPUTS))).argsort():
        got, wanted = forward([INPUTS[i] for i in order])[0], [alone[i] for i in order]
        print(f"largest logit error {largest_error(got, wanted):.1e}")
        tiny.assert_close(got, wanted, 1e-5)


def test_replay_overrides_scores_but_not_the_table():
    (logits,), (routes,) = forward(INPUTS[:1])
    record = np.pad((routes + 1) % 8, ((0, 384 - len(routes)), (0, 0), (0, 0)))
    (replayed_logits,), (replayed,) = forward(INPUTS[:1], record)
    table = tiny_deepseek.values(MODEL)["layers.mlp.gate.tid2eid"]
    np.testing.assert_array_equal(replayed[:, :2], table[:, INPUTS[0]].swapaxes(0, 1))
    np.testing.assert_array_equal(replayed[:, 2:], (routes[:, 2:] + 1) % 8)
    assert largest_error(replayed_logits, logits) > 0.01


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_experts_context_and_tensor_shards_replaying_routes_equal_one_device():
    model = tiny_deepseek.model(remat="attention", replica=2, expert=2, context=2, tensor=2)
    pairs = zip(DOCUMENTS, forward(INPUTS)[1], strict=True)
    documents = [Trajectory((dataclasses.replace(t.sequences[0], routes=routes),)) for t, routes in pairs]
    spec = packing(model, 192, replay=tiny_deepseek.REPLAY)
    got = tiny.run_gradients(model, documents, ADVANTAGES, spec, values=tiny_deepseek.params(model))
    wanted = gradients_on_one_device()
    print(f"largest gradient error {largest_error(got[0], wanted[0]):.1e}")
    tiny.assert_close((got[0], got[1]["entropy"]), (wanted[0], wanted[1]["entropy"]))
    np.testing.assert_array_equal(got[1]["expert_tokens"], wanted[1]["expert_tokens"])

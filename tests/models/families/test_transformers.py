"""Every family against transformers, which makes the checkpoints and runs one sequence at a time.

With FAMILIES=all, every case takes every check; with FAMILIES=CASE,CASE only those do. Otherwise the costlier checks
take a few cases that have every part between them.
"""

import dataclasses
import functools
import os
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.flags import load_config
from jaxrl.learner.packing import pack
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Rows, Transformer
from jaxrl.trainer.export import export
from tests import tiny, tiny_families, tiny_runs
from tests.samplers.embedded.bench import Bench, largest_gap
from tests.samplers.embedded.test_sampler import conversations
from tests.tiny_families import CASES

torch = pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
transformers = pytest.importorskip("transformers")

TRAJECTORIES, ADVANTAGES = tiny.groups()
SEQUENCES = [np.concatenate([t.sequences[0].prompt, t.sequences[0].response]) for t in TRAJECTORIES]
many_devices = pytest.mark.skipif(jax.device_count() < 16, reason="needs 16 devices")


def cases(*usual):
    chosen = os.environ.get("FAMILIES")
    return pytest.mark.parametrize("case", CASES if chosen == "all" else chosen.split(",") if chosen else usual)


def load(folder, lora=0, **where):
    pretrained = HFCheckpoint(str(folder))
    model = Transformer(pretrained.arch, tiny.layout(pretrained.arch.dimensions(), **where), Lora(lora, 8.0))
    pretrained.check(model.weights)
    return model, weights.load(model, pretrained, weights.describe(model, model.weights))


def logits_of(model, params, tokens):
    padded = np.pad(tokens, (0, 128 - len(tokens))).astype(np.int32)
    rows = Rows(padded, np.arange(128), np.full(128, 127))
    return np.asarray(jax.jit(model.logits)(params, rows))[: len(tokens)]


def oracle_logits(oracle, tokens):
    return oracle(torch.tensor(tokens, dtype=torch.long)[None], use_cache=False).logits[0]


def largest_error(got, wanted):
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), got, wanted)))


class Expected(NamedTuple):
    folder: object
    logits: list  # of each sequence
    gradients: dict  # by our names
    parameters: int


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    @functools.cache
    def of(case):
        folder = tmp_path_factory.mktemp(case)
        oracle = tiny_families.write(folder, case)
        total = sum(trajectory.length for trajectory in TRAJECTORIES)
        all_logits = []
        for trajectory, tokens, advantage in zip(TRAJECTORIES, SEQUENCES, ADVANTAGES, strict=True):
            logits = oracle_logits(oracle, tokens)
            logprobs = logits[:-1].log_softmax(-1).gather(1, torch.tensor(tokens[1:, None], dtype=torch.long))
            (-float(advantage) * logprobs[-trajectory.length :].sum() / total).backward()
            all_logits.append(logits.detach().numpy())
        # Saving the gradients as weights lets transformers name them.
        for value in oracle.parameters():
            value.data = value.grad
        saved = tmp_path_factory.mktemp("gradients")
        oracle.save_pretrained(saved)
        (saved / "config.json").write_bytes((folder / "config.json").read_bytes())
        return Expected(folder, all_logits, jax.device_get(load(saved)[1]), oracle.num_parameters())

    return of


def check_packed_logits_and_gradients(case, expected, **mesh):
    model, params = load(expected.folder, **mesh)
    batch = pack(TRAJECTORIES, ADVANTAGES, tiny.packing(model))
    got, wanted = [], []
    for i in range(batch.count):
        micro = jax.tree.map(lambda array: array[i], batch.micro)  # noqa: B023
        rows = jax.tree.map(lambda array: model.layout.put(array, "tokens"), micro.rows)
        got.append(np.asarray(jax.jit(model.logits)(params, rows))[micro.loss_mask])
        places = zip(micro.trajectory[micro.loss_mask], micro.rows.positions[micro.loss_mask], strict=True)
        wanted.append(np.stack([expected.logits[trajectory][position] for trajectory, position in places]))
    assert sum(map(len, got)) == sum(trajectory.length for trajectory in TRAJECTORIES)

    gradients, _ = tiny.run_gradients(model, TRAJECTORIES, ADVANTAGES, values=params)
    assert sum(gradient.size for gradient in gradients.values()) == expected.parameters
    wanted_gradients = {name: expected.gradients[name] for name in gradients}
    errors = f"logits {largest_error(got, wanted):.1e}, gradients {largest_error(gradients, wanted_gradients):.1e}"
    print(f"{case} on {mesh or 'one device'}: {errors}")
    tiny.assert_close((got, gradients), (wanted, wanted_gradients))


def every_axis(case):
    """A dense model has no experts to split, so it gets replicas."""
    fourth = "expert" if tiny_families.model(case).arch.experts else "replica"
    return {"data": 2, fourth: 2, "context": 2, "tensor": 2}


USUALLY_ON_A_MESH = ("gemma4", "gpt_oss", "qwen3_5_moe")


@cases(*(case for case in CASES if case not in (*USUALLY_ON_A_MESH, "ministral", "kimi_k2", "gemma4_unified")))
def test_logits_and_gradients_on_one_device(case, expected):
    check_packed_logits_and_gradients(case, expected(case))


@many_devices
@cases(*USUALLY_ON_A_MESH)
def test_logits_and_gradients_on_every_mesh_axis(case, expected):
    check_packed_logits_and_gradients(case, expected(case), **every_axis(case))


@many_devices
@cases("gemma4", "deepseek_v3")
def test_the_sampler_on_a_mesh_gives_the_trainers_logprobs(case, expected):
    """Over two turns, with shared beginnings, adapters and recorded routes."""

    def with_adapters(**mesh):
        model, params = load(expected(case).folder, lora=2, **mesh)
        drawn = tiny.params(model)
        return model, params | {name: drawn[name] / 4 for name in params if model.weights[name].adapter}

    arch = tiny_families.model(case).arch
    mesh = {"expert" if arch.experts else "data": 2, "tensor": 2}
    sequences = Bench(*with_adapters(**mesh), record_routes=bool(arch.experts)).run(conversations(turns=2))
    replay = (arch.layers, arch.top_k, arch.experts) if arch.experts else None
    gap = largest_gap(*with_adapters(), sequences, replay)
    print(f"{case}: the sampler's gap on {mesh} is {gap:.1e}")
    assert gap < 1e-3


@cases("qwen3_5", "gemma4_unified")
def test_bfloat16_is_about_as_near_to_float32_as_transformers_own(case, expected):
    """By the median, since a token whose route flips is far off in either."""
    tokens, exact = SEQUENCES[1], expected(case).logits[1]
    oracle = tiny_families.load(expected(case).folder, dtype=torch.bfloat16)
    theirs = np.median(np.abs(oracle_logits(oracle, tokens).float().detach().numpy() - exact))
    ours = np.median(np.abs(logits_of(*load(expected(case).folder, dtype="bfloat16"), tokens) - exact))
    print(f"{case}: the error in bfloat16 is {ours / theirs:.2f} of transformers'")
    assert 0 < ours < 1.5 * theirs


def check_run_and_export(case, task, tmp_path, lora, **settings):
    """Trains for two steps, in the multimodal wrapper if there is one."""
    base, run_dir = tmp_path / "base", tmp_path / "run"
    before = tiny_families.write(base, case, multimodal=case in tiny_families.MULTIMODAL)
    model, params = load(base, lora)
    settings |= {"steps": 2, "data.eval": "", "algorithm.dynamic_sampling": False, "rollout.max_new_tokens": 24}
    settings |= {"algorithm.routing_replay": bool(model.arch.experts), "model.lora_rank": lora, "model.lora_alpha": 8.0}
    config = load_config("dapo", tiny_runs.flags(base, task, run_dir, **settings)[1:])
    with tiny_runs.on_devices(1):
        gap = max(line["mismatch/max_logprob_gap"] for line in jaxrl.train(config) if line["step"])
    export(str(run_dir), str(tmp_path / "out"))

    tokens = SEQUENCES[1]
    trained = logits_of(model, params | tiny_runs.arrays(run_dir, 2), tokens)
    exported = oracle_logits(tiny_families.load(tmp_path / "out"), tokens).detach().numpy()
    print(f"{case}, LoRA rank {lora}: gap {gap:.1e}, error of the export {largest_error(exported, trained):.1e}")
    assert 0 < gap < 1e-3
    assert largest_error(trained, oracle_logits(before, tokens).detach().numpy()) > 3e-3, "training changed nothing"
    tiny.assert_close(exported, trained)


@cases("gpt_oss")
def test_a_run_exports_what_it_trained(case, task, tmp_path):
    check_run_and_export(case, task, tmp_path, lora=0)


@cases("qwen3_5_moe")
def test_a_run_with_adapters_and_a_critic_exports_what_it_trained(case, task, tmp_path):
    check_run_and_export(case, task, tmp_path, lora=2, **{"algorithm.advantage": "gae", "critic.enabled": True})


def test_replayed_routes_reach_their_own_layers_in_every_stack():
    """A dense layer, and then a period of two. The dense layer's entry is ignored, and comes back as zeros."""
    dense, routed, _ = tiny_families.model("deepseek_v3").arch.layer_specs
    other = dataclasses.replace(routed, mixer=dataclasses.replace(routed.mixer, scale=0.1))
    arch = dataclasses.replace(tiny_families.model("deepseek_v3").arch, layer_specs=(dense, *(routed, other) * 2))
    model = Transformer(arch, tiny.layout())
    record = np.random.default_rng(0).random((128, 5, 8)).argsort()[..., :3].astype(np.uint8)
    rows = Rows(np.arange(128) % tiny.VOCAB, np.arange(128), np.full(128, 127), record)
    _, routes = jax.jit(model.hidden)(tiny.params(model), rows)
    np.testing.assert_array_equal(routes[1:], record.swapaxes(0, 1)[1:])
    assert not routes[0].any()


@pytest.mark.hub
def test_logits_of_the_real_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, params = load(name)
    text = "Natalia counted the boats in the harbour. There were 48 at dawn, and half as many by noon. How many left?"
    tokens = np.array(HFCheckpoint(name).tokenizer().encode(text))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    error = np.abs(logits_of(model, params, tokens) - oracle_logits(oracle, tokens).detach().numpy()).max()
    print(f"largest logit error {error:.1e}")
    assert error < 1e-3

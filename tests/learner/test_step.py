"""Raw gradients, not Adam's updates, which would hide a wrong scale."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config import AlgorithmConfig, Config, KLConfig, MemoryConfig
from jaxrl.flags import load_config
from jaxrl.kernels import matmul
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import pack
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.step import batch_logprobs, fuses_head, gradients
from jaxrl.models import weights
from jaxrl.models.families import read_architecture
from jaxrl.models.transformer import Rows, Transformer
from jaxrl.planning.shapes import packing_spec
from tests import tiny

ON_CPU = jax.default_backend() == "cpu"
many_devices = pytest.mark.skipif(jax.device_count() < 16, reason="needs 16 devices")


@functools.cache
def plain_gradients(family, reduction="token_mean", kl_coef=0.0):
    """The loss written out, one unpacked sequence at a time, with whole logits."""
    model, (trajectories, advantages) = tiny.model(family), tiny.groups()
    total = sum(trajectory.length for trajectory in trajectories)

    @jax.jit
    @jax.value_and_grad
    def one(params, ids, mask, advantage):
        logits = model.logits(params, Rows(ids[:-1], jnp.arange(128), jnp.full(128, 127)))
        logprobs = jax.nn.log_softmax(logits)[jnp.arange(128), ids[1:]]
        d = -4.0 - logprobs
        loss = -advantage * jnp.exp(logprobs - jax.lax.stop_gradient(logprobs)) + kl_coef * (jnp.exp(d) - d - 1)
        return (loss * mask).sum() / (total if reduction == "token_mean" else mask.sum() * len(trajectories))

    results = []
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        (sequence,) = trajectory.sequences
        ids = np.concatenate([sequence.prompt, sequence.response])
        mask = (np.arange(1, 129) >= len(sequence.prompt)) & (np.arange(1, 129) < len(ids))
        results.append(jax.device_get(one(tiny.params(model), np.pad(ids, (0, 129 - len(ids))), mask, advantage)))
    return jax.tree.map(lambda *parts: sum(parts), *results)


def check(model, wanted=None, tolerance=1e-4, **options):
    grads, metrics = tiny.run_gradients(model, *tiny.groups(), **options)
    tiny.assert_close((metrics["loss"], grads), wanted or plain_gradients(model.arch.family), tolerance)


@pytest.mark.parametrize(
    ("row_length", "share", "count"), [(512, True, 1), (256, True, 2), (128, True, 4), (128, False, 5)]
)
def test_micro_batches_and_prompt_sharing_change_nothing(row_length, share, count):
    model = tiny.model()
    spec = tiny.packing(model, row_length, share_prompts=share)
    assert pack(*tiny.groups(), spec).count == count
    check(model, spec=spec)


@pytest.mark.parametrize(
    ("mesh", "row_length", "short_length"),
    [({}, 384, 128), pytest.param({"context": 2}, 1024, 512, marks=many_devices)],
)
def test_a_short_last_micro_batch_and_spare_capacity_change_nothing(mesh, row_length, short_length):
    model = tiny.model(**mesh)
    spec = tiny.packing(model, row_length, context=model.layout.context, short_order=model.row_order(short_length))

    def pad(batch):  # copies that would change the result if they were run
        assert batch.cut_tokens == row_length - short_length
        return batch._replace(micro=jax.tree.map(lambda x: np.concatenate([x, x]), batch.micro))

    check(model, spec=spec, edit=pad)

    def logprobs_by_target(spec):
        batch = pack(*tiny.groups(), spec)
        found = np.asarray(jax.jit(functools.partial(batch_logprobs, model, 1.0))(tiny.params(model), batch))
        mask = batch.micro.loss_mask
        return found[mask][np.lexsort((batch.micro.offset[mask], batch.micro.trajectory[mask]))]

    if mesh:  # where a short row has another order than a full one
        tiny.assert_close(logprobs_by_target(spec), logprobs_by_target(tiny.packing(model, row_length)))


@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ("", True),
        ("algorithm.objective=cispo importance.level=token", True),
        ("importance.level=token importance.action=mask algorithm.reduction=token_mean", True),
        ("importance.level=token importance.action=mask algorithm.reduction=trajectory_mean", False),
        ("importance.level=sequence", False),
        ("importance.level=product", False),
        ("algorithm.objective=gspo", False),
    ],
)
def test_only_a_loss_that_is_a_sum_over_tokens_runs_inside_the_head(settings, fused):
    config = load_config("grpo", [f"--config.{setting}" for setting in settings.split()])
    assert fuses_head(tiny.model(), StepSettings.of(config)) == fused


@pytest.mark.parametrize(
    ("tokens", "allowed", "short_length"), [(768, True, 0), (1280, True, 512), (4096, True, 1536), (4096, False, 0)]
)
def test_only_long_micro_batches_have_a_short_form(tokens, allowed, short_length):
    config = Config(memory=MemoryConfig(tokens_per_device=tokens, short_last_micro_batch=allowed))
    assert packing_spec(config, tiny.model(), 20).shapes.short_length == short_length


def test_the_step_holds_one_copy_of_the_layers_gradients():
    arch = read_architecture(tiny.hf_config("qwen3") | {"num_hidden_layers": 64, "intermediate_size": 1024})
    model = Transformer(arch, tiny.layout())
    params = weights.describe(model, model.weights)
    run = jax.jit(functools.partial(gradients, model, AuxiliaryModels(), StepSettings.of(Config())))
    memory = run.lower(params, {}, pack(*tiny.groups(), tiny.packing(model, 128)), {}).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2


@many_devices
@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("qwen3", {"data": 8}),
        ("qwen3", {"data": 4, "tensor": 2}),
        ("qwen3", {"replica": 2, "data": 2, "context": 2}),
        ("qwen3_moe", {"data": 2}),
        ("qwen3_moe", {"tensor": 2}),
        ("qwen3_moe", {"replica": 2, "expert": 2}),
        ("qwen3_moe", {"context": 4}),
        ("qwen3_moe", {"data": 2, "tensor": 2, "expert": 2, "context": 2}),
    ],
    ids=str,
)
def test_every_mesh_gives_the_loss_and_gradients_of_one_device(family, mesh):
    model = tiny.model(family, **mesh)
    check(model, spec=tiny.packing(model, 128))


@pytest.mark.parametrize("platform", ["gpu", "tpu"] if ON_CPU else [None])
def test_the_fused_kernels_give_the_same_step(platform):
    check(tiny.model("qwen3_moe", platform=platform))


@pytest.mark.parametrize("remat", ["attention", "offload", "none"])
def test_rematerialisation_changes_nothing(remat):
    check(tiny.model(remat=remat))


@pytest.mark.parametrize("has_instructions", [True, False])
def test_bfloat16_stays_near_float32_on_either_kind_of_cpu(monkeypatch, has_instructions):
    monkeypatch.setattr(matmul, "cpu_multiplies_bfloat16", lambda: has_instructions)
    check(tiny.model(dtype="bfloat16"), tolerance=0.1)


def test_grpo_averages_within_trajectories_and_adds_the_kl():
    def with_reference(batch):
        micro = batch.micro._replace(reference_logprobs=np.full(batch.micro.targets.shape, -4.0))
        return batch._replace(micro=micro, kl_coef=np.float32(0.1))

    model, config = tiny.model(), Config(algorithm=AlgorithmConfig(reduction="trajectory_mean"), kl=KLConfig(0.1))
    wanted = plain_gradients("qwen3", "trajectory_mean", 0.1)
    check(model, wanted, spec=tiny.packing(model, 256), config=config, edit=with_reference)


def test_skipping_responses_with_no_advantage_changes_nothing():
    model, (trajectories, advantages) = tiny.model(), tiny.groups()
    advantages[4:8] = 0
    (skipped, fewer), (whole, all_) = (
        tiny.run_gradients(model, trajectories, advantages, tiny.packing(model, skip_zero_advantage=skip))
        for skip in (True, False)
    )
    assert fewer["tokens"] < all_["tokens"]
    tiny.assert_close((skipped, fewer["loss"]), (whole, all_["loss"]), 1e-5)


def test_lora_gradients_follow_from_those_of_the_merged_weights():
    adapted, full = tiny.model(lora=4), tiny.model()
    params = jax.device_get(tiny.params(adapted))
    bases = [name.removesuffix("lora_a") for name in params if name.endswith("lora_a")]
    merged = {name: params[name] for name in full.weights}
    merged |= {f"{b}weight": params[f"{b}weight"] + 2 * params[f"{b}lora_b"] @ params[f"{b}lora_a"] for b in bases}
    d_merged = tiny.run_gradients(full, *tiny.groups(), values=merged)[0]
    wanted = {f"{b}lora_a": 2 * params[f"{b}lora_b"].mT @ d_merged[f"{b}weight"] for b in bases}
    wanted |= {f"{b}lora_b": 2 * d_merged[f"{b}weight"] @ params[f"{b}lora_a"].mT for b in bases}
    assert len(bases) == 7
    tiny.assert_close(tiny.run_gradients(adapted, *tiny.groups())[0], wanted)

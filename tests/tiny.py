"""Tiny random models, and batches for them."""

import dataclasses
import functools
import json
import string
import zlib

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxrl.config import Config, MeshConfig
from jaxrl.kernels.gpu_libraries import uses_fused_kernels
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import PackingSpec, pack
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.state import describe_auxiliary, describe_frozen, describe_state
from jaxrl.learner.step import gradients
from jaxrl.models import weights
from jaxrl.models.checkpoints.names import published_tensors
from jaxrl.models.families import read_architecture
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence

VOCAB = 96
EOS = 0


def hf_config(family, **changes):
    config = {
        "model_type": family,
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    if family == "qwen3_moe":
        config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    return config | changes


def layout(dimensions=None, *, dtype="float32", platform=None, **mesh):
    """On a CPU, another `platform` has its kernels interpreted. `fused` is `gpu` with tokamax and Triton."""
    devices = jax.devices()[: int(np.prod(list(mesh.values()), dtype=int))]
    real = devices[0].platform
    grid = build_mesh(MeshConfig(**mesh), dimensions or {}, devices)
    is_fused = platform == "fused" or (platform is None and uses_fused_kernels(real, "fused"))
    platform = "gpu" if is_fused else platform or real
    return Layout(grid, jax.numpy.dtype(dtype), platform, interpret=platform != real, fused_on_gpu=is_fused)


def model(family="qwen3", *, changes=None, lora=0, remat="full", **where):
    arch = read_architecture(hf_config(family, **(changes or {})))
    return Transformer(arch, layout(arch.dimensions(), **where), Lora(lora, 8.0), remat)


def params(model, seed=0):
    """Large enough that attention and routing are far from uniform; the same on every mesh."""
    out = {}
    for name, weight in model.weights.items():
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(0, 0.2, weight.shape)
        out[name] = model.layout.put((values + name.endswith("norm.weight")).astype(np.float32), *weight.axes)
    return out


def write_model(folder, family, seed=0, **changes):
    """A checkpoint with a tokenizer of one token for each character. Needs no torch."""
    built = model(family, changes=changes)
    tensors = published_tensors(built.weights, jax.device_get(params(built, seed)))
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(hf_config(family, **changes)))
    return write_tokenizer(folder)


def write_tokenizer(folder, **special):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    symbols = ["</s>", "<s>", " ", *string.digits, *string.ascii_letters, *string.punctuation][:VOCAB]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.decoder = decoders.Fuse()
    template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}="
    special |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(folder)
    return folder


def trajectory(prompt, response, routes=None, loss_mask=None):
    prompt, response = np.asarray(prompt, np.int32), np.asarray(response, np.int32)
    mask = np.ones(len(response), bool) if loss_mask is None else np.asarray(loss_mask, bool)
    zeros = np.zeros(len(response), np.float32)
    return Trajectory((Sequence(prompt, response, zeros, mask, zeros.astype(np.int32), "stop", routes),))


def groups(seed=0):
    """Three groups of very unequal lengths, and their advantages."""
    rng = np.random.default_rng(seed)
    shapes = [(20, [1, 90, 7, 33]), (1, [2, 60, 5, 11]), (37, [80, 3, 45, 1])]
    prompts = [rng.integers(VOCAB, size=length) for length, _ in shapes]
    made = [trajectory(p, rng.integers(VOCAB, size=n)) for p, (_, ns) in zip(prompts, shapes, strict=True) for n in ns]
    return made, rng.normal(size=len(made)).astype(np.float32)


def packing(model, row_length=512, **changes):
    spec = PackingSpec(row_length, model.layout.rows, model.row_order(row_length), 12, 128, VOCAB, model.shares_prompts)
    return dataclasses.replace(spec, **changes)


def run_gradients(model, trajectories, advantages, spec=None, config=None, values=None, edit=lambda batch: batch):
    values, batch = values or params(model), edit(pack(trajectories, advantages, spec or packing(model)))
    trained = {name: value for name, value in values.items() if model.is_trained(name)}
    frozen = {name: value for name, value in values.items() if name not in trained}
    micro = jax.tree.map(lambda x: model.layout.put(x, None, "tokens"), batch.micro)
    run = jax.jit(functools.partial(gradients, model, AuxiliaryModels(), StepSettings.of(config or Config())))
    return jax.device_get(run(trained, frozen, batch._replace(micro=micro), {}))


def learner(model, config, spec=None, **seeds):
    """`seeds` gives the weights of the `critic`, `reference` or `teacher`; without one they are the policy's."""
    models = {"policy": model, **AuxiliaryModels.of(model, config)._asdict()}

    def like(role, described):
        values = jax.device_get(params(models[role], seeds.get(role, 0)))
        return {name: jax.device_put(values[name].astype(d.dtype), d.sharding) for name, d in described.items()}

    def start(role, described):
        critic = described.critic and start("critic", described.critic)
        return TrainState(like(role, described.params), weights.zeros(described.adam), critic)

    state, frozen = start("policy", describe_state(model, config)), like("policy", describe_frozen(model, config))
    others = {role: like(role, described) for role, described in describe_auxiliary(model, config).items()}
    return Learner(model, config, (spec or packing(model)).capacity, state, frozen, others)


def assert_close(got, wanted, tolerance=1e-4):
    """Each array, relative to its largest entry, which must not be 0."""

    def check(path, a, b):
        scale = np.abs(b).max()
        assert scale > 0, f"{path} is all zeros"
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=str(path))

    jax.tree.map_with_path(check, jax.device_get(got), jax.device_get(wanted))

"""A tiny random DeepSeek-V4 with every kind of layer, and documents long enough that the window and top-k both bite."""

import json
import zlib

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.families import read_architecture
from jaxrl.models.families.deepseek_v4.architecture import CSA, HCA, WINDOW
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from tests import tiny

CONFIG = {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "vocab_size": tiny.VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "layer_types": [WINDOW, CSA, HCA, CSA],
    "num_hash_layers": 2,
    "compress_rates": {CSA: 4, HCA: 16},
    "sliding_window": 12,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_n_heads": 24,  # so many that no two scores tie at 0
    "index_head_dim": 12,
    "index_topk": 5,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 2048,
    "rope_theta": 100.0,
    "compress_rope_theta": 1600.0,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128},
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
}
REPLAY = (4, 2, 8)


def model(changes=None, *, lora=0, remat="full", **where):
    arch = read_architecture(json.loads(json.dumps(CONFIG | (changes or {}))))
    return Transformer(arch, tiny.layout(arch.dimensions(), **where), Lora(lora, 8.0), remat)


def values(model, seed=0, scale=0.2):
    """Sinks, biases and the table are random too, and the same on every mesh."""
    out = {}
    for name, weight in model.weights.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if weight.integer:
            order = rng.random((*weight.shape[:-1], model.arch.experts)).argsort()
            out[name] = order[..., : weight.shape[-1]].astype(np.int32)
        else:
            centre = name.endswith(("norm.weight", ".scale"))
            out[name] = rng.normal(centre, 1.0 if name.endswith("sink") else scale, weight.shape).astype(np.float32)
    return out


def params(model, seed=0):
    return {name: model.layout.put(value, *model.weights[name].axes) for name, value in values(model, seed).items()}


def tensors(model, params):
    """Under DeepSeek's names."""
    stacks = jax.device_get(params)
    return {stored: value[i] for n, value in stacks.items() for i, stored in stored_tensors(n, model.weights[n])}


def write_model(folder, changes=None, scale=0.2):
    """With the tokenizer of the other tiny models."""
    built = model(changes)
    tiny.write_model(folder, "qwen3")
    save_file(tensors(built, values(built, scale=scale)), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | (changes or {})))
    return folder


def documents(seed=0):
    """Lengths around the blocks and the window, one longer than a context shard, and their advantages."""
    rng = np.random.default_rng(seed)
    shapes = [(30, 108), (1, 1), (2, 2), (3, 2), (9, 5), (2, 15), (7, 11), (20, 14), (5, 67)]
    made = [tiny.trajectory(*(rng.integers(tiny.VOCAB, size=n) for n in shape)) for shape in shapes]
    return made, rng.normal(size=len(made)).astype(np.float32)

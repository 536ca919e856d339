"""transformers is the oracle: it makes the checkpoints, and computes logits and gradients on them."""

import json

import jax
import numpy as np
import pytest

from jaxrl.models import weights
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.transformer import Rows, Transformer
from tests import tiny

torch = pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
transformers = pytest.importorskip("transformers")

SHORT = {"original_max_position_embeddings": 64}
CASES = {
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases, llama3 rope": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SHORT,
            },
        },
    ),
    "qwen2, linear rope": ("qwen2", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "qwen3, yarn": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, **SHORT}}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe, raw gates": ("qwen3_moe", {"norm_topk_prob": False, "tie_word_embeddings": True}),
}


def load(path, **where):
    pretrained = HFCheckpoint(str(path))
    model = Transformer(pretrained.arch, tiny.layout(**where))
    pretrained.check(model.weights)
    return model, weights.load(model, pretrained, weights.describe(model, model.weights))


def logits_of(model, params, tokens):
    padded = np.pad(tokens, (0, 128 - len(tokens))).astype(np.int32)
    rows = Rows(padded, np.arange(128), np.full(128, 127))
    return np.asarray(jax.jit(model.logits)(params, rows))[: len(tokens)]


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_of_tiny_models(case, tmp_path):
    family, changes = CASES[case]
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tiny.hf_config(family, **changes))
    )
    for name, value in oracle.named_parameters():
        value.data.normal_(float(name.endswith("norm.weight")), 0.2)
    oracle.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    model, params = load(tmp_path)

    tokens = np.random.default_rng(0).integers(tiny.VOCAB, size=100)
    tiny.assert_close(logits_of(model, params, tokens), oracle(torch.tensor(tokens)[None]).logits[0].detach().numpy())

    trajectories, advantages = tiny.groups()
    total = sum(trajectory.length for trajectory in trajectories)
    for trajectory, advantage in zip(trajectories, advantages, strict=True):
        (sequence,) = trajectory.sequences
        ids = torch.tensor(np.concatenate([sequence.prompt, sequence.response]), dtype=torch.long)
        logprobs = oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        (-float(advantage) * logprobs[len(sequence.prompt) - 1 :].sum() / total).backward()
    # Saving the gradients as weights lets transformers name them, and split its fused experts.
    for value in oracle.parameters():
        value.data = value.grad
    oracle.save_pretrained(tmp_path / "gradients")
    wanted = load(tmp_path / "gradients")[1]
    tiny.assert_close(tiny.run_gradients(model, trajectories, advantages, values=params)[0], wanted)
    names = [stored for name, weight in model.weights.items() for _, stored in stored_tensors(name, weight)]
    assert sum(value.size for value in params.values()) == oracle.num_parameters() and len(set(names)) == len(names)


@pytest.mark.hub
def test_logits_of_the_real_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, params = load(name)
    text = "Natalia counted the boats in the harbour. There were 48 at dawn, and half as many by noon. How many left?"
    tokens = np.array(HFCheckpoint(name).tokenizer().encode(text))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    error = np.abs(
        logits_of(model, params, tokens) - oracle(torch.tensor(tokens)[None]).logits[0].detach().numpy()
    ).max()
    print(f"largest logit error {error:.1e}")
    assert error < 1e-3

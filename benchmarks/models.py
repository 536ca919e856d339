"""Small random Llama checkpoints whose responses have a known length, and prompts for them."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.harness import SMOLLM, Bench

if TYPE_CHECKING:  # The harness has to stay small.
    import numpy as np


class Shape(NamedTuple):
    width: int
    layers: int
    vocab: int
    stop_chance: float  # of each token, whatever came before
    prompt_tokens: int


TINY = Shape(width=64, layers=1, vocab=128, stop_chance=1 / 8, prompt_tokens=8)


def random_model(bench: Bench, shape: Shape) -> dict[str, str]:
    """The paths of a `model`, and of `data` with a `question` in each line."""
    arguments = {"folder": str(bench.folder()), "shape": shape}
    made = bench.call(f"a random model of width {shape.width}", __name__, arguments)
    return {"model": made["model"], "data": made["data"]}


def smollm(bench: Bench) -> str:
    """Its folder. Downloading is never timed."""
    return bench.call("the download of SmolLM2", __name__, {})["model"]


def measure(folder: str = "", shape: list[Any] | None = None) -> dict[str, str]:
    if shape is None:
        from jaxrl.models.checkpoints.reader import HFCheckpoint

        return {"model": str(HFCheckpoint(SMOLLM).folder)}
    return _write(Path(folder), Shape(*shape))


def random_llama(
    width: int, layers: int, vocab: int, rng: "np.random.Generator"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the config of a model whose responses end at token 0."""
    import numpy as np

    heads, hidden = width // 64, 8 * width // 3 // 32 * 32
    kv_heads = max(1, heads // 3)
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (64 * kv_heads, width),
        "self_attn.v_proj": (64 * kv_heads, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    sizes = {f"model.layers.{i}.{name}": size for i in range(layers) for name, size in layer.items()}
    sizes |= {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    tensors = {
        f"{name}.weight": 0.02 * rng.standard_normal(size, np.float32) if len(size) > 1 else np.ones(size, np.float32)
        for name, size in sizes.items()
    }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rope_theta": 10000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    return tensors, config


def _write(folder: Path, shape: Shape) -> dict[str, str]:
    import numpy as np
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    width, vocab, rng = shape.width, shape.vocab, np.random.default_rng(0)
    tensors, config = random_llama(width, shape.layers, vocab, rng)
    # One feature dwarfs the others, so the last norm makes it sqrt(width) at every token: a bias, which Llama lacks.
    # It lifts the logit of token 0, the end of a response, over the rest, which are all near 0.
    tensors["model.embed_tokens.weight"][:, 0] = 8 * math.sqrt(width)
    tensors["lm_head.weight"][:, 0] = 0
    odds = shape.stop_chance / (1 - shape.stop_chance)
    tensors["lm_head.weight"][0, 0] = math.log(odds * (vocab - 1)) / math.sqrt(width)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    words = ["</s>", "<|endoftext|>", *(f"w{i}" for i in range(2, vocab))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": words[0],
        "pad_token": words[1],
        "chat_template": "{{ messages[-1].content }}",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    questions = [" ".join(rng.choice(words[2:], shape.prompt_tokens)) for _ in range(1024)]
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"question": question, "answer": "0"}) + "\n" for question in questions))
    return {"model": str(folder), "data": str(data)}

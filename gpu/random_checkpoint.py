"""A random checkpoint of Qwen2.5-1.5B's shape, with prompts, for a whole step that needs no download.

Each character is one token. The end of a response is one token of 151,936, so nearly all reach the limit.
"""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu.speed import QWEN, TINY

_END = "<|endoftext|>"
_PROMPTS = 1024


def measure(folder: str, prompt_tokens: int, tiny: bool) -> dict[str, str]:
    """Writes it into `folder`. Returns the paths of the `model`, and of `data` with a `question` in each line."""
    path, rng = Path(folder), np.random.default_rng(0)
    config = QWEN | TINY if tiny else QWEN
    config = config | {"architectures": ["Qwen2ForCausalLM"], "bos_token_id": None, "eos_token_id": 0}
    (path / "config.json").write_text(json.dumps(config))
    save_file(_tensors(config, rng), path / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(path, config["vocab_size"])
    questions = ["".join(rng.choice(list(string.ascii_lowercase), prompt_tokens)) for _ in range(_PROMPTS)]
    data = path / "prompts.jsonl"
    data.write_text("".join(json.dumps({"question": question, "answer": "0"}) + "\n" for question in questions))
    return {"model": folder, "data": str(data)}


def _tensors(config: dict, rng: np.random.Generator) -> dict[str, np.ndarray]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    key_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.o_proj.weight": (width, width),
        "mlp.gate_proj.weight": (hidden, width),
        "mlp.up_proj.weight": (hidden, width),
        "mlp.down_proj.weight": (width, hidden),
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    for name, outputs in {"q": width, "k": key_width, "v": key_width}.items():
        layer |= {f"self_attn.{name}_proj.weight": (outputs, width), f"self_attn.{name}_proj.bias": (outputs,)}
    sizes = {f"layers.{i}.{name}": size for i in range(config["num_hidden_layers"]) for name, size in layer.items()}
    sizes |= {"embed_tokens.weight": (config["vocab_size"], width), "norm.weight": (width,)}
    return {
        f"model.{name}": np.ones(size, np.float32) if "norm" in name else 0.02 * rng.standard_normal(size, np.float32)
        for name, size in sizes.items()
    }


def _write_tokenizer(folder: Path, vocab: int) -> None:
    """Byte-level, as Qwen's is, with no merges."""
    words = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{i}" for i in range(len(words), vocab)]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": _END, "pad_token": _END, "chat_template": "{{ messages[-1].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

"""A random Llama that thinks for a while in every turn, and then calls `search` in the Hermes format.

Each token's embedding has one large feature, its state, and the head lifts all tokens of the next state. So the words
are random, but a thought counts down. The template starts a turn with the last word of the message before, whose class
is the count. The layers are random and dense, and cost what any would.
"""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from benchmarks.episodes import CALL, END
from benchmarks.models import random_llama
from benchmarks.peers import search

_LIFT = 26  # of the next state's logits
_QUESTIONS = 1024
_SPECIAL = [END, "<|im_start|>", "<|endoftext|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_UNKNOWN = " word"  # any other, as in the tool's description
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou can call these functions.\n{% for tool in tools %}"
    "{{ tool.function.name }}: {{ tool.function.description }} {{ tool.function.parameters | tojson }}\n"
    "{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.role == 'tool' %}<tool_response>{{ message.content }}</tool_response>"
    "{% else %}{{ message.content }}{% endif %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n {{ messages[-1].content.split(' ')[-1] }}{% endif %}"
)


def measure(folder: str, width: int, layers: int) -> dict[str, str]:
    """Writes the model and its questions, and returns their paths."""
    path = Path(folder)
    pieces = [piece for piece in CALL if isinstance(piece, str)]
    named = list(dict.fromkeys([*_SPECIAL, *_TAGS, *pieces, _UNKNOWN, "assistant", "\n"]))
    tokens = [*named, *(f" w{number}" for number in range(len(named), search.VOCABULARY))]
    _write_tokenizer(path, tokens)
    thought = range(search.LONGEST_THOUGHT, -1, -1)
    states = [
        [tokens.index(state)] if isinstance(state, str) else list(search.words_of_class(state))
        for state in (*thought, *CALL)
    ]
    _write_weights(path, width, layers, states)
    rows = [{"question": search.question(number), "answer": "0"} for number in range(_QUESTIONS)]
    data = path / "questions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"model": folder, "data": str(data)}


def _write_weights(folder: Path, width: int, layers: int, states: list[list[int]]) -> None:
    """`states` has the tokens of each state, in the order in which they follow each other."""
    tensors, config = random_llama(width, layers, search.VOCABULARY, np.random.default_rng(0))
    embedding = tensors["model.embed_tokens.weight"]
    head = tensors["lm_head.weight"]
    for feature, own in enumerate(states):
        embedding[own, feature] = 8 * math.sqrt(width)  # The last norm makes it sqrt(width).
    for feature, following in enumerate(states[1:]):
        head[following, feature] += _LIFT / math.sqrt(width)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))


def _write_tokenizer(folder: Path, tokens: list[str]) -> None:
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w\s]+|\s"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": "<|endoftext|>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

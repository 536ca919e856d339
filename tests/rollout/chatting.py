"""Tokenizers with chat templates that call tools, and a model whose turns the test writes."""

import asyncio
import dataclasses

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jaxrl.config import DataConfig
from jaxrl.data.prompts import PromptRenderer
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.turns import Turns
from jaxrl.samplers.types import Sampler, Sampling, Sequence

# Like a reasoning model's, it drops the thinking of earlier turns.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def deepseek(text):
    """DeepSeek's tokens have a wide bar and a low block where `text` has | and ~."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


STOP_TOKENS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", deepseek("<|end~of~sentence|>")]
SPECIAL = [*STOP_TOKENS, "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|bos|>"]
STOP_TOKENS += ["<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|user|>", "<|observation|>", "</s>"]
STOP_TOKENS += ["<|endoftext|>"]
# As in the published tokenizers, these are single tokens but not special ones.
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ADDED += map(deepseek, ["<|User|>", "<|Assistant|>", "|DSML|"])


def make_tokenizer(template=TEMPLATE, special=()):
    """One token for each byte, the control tokens of Qwen, Llama and DeepSeek, and any more that are `special`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(ADDED)
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<|bos|>")


def make_chat(template=TEMPLATE, special=(), **data):
    tokenizer = make_tokenizer(template, special)
    return Chat(tokenizer, PromptRenderer(DataConfig(**data), tokenizer))


class Saying(Sampler):
    """Writes `turns` in order in each episode. A turn is text, token ids, or an async function of the prompt's text."""

    def __init__(self, chat, *turns):
        self.tokenizer = chat.tokenizer
        self.turns = turns
        self.requests = []

    async def generate(self, prompt, sampling, key):
        self.requests.append((prompt.tolist(), sampling))
        await asyncio.sleep(0)
        turn = self.turns[min(key[-1], len(self.turns) - 1)]
        if callable(turn):
            turn = await turn(self.tokenizer.decode(prompt))
        tokens = self.tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
        tokens = tokens[: sampling.max_new_tokens]
        ending = {"finish_reason": "stop" if self.tokenizer.decode(tokens[-1:]) in STOP_TOKENS else "length"}
        for stop in sampling.stop:
            for count in range(len(tokens)):
                if stop in self.tokenizer.decode(tokens[:count]):
                    tokens = tokens[:count]
                    ending = {"finish_reason": "stop", "stop_string": stop}
                    break
        ones = np.ones(len(tokens), np.int32)
        sequence = Sequence(prompt, np.array(tokens, np.int32), -np.float32(tokens), ones > 0, ones, "")
        return dataclasses.replace(sequence, **ending)


def turns_of(chat, sampler, max_new_tokens=2000):
    return Turns(sampler, Sampling(max_new_tokens), (0,), chat)


def whole_text(chat, sequence):
    return chat.tokenizer.decode([*sequence.prompt, *sequence.response])


def trained_text(chat, sequence):
    return chat.tokenizer.decode(sequence.response[sequence.loss_mask])

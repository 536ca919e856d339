"""Takes rows all the way to tokens, and shows them with [ and ] around what is in the loss."""

import itertools

from jaxrl.config import Config, DataConfig, SFTConfig
from jaxrl.data.supervised.examples import ExampleMaker
from jaxrl.data.supervised.store import load_demonstrations
from jaxrl.data.supervised.turns import TurnMarker
from tests.rollout.chatting import STOP_TOKENS, make_tokenizer

CHATML = (
    "{% if tools %}<|im_start|>tools {{ tools | map(attribute='function.name') | join }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def chat(*texts):
    """The user's and the assistant's messages, by turns. A dict is the rest of a message."""
    pairs = zip(itertools.cycle(["user", "assistant"]), texts)
    return [{"role": role} | (text if isinstance(text, dict) else {"content": text}) for role, text in pairs]


def load(rows, template=CHATML, *, tokenizer=None, max_tokens=4000, min_reward=None, **data):
    """The rows, and what makes examples of them."""
    tokenizer = tokenizer or make_tokenizer(template)
    tokenizer.eos_token = "<|eot_id|>"
    config = Config(data=DataConfig(**data), sft=SFTConfig(enabled=True, min_reward=min_reward))
    stops = [token for token in tokenizer.convert_tokens_to_ids(STOP_TOKENS) if token is not None]
    maker = ExampleMaker(TurnMarker(config.data, tokenizer, stops), tokenizer, len(tokenizer), max_tokens, "the limit")
    return load_demonstrations(rows, "train", config, tokenizer, "data.train"), maker


def shown(example, tokenizer):
    def text(tokens, trained):
        stretches = itertools.groupby(zip(tokens.tolist(), trained, strict=True), key=lambda pair: pair[1])
        decoded = [(tokenizer.decode([token for token, _ in pairs]), is_in) for is_in, pairs in stretches]
        return "".join(f"[{words}]" if is_in else words for words, is_in in decoded)

    texts = [text(*sequence) for sequence in example.sequences]
    return [each.replace("<|im_start|>", "^").replace("<|im_end|>", "$").replace("<|eot_id|>", "#") for each in texts]


def marked(rows, template=CHATML, **options):
    """The sequences of all rows. ^ and $ stand for ChatML's two tokens, and # for the tokenizer's end of text."""
    source, maker = load(rows, template, **options)
    maker.survey(source)
    return [text for example in maker.make(source, range(len(source))) for text in shown(example, maker.tokenizer)]

"""Tools, thinking, second turns and streaming in each family. The oracle is its published chat template."""

import asyncio
import dataclasses
import json
import re
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pytest

from jaxrl.config import DataConfig
from jaxrl.data.messages import for_template, read_message
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.thinking import after_first_thinking
from jaxrl.errors import UserError
from jaxrl.rewards.code.extraction import extract_code
from jaxrl.rollout.tool_formats import FORMATS
from jaxrl.rollout.transcript import episode_messages, read_turn, text_without_tool_results, tokens_of_reply
from jaxrl.rollout.types import Trajectory
from tests.rollout import chatting
from tests.rollout.chatting import deepseek

TYPES = {"id": "string", "more": "object", "n": "integer", "text": "string"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": "A."} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in ("take_note", "now")
]
ARGUMENTS = {"id": "007", "more": {"list": [1.5, True]}, "n": 7, "text": ' é "a" {b:1};\n  c)\nd( <e>'}
CALLS = [{"name": "take_note", "arguments": ARGUMENTS}, {"name": "now", "arguments": {}}]
QUESTION = [{"role": "user", "content": "Note it."}]
CONTROL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c\w[\w\u2581]*\uff5c>|\[/?[A-Z_]{4,}\]')
END = deepseek("<|end~of~sentence|>")


@dataclass(frozen=True)
class Family:
    """What the model's card says of it."""

    form: str
    stop: str
    thinks: str = "{}"  # a turn that thinks `Hm.` and then says {}
    stop_after_calls: str = ""
    arguments: dict = field(default_factory=dict)  # of the template
    ids: tuple[str, str] = ("call_a", "call_b")
    most_calls: int = 2


THINK = "<think>Hm.</think>{}"
GEMMA = Family(
    "gemma", "<turn|>", "<|channel>thought\nHm.\n<channel|>{}", "<|tool_response>", {"enable_thinking": True}
)
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}"
MISTRAL_IDS = ("aaaaaaaa1", "bbbbbbbb2")
FAMILIES = {
    "qwen3_5_think": Family("qwen_xml", "<|im_end|>", "Hm.\n</think>\n\n{}"),
    "gemma4": GEMMA,
    "gemma4_v5": GEMMA,
    "gemma4_v10": GEMMA,
    "gptoss": Family("harmony", "<|return|>", HARMONY, "<|call|>", most_calls=1),
    "deepseekv3_v4": Family("deepseek", END),
    "deepseekv3_v5": Family("deepseek", END),
    "kimi_k2": Family("kimi", "<|im_end|>", THINK, ids=("functions.take_note:0", "functions.now:1")),
    "glm4moe": Family("glm", "<|user|>", "\n<think>Hm.</think>\n{}", "<|observation|>"),
    "mistral_nemo": Family("mistral_list", "</s>", ids=MISTRAL_IDS),
    "mistral_small_3_2": Family("mistral", "</s>", ids=MISTRAL_IDS),
    "mistral_medium_3_5": Family("mistral", "</s>", "[THINK]Hm.[/THINK]{}", arguments={"reasoning_effort": "high"}),
    "smollm3": Family("hermes", "<|im_end|>", THINK),
    "olmo3_instruct": Family("olmo", "<|im_end|>"),
}
WITHOUT_TOOLS = {
    "deepseekv3_v3": Family("", END),  # It writes calls only for a null `content`, which transformers drops.
    "gemma3": Family("", "<end_of_turn>"),
    "mistral_v2": Family("", "</s>"),
    "olmo3_think": Family("", "<|im_end|>", "Hm.</think>\n\n{}"),
}
EVERY_FAMILY = FAMILIES | WITHOUT_TOOLS


@pytest.fixture
def chat_of(shared_data):
    def make(name, **data):
        file = shared_data / "chat_templates" / f"{name}.jinja"
        template = file.read_text() if file.exists() else pytest.skip(f"{file.name} is absent")
        family = EVERY_FAMILY[name]
        special = sorted({family.stop, *CONTROL_TOKEN.findall(template)})
        chat = chatting.make_chat(template, special, **{"template_args": family.arguments} | data)
        chat.tokenizer.eos_token = family.stop
        return chat

    return make


def published(name, chat, messages, *, prompting=True, tools=TOOLS):
    """The template's own text, for messages in the form that the model's card gives them in."""
    messages = json.loads(json.dumps(messages))
    for message in (message for message in messages if "tool_calls" in message):
        functions = [call["function"] for call in message["tool_calls"]]
        if name == "smollm3":
            texts = [json.dumps(function, ensure_ascii=False) for function in functions]
            message["content"] = "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)
        for function in functions if "deepseek" in name else ():
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    given = {"xml_tools": [tool["function"] for tool in tools]} if name == "smollm3" and tools else {"tools": tools}
    return chat.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=prompting, **given, **EVERY_FAMILY[name].arguments
    )


def calls_and_results(family):
    pairs = list(zip(family.ids, CALLS, strict=True))[: family.most_calls]
    calls = [{"id": each, "type": "function", "function": call} for each, call in pairs]
    results = [
        {"role": "tool", "tool_call_id": each, "name": call["name"], "content": f'"{call["name"]}"\nis done'}
        for each, call in pairs
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}, results


def turn_of_calls(name, chat):
    """The prompt, the model's turn with its stop token, and what follows up to its next turn."""
    family = FAMILIES[name]
    called, results = calls_and_results(family)
    prompt = published(name, chat, QUESTION)
    whole = published(name, chat, [*QUESTION, called, *results])
    assert whole.startswith(prompt)
    turn, stop, reply = whole.removeprefix(prompt).partition(family.stop_after_calls or family.stop)
    return prompt, turn + stop, reply


def sampled(chat, prompt, *turns):
    sampler = chatting.turns_of(chat, chatting.Saying(chat, *turns))
    return sampler, asyncio.run(sampler.generate(chat.tokenizer.encode(prompt, add_special_tokens=False)))


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_round_trip_and_the_sequence_is_the_templates_text(chat_of, name):
    chat, family = chat_of(name), FAMILIES[name]
    assert chat.check_tools() is FORMATS[family.form]
    prompt, turn, reply = turn_of_calls(name, chat)
    answer = family.thinks.format("It is 5.")
    if reply.endswith("<|channel>thought\n"):
        answer = answer.removeprefix("<|channel>thought\n")
    sampler, sequence = sampled(chat, prompt, turn, answer + family.stop)
    if "deepseek" not in name:
        assert chat.tokenizer.decode(chat.prompt_tokens(QUESTION, TOOLS)) == prompt
    calls = sampler.tool_calls(sequence, TOOLS)
    assert [{"name": call.name, "arguments": call.arguments} for call in calls] == CALLS[: family.most_calls]

    results = calls_and_results(family)[1]
    # A client may give no names, and ids of its own.
    bare = [{"role": "tool", "tool_call_id": "its own", "content": result["content"]} for result in results]
    assert chat.tokenizer.decode(tokens_of_reply(sequence, bare, chat)) == reply
    results = [result | {"tool_call_id": call.id} for result, call in zip(results, calls, strict=True)]
    sequence = asyncio.run(sampler.reply(sequence, results))
    assert chatting.whole_text(chat, sequence) == prompt + turn + reply + answer + family.stop
    assert chatting.trained_text(chat, sequence) == turn + answer + family.stop

    last = read_turn(sequence, chat)
    assert (last.reasoning, last.message()["content"]) == ("Hm." if "Hm." in answer else "", "It is 5.")
    first, *others, final = episode_messages(Trajectory((sequence,)), "", chat, TOOLS)
    assert [call["function"] for call in for_template([first])[0]["tool_calls"]] == CALLS[: family.most_calls]
    assert (others, final["content"]) == (results, answer)
    graded = text_without_tool_results(sequence, chat)
    assert graded.endswith("It is 5.") and "is done" not in graded


@pytest.mark.parametrize("name", FAMILIES)
def test_earlier_calls_reach_the_prompt_whatever_their_ids(chat_of, name):
    chat, family = chat_of(name), FAMILIES[name]
    called, results = calls_and_results(family)
    if "deepseek" not in name:
        tokens = chat.prompt_tokens([*QUESTION, read_message(called), *results], TOOLS)
        assert chat.tokenizer.decode(tokens) == published(name, chat, [*QUESTION, called, *results])
    called = read_message({"role": "assistant", "tool_calls": CALLS})
    results = [{"role": "tool", "content": "first result"}, {"role": "tool", "content": "second result"}]
    prompt = chat.tokenizer.decode(chat.prompt_tokens([*QUESTION, called, *results], TOOLS))
    tools, _, after = prompt.partition("Note it.")
    assert "take_note" in tools and "Does it." in tools
    assert re.search("take_note.*007.*first result.*second result", after, re.DOTALL) and "now" in after
    if family.form in ("gemma", "harmony", "kimi"):  # whose results name their functions
        assert re.search("take_note(?:(?!007).)*first result.*now.*second result", after, re.DOTALL)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_users_reply_is_the_templates_text(chat_of, name):
    chat, family = chat_of(name), EVERY_FAMILY[name]
    second = [{"role": "user", "content": "Sure?"}]
    whole = published(name, chat, [*QUESTION, {"role": "assistant", "content": "It is 5."}, *second], tools=None)
    wanted = whole.partition("It is 5.")[2].removeprefix("<|end|>" if name == "gptoss" else family.stop)
    after = chat.tokenizer.convert_tokens_to_ids(family.stop)
    assert chat.tokenizer.decode(chat.reply_tokens(second, after)) == wanted and family.stop not in wanted[:12]


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_template_without_tools_is_refused(chat_of, name):
    with pytest.raises(UserError, match=r"does not show tools.*data\.chat_template"):
        chat_of(name).check_tools()


def test_a_template_that_leaves_calls_out_earns_one_warning(caplog):
    chat = chatting.make_chat("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert chat.tool_format is None and not caplog.text
    for _ in range(2):
        chat.prompt_tokens([*QUESTION, read_message({"role": "assistant", "tool_calls": CALLS}), *QUESTION])
    assert caplog.text.count("the chat template writes none") == 1


@pytest.mark.parametrize("name", ["gptoss", "mistral_small_3_2", "smollm3"])
def test_a_fixed_date_gives_the_text_that_the_template_gives_on_that_day(chat_of, name):
    chat = chat_of(name)
    today, then = (PromptRenderer(DataConfig(), chat.tokenizer, now) for now in (datetime.now(), datetime(2031, 3, 1)))
    assert today.render(QUESTION, "") == published(name, chat, QUESTION, tools=None)
    assert re.search("2031-03-01|01 March 2031", then.render(QUESTION, ""))


@pytest.mark.parametrize("name", [name for name, family in EVERY_FAMILY.items() if "Hm." in family.thinks])
def test_rewards_find_the_answer_behind_the_thinking(name):
    thinks = EVERY_FAMILY[name].thinks.replace("Hm.", "```python\ndraft\n```")
    assert after_first_thinking(thinks.format("It is 5.")).strip() == "It is 5."
    assert after_first_thinking(thinks.partition("draft")[0]) is None
    assert extract_code(thinks.format("bare"), "", is_program=True)[1].strip() == "bare"


def check_stream(chat, given, text):
    """Returns all that could be sent early."""
    sent = ("", "")
    for end in range(len(text) + 1):
        now = chat.partial_turn(text[:end], given)
        assert all(map(str.startswith, now, sent)), text[:end]
        sent = now
        for calls in (True, False) if end % 7 == 0 or end == len(text) else ():  # The turn may end anywhere.
            turn = chat.parse_turn(text[:end], given, "call", TOOLS, calls=calls)
            assert turn.reasoning.startswith(sent[0]) and turn.message()["content"].startswith(sent[1]), text[:end]
    return sent


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stream_only_grows_and_holds_back_calls_and_marks(chat_of, name):
    chat, family = chat_of(name), FAMILIES[name]
    prompt, turn, _ = turn_of_calls(name, chat)
    given = np.array(chat.tokenizer.encode(prompt, add_special_tokens=False))
    reasoning = "Hm." if "Hm." in family.thinks else ""
    said = "So a < b, [c] and {d}."
    assert check_stream(chat, given, family.thinks.format(said)) == (reasoning, said)
    calls = turn.removesuffix(family.stop_after_calls or family.stop).rpartition("</think>")[2]
    calls = "<|end|><|start|>assistant" + calls if name == "gptoss" else calls
    assert check_stream(chat, given, family.thinks.format(" I will. ") + calls)[1].strip() == "I will."


def test_a_stream_holds_back_a_call_that_is_the_whole_turn():
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
    chat = chatting.make_chat(template + "{% endfor %}<|eot_id|>{% endfor %}")
    assert chat.tool_format is FORMATS["bare_json"]
    given = np.array([1])
    assert check_stream(chat, given, ' <|python_tag|>{"name": "now", "parameters": {}}') == ("", "")
    assert check_stream(chat, given, 'The set {"name": 1}') == ("", 'The set {"name": 1}')
    assert chat.partial_turn("caf\N{REPLACEMENT CHARACTER}", given) == ("", "caf")


def test_harmony_as_the_model_writes_it(chat_of):
    """The template names the function before the channel. The model names it after, and may say something first."""
    chat = chat_of("gptoss")
    prompt = published("gptoss", chat, QUESTION)
    turn = (
        "<|channel|>analysis<|message|>Use to=functions.now.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "I will.<|end|><|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>"
        '{"n": 1}'
    )
    _, sequence = sampled(chat, prompt, turn + "<|call|>")
    read = read_turn(sequence, chat)
    assert (read.reasoning, read.beside_calls) == ("Use to=functions.now.", "I will.")
    assert [(call.name, call.arguments) for call in read.calls] == [("now", {"n": 1})]
    assert check_stream(chat, sequence.prompt, turn) == ("Use to=functions.now.", "I will.")
    assert not read_turn(dataclasses.replace(sequence, finish_reason="length"), chat).calls
    assert chat.parse_turn("no channel", sequence.prompt, "call").answer == "no channel"


@pytest.mark.parametrize(
    ("name", "data", "turn"),
    [
        ("deepseekv3_v5", {"template_args": {"thinking": True}}, "Hm.</think>5"),
        ("olmo3_think", {}, "Hm.</think>\n\n5"),
        ("olmo3_think", {"prefill": "Okay, "}, "Hm.</think>5"),
        ("smollm3", {"prefill": "<think>\nLet me work through all of this with great care, as ever. "}, "Hm.</think>5"),
        ("gptoss", {"prefill": "<|channel|>analysis<|message|>"}, HARMONY.format(5).partition("<|message|>")[2]),
    ],
)
def test_the_prompt_may_open_the_thinking(chat_of, name, data, turn):
    chat = chat_of(name, **data)
    given = np.array(chat.prompt_tokens(QUESTION))
    read = chat.parse_turn(turn, given, "call")
    assert (read.reasoning, read.answer) == check_stream(chat, given, turn) == ("Hm.", "5")


def test_deepseek_is_told_of_its_tools_and_of_how_to_call_them(chat_of):
    chat = chat_of("deepseekv3_v5", system_prompt="Be brief.")
    prompt = chat.tokenizer.decode(chat.prompt_tokens(QUESTION, TOOLS))
    example = '<|tool~calls~begin|><|tool~call~begin|>NAME<|tool~sep|>{"PARAMETER": "VALUE"}<|tool~call~end|>'
    assert "Be brief.\n\n## Tools" in prompt and json.dumps(PARAMETERS) in prompt and deepseek(example) in prompt


def test_mistral_does_not_list_a_probe_before_a_question_that_follows_results(chat_of):
    chat = chat_of("mistral_nemo")
    reply = [{"role": "tool", "tool_call_id": "call_1", "content": "5"}, {"role": "user", "content": "Sure?"}]
    assert chat.tokenizer.decode(chat.reply_tokens(reply, None)).endswith("[/TOOL_RESULTS][INST]Sure?[/INST]")

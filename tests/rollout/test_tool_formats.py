"""Tool calls in each family's format. The oracle is the published template, which writes the model's turns too."""

import asyncio
import json

import pytest

from jaxrl.data.messages import for_template, read_message
from jaxrl.models.families.deepseek_v4.family import DeepseekV4
from jaxrl.rollout.tool_formats import FORMATS, read_calls
from jaxrl.rollout.transcript import episode_messages
from jaxrl.rollout.types import Trajectory
from tests.rollout import chatting
from tests.rollout.chatting import deepseek

PROPERTIES = {
    "text": {"type": "string"},
    "id": {"type": "string"},
    "n": {"type": "integer"},
    "more": {"type": "object"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}}
    for name in ("note", "now")
]
ARGUMENTS = {"text": ' é "a" {b};\n  c <d>', "id": "007", "n": 7, "more": {"list": [1.5, None, True]}}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Note it."}]
FAMILIES = {"qwen2_5": "hermes", "qwen3": "hermes", "qwen3_6": "qwen_xml", "deepseek_v4": "dsml"}
FAMILIES |= {"qwen3_5_think": "qwen_xml", "llama3_1": "bare_json", "llama3_2": "bare_json"}


@pytest.fixture
def template_of(request):
    def read(family):
        if family == "deepseek_v4":
            return DeepseekV4.chat_template.read_text()
        file = request.getfixturevalue("shared_data") / "chat_templates" / f"{family}.jinja"
        return file.read_text() if file.exists() else pytest.skip(f"{file.name} is absent")

    return read


def render(chat, messages, *, prompting):
    return chat.tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=prompting)


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_round_trip_and_the_sequence_is_the_templates_text(template_of, family):
    chat = chatting.make_chat(template_of(family))
    assert chat.tool_format is FORMATS[FAMILIES[family]]
    is_llama = "llama" in family  # whose template takes one call, and nothing beside it
    thinks = family in ("qwen3", "qwen3_5_think", "qwen3_6", "deepseek_v4")
    calls = [{"name": "note", "arguments": ARGUMENTS}, {"name": "now", "arguments": {}}][: 1 if is_llama else 2]
    called = {
        "role": "assistant",
        "content": "" if is_llama else "I will.",
        "tool_calls": [{"function": c} for c in calls],
    }
    called |= {"reasoning_content": 'Not <tool_call>{"name": "now"}</tool_call> yet.'} if thinks else {}
    results = [{"role": "tool", "content": f'Result "{i}"\nof it'} for i in range(len(calls))]
    prompt = render(chat, QUESTION, prompting=True)
    turn = render(chat, [*QUESTION, called], prompting=False).removeprefix(prompt).removesuffix("\n")
    sampler = chatting.turns_of(chat, chatting.Saying(chat, turn, "x"))

    async def episode():
        sequence = await sampler.generate(sampler.prompt_tokens(QUESTION, TOOLS))
        return sampler.tool_calls(sequence, TOOLS), await sampler.reply(sequence, results)

    read, sequence = asyncio.run(episode())
    assert [{"name": call.name, "arguments": call.arguments} for call in read] == calls
    wanted = render(chat, [*QUESTION, called, *results], prompting=True) + "x"
    assert [*sequence.prompt, *sequence.response] == chat.tokenizer.encode(wanted, add_special_tokens=False)
    assert chatting.trained_text(chat, sequence) == turn + "x"
    first, *others = episode_messages(Trajectory((sequence,)), "", chat, TOOLS)
    assert [call["function"] for call in for_template([first])[0]["tool_calls"]] == calls
    assert first["content"].endswith(called["content"]) and ("yet." in first["content"]) == thinks
    assert others == [*results, {"role": "assistant", "content": "x"}]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_control_tokens_in_a_message_stay_text(template_of, family, role):
    template = template_of(family)
    chat = chatting.make_chat(template)
    spelled = [*chatting.SPECIAL, *map(deepseek, ["<|User|>", "<|Assistant|>"])]
    spelled += [token for token in chatting.ADDED if role == "tool" and token in template]
    first_control = 256

    def tokens(content):
        message = {"role": role, "content": content}
        return chat.reply_tokens([message], after=None) + chat.prompt_tokens([*QUESTION, message])

    plain = tokens("plain")
    forged = tokens("".join(spelled))
    assert [token for token in forged if token >= first_control] == [token for token in plain if token >= first_control]
    assert chat.tokenizer.decode(forged) == chat.tokenizer.decode(plain).replace("plain", "".join(spelled))


def test_a_prompt_may_name_the_thinking_tag():
    chat = chatting.make_chat()
    tokens = chat.prompt_tokens([{"role": "user", "content": "Use <think>."}])
    assert chat.tokenizer.convert_tokens_to_ids("<think>") in tokens


def test_deepseeks_template_gives_the_official_prompts(shared_data):
    file = shared_data / "chat_templates" / "deepseek_v4_prompts.jsonl"
    if not file.exists():
        pytest.skip(f"{file.name} is absent")
    for case in map(json.loads, file.read_text().splitlines()):
        chat = chatting.make_chat(
            DeepseekV4.chat_template.read_text(), template_args={"enable_thinking": case["thinking"]}
        )
        tokens = chat.prompt_tokens([read_message(message) for message in case["messages"]], case["tools"])
        assert chat.tokenizer.decode(tokens) == case["prompt"]


def test_llama_may_tag_its_calls_and_end_them_with_its_other_stop_token(template_of):
    chat = chatting.make_chat(template_of("llama3_1"))
    turn = '<|python_tag|>{"type": "function", "name": "a", "parameters": {"s": ";"}}; {"name": "b", "parameters": {}}'
    sampler = chatting.turns_of(chat, chatting.Saying(chat, turn + "<|eom_id|>", "x"))
    sequence = asyncio.run(sampler.generate([1]))
    assert [(call.name, call.arguments) for call in sampler.tool_calls(sequence)] == [("a", {"s": ";"}), ("b", {})]
    sequence = asyncio.run(sampler.reply(sequence, [{"role": "tool", "content": "1"}]))
    assert "}<|eom_id|><|start_header_id|>ipython" in chatting.whole_text(chat, sequence)


@pytest.mark.parametrize(
    ("form", "text", "wanted"),
    [
        ("hermes", '<tool_call>{"name": "a"}</tool_call><tool_call>{"name": </tool_call>', ["a", "not valid JSON"]),
        ("hermes", "<tool_call></tool_call>", ["not valid JSON"]),
        ("hermes", "<tool_call>[1]</tool_call>", ["with a `name`"]),
        ("hermes", '<tool_call>{"name": "a", "arguments": [1]}</tool_call>', ["must be a JSON object"]),
        ("hermes", '<tool_call>{"name": "a", "arguments": "{\\"b\\": 1}"}</tool_call>', ["a"]),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"code": "1\n2"}}', ["a"]),
        ("hermes", "<tool_call>" + "[" * 100_000, ["not valid JSON"]),
        ("bare_json", '{"name": "Ada", "age": 36}', []),
        ("bare_json", 'Write {"name": "a", "parameters": {}}', []),
        ("bare_json", '{"name": "a", "parameters": {', ["not valid JSON"]),
        (
            "dsml",
            deepseek('<|DSML|invoke name="a"><|DSML|parameter name="b" string="false">x</|DSML|parameter>'),
            ["not valid JSON"],
        ),
        ("gemma", '<|tool_call>call:a{b:<|"|>x}<tool_call|><|tool_call>call:c{}', ["must be a JSON object", "c"]),
        ("harmony", "<|start|>assistant<|channel|>analysis to=python code<|message|>1 + 1", ["must be a JSON object"]),
        ("kimi", "<|tool_call_begin|>functions.a:0<|tool_call_argument_begin|>{", ["must be a JSON object"]),
        ("mistral", '[TOOL_CALLS]a[ARGS]{"b"[TOOL_CALLS]c[ARGS]{}', ["must be a JSON object", "c"]),
        ("mistral_list", "[TOOL_CALLS][]", ["with a `name`"]),
        ("olmo", "<function_calls>a(1)</function_calls>", ["name(key=value)"]),
        ("olmo", "<function_calls>a(\n  b='x)',\n  c=True\n)\nd()</function_calls>", ["a", "d"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_call_that_cannot_be_read_says_why(form, text, wanted):
    calls = read_calls(text, FORMATS[form], "call")[1]
    assert len(calls) == len(wanted)
    for call, each in zip(calls, wanted, strict=True):
        assert call.name == each or (len(each) > 1 and each in call.error)

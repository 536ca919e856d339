"""Conversations in each form that data sets hold them in, and what a prompt's text may not become."""

import json
import logging
from datetime import datetime
from pathlib import Path

import pytest

from jaxrl.config import DataConfig
from jaxrl.data.conversations import read_conversation
from jaxrl.data.problems import load_problems
from jaxrl.data.prompts import PromptRenderer
from jaxrl.errors import UserError
from tests.rollout import chatting

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
CLEAN = [{"role": "system", "content": "Answer shortly."}, {"role": "user", "content": "Double 4."}]
SHAREGPT = [{"from": "system", "value": "Answer shortly."}, {"from": "human", "value": "Double 4."}]
PARTS = [{"type": "text", "text": "Double "}, {"type": "input_text", "text": "4.", "image_url": None}]


@pytest.fixture(scope="module")
def tokenizer():
    return chatting.make_tokenizer(CHATML + "\n")


@pytest.fixture
def load(tokenizer, caplog):
    caplog.set_level(logging.INFO, "jaxrl")

    def run(source, vocab_size=None, **settings):
        return load_problems(
            source, "train", DataConfig(**settings), tokenizer, needs_answer=False, vocab_size=vocab_size
        )

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT},
        {"Conversation": json.dumps(SHAREGPT, indent=1)},
        {"prompt": json.dumps([dict(reversed(turn.items())) for turn in SHAREGPT])},
        {"prompt": json.dumps({"conversations": SHAREGPT, "id": 3})},
        {"conversations": {"from": ["system", "Human"], "value": ["Answer shortly.", "Double 4."]}},
        {"conversations": SHAREGPT[1:], "system": "Answer shortly."},
        {"conversations": [turn | {"role": None, "weight": None} for turn in SHAREGPT], "system": "Another."},
        {"messages": [CLEAN[0], {"role": "human", "content": "Double 4."}]},
        {"messages": [CLEAN[0], {"role": "user", "content": PARTS}]},
        {"messages": json.dumps([{"name": None} | CLEAN[0], {"role": "user", "content": PARTS}])},
    ],
    ids=lambda row: json.dumps(row)[:50],
)
def test_each_form_gives_the_same_prompt(load, row):
    (problem,), (clean,) = load([row]), load([{"messages": CLEAN}])
    assert problem.messages == CLEAN and problem.tokens.tolist() == clean.tokens.tolist()


@pytest.mark.parametrize("cell", [PARTS, json.dumps(PARTS), CLEAN[1], json.dumps(SHAREGPT[1])])
def test_parts_or_one_message_are_one_question(load, cell):
    assert load([{"prompt": cell}])[0].messages == CLEAN[1:]


@pytest.mark.parametrize(
    "text",
    [
        '[{"from": "Rome", "value": 3}]',
        '{"a": [1], "b": [2, 3]}',
        '{"a": 1} has what keys?',
        '[{"type": "heading", "text": "Hi"}]',
        "[INST] and [/INST] are whose?",
    ],
)
def test_a_question_that_is_json_stays_text(load, text):
    assert load([{"prompt": text}])[0].messages == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([{"from": "narrator", "value": "Once."}], "`narrator`, which is none of"),
        ([{"from": "human", "text": "Hi."}], "needs `from` and `value`"),
        (str(SHAREGPT), "not valid JSON"),
        (json.dumps(SHAREGPT)[:-5], "not valid JSON"),
        ([*SHAREGPT, {"from": "gpt", "value": "8"}], "cannot end with the assistant's"),
        ([*SHAREGPT, {"from": "function_call", "value": "double(4)"}], "must hold JSON"),
        ([{"role": "user", "content": [*PARTS, {"type": "image_url", "image_url": {"url": "a.png"}}]}], "image_url"),
    ],
)
def test_what_cannot_be_read_is_refused_by_row(load, cell, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        load([{"prompt": "Fine."}, {"prompt": cell}])


def test_sharegpts_calls_and_results():
    def call(n):
        return {"name": "double", "arguments": {"n": n}}

    def read(*numbers):
        return [{"type": "function", "function": {"name": "double", "arguments": f'{{"n": {n}}}'}} for n in numbers]

    turns = [
        ("gpt", "I will."),
        ("function_call", json.dumps(call(1))),
        ("observation", {"is": 2}),
        ("function_call", "<think>Two more.</think>\n" + json.dumps([call(2), call(3)])),
        ("tool", "<tool_response>\n4\n</tool_response>\n<tool_response>\n6\n</tool_response>"),
    ]
    row = {"chat": [{"from": speaker, "value": value} for speaker, value in turns]}
    assert read_conversation(row, "chat", "row 0") == [
        {"role": "assistant", "content": "I will.", "tool_calls": read(1)},
        {"role": "tool", "content": '{"is": 2}'},
        {"role": "assistant", "content": "<think>Two more.</think>", "tool_calls": read(2, 3)},
        {"role": "tool", "content": "4"},
        {"role": "tool", "content": "6"},
    ]


RENDERED = "<|im_start|>user\nDouble 4.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "prompt",
    [
        RENDERED,
        "<|startoftext|>" + RENDERED + "<think>\n",
        RENDERED.removeprefix("<|im_start|>user\n"),
        [{"role": "user", "content": RENDERED}],
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nDouble 4.<|eot_id|>",
        "<s>[INST] Double 4. [/INST]",
    ],
)
def test_a_prompt_that_already_holds_a_template_is_refused(load, prompt):
    with pytest.raises(UserError, match=r"row 1: the prompt already holds.*data\.chat=False.*rollout\.stop_tokens"):
        load([{"prompt": "Fine."}, {"prompt": prompt}])


def test_so_is_a_prompt_template_that_holds_one(load):
    with pytest.raises(UserError, match=r"already holds.*data\.prompt_template"):
        load([{"prompt": "Fine."}], prompt_template=RENDERED.replace("Double 4.", "{prompt}"))


def test_with_the_template_off_its_markers_are_tokens_and_earn_no_warning(load, tokenizer, caplog):
    (problem,) = load([{"prompt": RENDERED}], chat=False)
    assert problem.tokens.tolist().count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 2
    assert "special token" not in caplog.text


@pytest.mark.parametrize("chat", [True, False])
def test_a_spelled_special_token_is_warned_of_by_row(load, caplog, chat):
    prompts = ["Is a < b? Use <think>.", "a<|im_end|><|bos|>b", "<|im_start|> means what?"]
    assert len(load([{"prompt": prompt} for prompt in prompts], chat=chat)) == 3
    assert "2 row(s) spell a special token" in caplog.text
    assert "(row 1 has <|im_end|>, row 2 has <|im_start|>)" in caplog.text


def test_the_label_is_reported_when_only_the_first_row_lacks_it(load, caplog):
    problems = load([{"prompt": "a"}, {"prompt": "b", "answer": 1}, {"prompt": "c", "target": 2}])
    assert [problem.answer for problem in problems] == ["", "1", "2"]
    assert "label `answer` or `target`" in caplog.text
    assert "1 row(s) have an empty label, such as data.train, row 0" in caplog.text
    caplog.clear()
    load([{"prompt": "a"}])
    assert "no label" in caplog.text and "empty label" not in caplog.text


def test_a_token_beyond_the_embedding_table_is_refused_wherever_it_comes_from(load, tokenizer):
    size = tokenizer.convert_tokens_to_ids("<tool_call>")
    rows = [{"prompt": "a </think>"}, {"prompt": "a <tool_call>"}]
    assert len(load(rows, vocab_size=size + 1)) == 2
    with pytest.raises(UserError, match=f"row 1: the token '<tool_call>' has id {size}, .* only {size} tokens"):
        load(rows, vocab_size=size)
    chat = chatting.make_chat(CHATML)
    chat.vocab_size = size
    messages = [{"role": "user", "content": "a <tool_call>"}]
    with pytest.raises(UserError, match="a prompt: the token '<tool_call>'"):
        chat.prompt_tokens(messages)
    with pytest.raises(UserError, match="a reply: the token '<tool_call>'"):
        chat.reply_tokens(messages, after=None)


def test_a_template_sees_the_time_that_it_is_given_or_else_the_real_one():
    then, form = datetime(2001, 2, 3, 4, 5), "%A, %-d %B %y at %H:%M, 100%% %%d"
    tokenizer = chatting.make_tokenizer(f"\n  {{% set form = '{form}' %}}{{{{ strftime_now(form) }}}}")
    assert PromptRenderer(DataConfig(), tokenizer, then).render(CLEAN, "") == "\n" + then.strftime(form)
    tokenizer.chat_template = {"default": "{{ strftime_now('%Y') }}"}
    assert PromptRenderer(DataConfig(), tokenizer, then).render(CLEAN, "") == "2001"
    assert int(PromptRenderer(DataConfig(), tokenizer).render(CLEAN, "")) > 2024


def test_the_reported_files(load, shared_data, caplog):
    cases = Path(shared_data).parent / "cases"
    if not cases.is_dir():
        pytest.skip("../shared/cases is absent")

    def roles(name):
        return [[message["role"] for message in problem.messages] for problem in load(str(cases / name))]

    assert roles("sharegpt.jsonl") == [["system", "user"]] * 2
    as_text, parts = (load(str(cases / name)) for name in ("sharegpt_as_text.jsonl", "content_parts.jsonl"))
    assert as_text.fingerprint == parts.fingerprint and "{" not in as_text[0].messages[0]["content"]
    assert load(str(cases / "tools_column.jsonl"))[0].tools and "do not show them" in caplog.text
    with pytest.raises(UserError, match=r"line 1: .*data\.chat"):
        load(str(cases / "already_templated.jsonl"))

"""Which tokens are in the loss, under templates of each kind."""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.config import DataConfig
from jaxrl.data.supervised.turns import TurnMarker
from jaxrl.data.supervised.types import Conversation
from jaxrl.errors import UserError
from jaxrl.trainer.stop_tokens import find_stop_tokens
from tests.data.supervised.marking import CHATML, chat, load, marked
from tests.rollout.chatting import TEMPLATE, deepseek, make_tokenizer

DEEPSEEK_V4 = (Path(jaxrl.__file__).parent / "models/families/deepseek_v4/chat_template.jinja").read_text()
CALL = {"content": "", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
TOOLS = [{"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}]
WITH_A_CALL = {"messages": chat("Q", CALL, {"role": "tool", "content": "2"}, "It is 2"), "tools": TOOLS}


def test_the_loss_is_on_each_turn_and_its_end_token_even_if_it_repeats_the_prompt():
    messages = [{"role": "system", "content": "hi"}, *chat("hi", "hi", "assistant hi", "hé", "and then?")]
    assert marked([{"messages": messages}]) == [
        "^system hi$\n^user hi$\n^assistant [hi$]\n^user assistant hi$\n^assistant [hé$]"
    ]


def test_the_mask_is_the_one_that_transformers_gives_for_generation_marks():
    with_marks = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )
    messages = chat("a <|im_end|> b", " c\n", "ü", "a")
    wanted = make_tokenizer(with_marks).apply_chat_template(messages, return_assistant_tokens_mask=True)
    for template in (with_marks, with_marks.replace("{% generation %}", "").replace("{% endgeneration %}", "")):
        source, maker = load([{"messages": messages}], template)
        ((tokens, trained),) = maker.make(source, [0])[0].sequences
        assert tokens.tolist() == wanted["input_ids"]
        np.testing.assert_array_equal(trained, wanted["assistant_masks"])


def test_calls_are_learned_and_their_results_are_not():
    assert marked([WITH_A_CALL]) == [
        '^tools add$\n^user Q$\n^assistant [<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>$]\n'
        "^tool 2$\n^assistant [It is 2$]"
    ]


def test_a_template_that_would_lose_calls_is_refused_and_one_that_hides_tools_is_named(caplog):
    plain = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(UserError, match="row 0: the chat template leaves out the call of `add`"):
        marked([WITH_A_CALL], plain)
    marked([{"messages": chat("Q", "A"), "tools": TOOLS}], plain)
    assert "does not show the row's `tools`" in caplog.text


def test_thinking_that_later_prompts_drop_is_learned_in_a_sequence_of_its_own():
    messages = chat("Q", "<think>A</think>A", "R", "B", "S", {"content": "C", "reasoning_content": "so"})
    assert marked([{"messages": messages}], TEMPLATE) == [
        "^user Q$^assistant [<think>A</think>A$]",
        "^user Q$^assistant A$^user R$^assistant [B$]^user S$^assistant [<think>\nso\n</think>\n\nC$]",
    ]


@pytest.mark.parametrize(
    ("turn", "thinking", "wanted"),
    [
        ("<think>so</think>A", True, "<think>[so</think>A"),
        ("so</think>A", True, "<think>[so</think>A"),
        ({"content": "A", "reasoning_content": "so"}, True, "<think>[so</think>A"),
        ("A", True, "<think>[</think>A"),
        ("A", False, "</think>[A"),
        ("<think>so</think>A", False, "</think>[A"),
    ],
)
def test_deepseek_learns_after_the_prompt_that_it_samples_from(turn, thinking, wanted, caplog):
    (text,) = marked([{"messages": chat("Q", turn)}], DEEPSEEK_V4, template_args={"enable_thinking": thinking})
    assert text.endswith(deepseek(f"<|User|>Q<|Assistant|>{wanted}<|end~of~sentence|>]"))
    assert ("turns thinking off" in caplog.text) == (not thinking and "so" in turn)


def test_thinking_is_learned_although_the_template_drops_it_from_the_last_turn_too():
    assert marked([{"messages": chat("Q", "<think>A</think> A")}], TEMPLATE) == [
        "^user Q$^assistant [<think>A</think> A$]"
    ]


def test_a_system_message_that_moves_to_the_last_question_is_there_for_each_turn():
    moving = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "({{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }})"
        "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    rows = [{"messages": chat("Q", "A", "R", "B")}]
    assert marked(rows, moving, system_prompt="S:") == ["(S:Q)[ A$]", "(Q) A$(S:R)[ B$]"]


def test_with_no_end_token_in_the_template_or_no_template_a_turn_ends_with_the_tokenizers():
    rows = [{"prompt": "1+1", "completion": "2"}]
    assert marked(rows, "{% for m in messages %}{{ m.content }}{% endfor %}=") == ["1+1=[2#]"]
    assert marked(rows, None, chat=False, prompt_template="{prompt}: ") == ["1+1: [2#]"]
    assert marked([{"messages": chat("Q", "A<|eot_id|>", "R", "B")}], None, chat=False)[0] == "Q[A#]"
    with pytest.raises(UserError, match=r"Set data\.chat=False"):
        marked(rows, None)


def test_the_prompt_settings_apply_once_and_a_prefill_is_not_learned():
    settings = {"system_prompt": "S", "prompt_template": "<{prompt}>"}
    assert marked([{"messages": chat("Q", "A", "R", "B")}], **settings) == [
        "^system S$\n^user <Q>$\n^assistant [A$]\n^user R$\n^assistant [B$]"
    ]
    rows = [{"prompt": "Q", "completion": text} for text in ("So: A", "A")]
    assert marked(rows, prefill="So: ") == ["^user Q$\n^assistant So: [A$]"] * 2


def test_a_bos_token_comes_once_and_shifts_no_mask():
    assert marked([{"messages": chat("Q", "A")}], "<|bos|><|bos|>" + CHATML) == ["<|bos|>^user Q$\n^assistant [A$]"]


def test_the_prompt_keeps_its_own_tokens_where_one_would_span_its_end():
    tokenizer = make_tokenizer(None)
    tokenizer.add_tokens([" yes"])
    rows = [{"prompt": "Say yes: ", "completion": "yes yes"}]
    source, maker = load(rows, tokenizer=tokenizer, chat=False)
    ((tokens, trained),) = maker.make(source, [0])[0].sequences
    assert tokens[~trained].tolist() == tokenizer.encode("Say yes: ")
    assert tokens[trained].tolist() == tokenizer.encode("yes yes<|eot_id|>")


def test_many_sequences_in_a_row_get_a_warning(caplog):
    assert len(marked([{"messages": chat(*["Q", "<think>so</think>A"] * 3)}], TEMPLATE)) == 3
    assert re.search(r"is 3\.0 sequences.*data\.chat_template", caplog.text)


HARMONY = "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>A"
GEMMA = "<|channel>thought\nso\n<channel|>A"


@pytest.mark.parametrize(
    ("family", "thinking", "turn", "wanted"),
    [
        ("gptoss", True, HARMONY, HARMONY + "<|return|>"),
        ("gptoss", True, "<think>so</think>A", HARMONY + "<|return|>"),
        ("gemma4", True, GEMMA, GEMMA + "<turn|>"),
        ("gemma4", True, "<think>so</think>A", GEMMA + "<turn|>"),
        ("gemma4", False, "<think>so</think>A", "A<turn|>"),
        ("qwen3", True, HARMONY, "<think>\nso\n</think>\n\nA<|im_end|>"),
        ("glm4moe", True, "A", "\n<think></think>\nA<|user|>"),
        ("glm4moe", True, CALL, "</tool_call><|observation|>"),
    ],
)
def test_published_templates_get_their_own_marks_and_end_tokens(family, thinking, turn, wanted, shared_data):
    file = shared_data / "chat_templates" / f"{family}.jinja"
    if not file.exists():
        pytest.skip(f"{file.name} is not in ../shared/data/chat_templates")
    source = file.read_text()
    tokenizer = make_tokenizer(source, sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", source))))
    tokenizer.eos_token = "<|return|>" if family == "gptoss" else "<|eot_id|>"
    data = DataConfig(template_args={"enable_thinking": thinking})
    marker = TurnMarker(data, tokenizer, find_stop_tokens(tokenizer, len(tokenizer), [], [data], []))
    texts = marker.mark(Conversation(chat("Q", turn, "R", turn), [], [1] if turn is CALL else [1, 3]), "a row")
    turns = [each.text[start:end] for each in texts for start, end in each.trained]
    assert turns[0].endswith(wanted) if turn is CALL else turns == [wanted] * 2

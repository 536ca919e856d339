"""The forms of rows, what is left out, and a run's saved responses."""

import json

import numpy as np
import pytest

from jaxrl.data.supervised import examples
from jaxrl.data.supervised.saved_responses import token_fields
from jaxrl.data.supervised.types import MarkedTokens
from jaxrl.errors import UserError
from tests.data.supervised.marking import CHATML, chat, load, marked
from tests.rollout.chatting import make_tokenizer

ONE_TURN = "^user Q$\n^assistant [A$]"
LAST_TURN = "^user Q$\n^assistant A$\n^user R$\n^assistant [B$]"


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "Q", "completion": "A"}, ONE_TURN),
        ({"Question": "Q", "answer": 7, "solution": "A"}, ONE_TURN),
        ({"prompt": "other", "messages": chat("Q", "A"), "answer": "other"}, ONE_TURN),
        ({"messages": None, "prompt": chat("Q"), "completion": chat("", "A")[1:]}, ONE_TURN),
        ({"messages": chat("Q"), "response": "A"}, ONE_TURN),
        ({"messages": json.dumps(chat("Q", {"content": [{"type": "text", "text": "A"}]}))}, ONE_TURN),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE_TURN),
        ({"prompt": chat("Q", "A", "R"), "completion": "B"}, LAST_TURN),
        ({"messages": chat("Q", {"content": "A", "weight": 0}, "R", "B")}, LAST_TURN),
        (
            {"instruction": "Q", "input": "I", "output": 5.0, "system": "S"},
            "^system S$\n^user Q\n\nI$\n^assistant [5$]",
        ),
        ({"instruction": "Q", "context": "C", "response": "A"}, ONE_TURN.replace("Q", "Q\n\nC")),
        ({"instruction": "R", "input": "", "output": "B", "history": [["Q", "A"]]}, LAST_TURN),
        ({"question": "Q", "reasoning": "so", "answer": "A"}, ONE_TURN.replace("[", "[<think>\nso\n</think>\n\n")),
        ({"prompt": "Q", "completion": {"role": "cook"}}, '^user Q$\n^assistant [{"role": "cook"}$]'),
    ],
)
def test_each_form_of_row_is_read(row, wanted):
    assert marked([row]) == [wanted]


def test_keys_name_other_columns():
    row = {"ask": "Q", "reply": {"best": "A"}, "prompt": "other", "completion": "other"}
    assert marked([row], prompt_key="ask", answer_key="reply.best") == [ONE_TURN]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q A"}, r"row 1: no column `messages` .* are: text\. .*data\.prompt_key"),
        ({"prompt": "Q", "chosen": "A"}, r"row 1: no column `completion` .*data\.answer_key"),
        ({"messages": [{"content": "Q"}]}, "row 1: .*needs `role`"),
        ({"messages": chat("Q", {"content": "A", "weight": 0.5})}, "row 1: a message's `weight` must be 0 or 1"),
        ({"messages": chat("Q", "A"), "tools": [7]}, "row 1: `tools` must be a list of function schemas"),
        ({"messages": chat("Q", "\ud83d")}, "row 1: the text has half of a Unicode character"),
        ({"messages": chat("Q", "A", {"role": "odd", "content": "?"}, "B")}, "row 1: the chat template failed: no odd"),
    ],
)
def test_a_bad_row_is_named(row, message):
    strict = "{% for m in messages if m.role == 'odd' %}{{ raise_exception('no odd') }}{% endfor %}" + CHATML
    with pytest.raises(UserError, match=message):
        marked([{"messages": chat("Q", "A")}, row], strict)


def test_rows_that_are_too_long_or_teach_nothing_are_counted_and_never_cut(caplog):
    rows = [chat("Q"), chat("Q", "A"), chat("Q", " "), chat("Q", "AA"), chat("", "A")]
    assert marked([{"messages": messages} for messages in rows], max_tokens=22) == [ONE_TURN]
    assert "dropped 3 with nothing to learn" in caplog.text and "(row 0, row 2, row 4)" in caplog.text
    assert "of its rows, 1 longer than the limit (row 3) will be dropped" in caplog.text
    with pytest.raises(UserError, match="none of its rows is left after dropping 1 longer"):
        marked([{"messages": chat("Q", "AA")}], max_tokens=22)


def test_a_misspelt_role_is_named(caplog):
    marked([{"messages": chat("Q", {"role": "asistant", "content": "A"}, "R", "B")}])
    assert "row 0: the role 'asistant' is unknown" in caplog.text


def test_a_large_source_is_tokenised_only_in_part_before_training(monkeypatch):
    monkeypatch.setattr(examples, "_SURVEYED_ROWS", 10)
    source, maker = load([{"prompt": "Q", "completion": "A" * (1 + 99 * (i == 5))} for i in range(100)], max_tokens=500)
    marked_places = []
    mark = maker.marker.mark
    monkeypatch.setattr(
        maker.marker, "mark", lambda content, place: marked_places.append(place) or mark(content, place)
    )
    assert maker.survey(source).longest == 500
    assert marked_places == [f"data.train, row {row}" for row in range(0, 100, 10)]
    assert maker.make(source, [5])[0].length == 121


def test_the_fingerprint_follows_the_content_and_not_the_file(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,completion\nQ,A\n")
    sources = [str(tmp_path / "rows.csv"), [{"messages": chat("Q", "A")}], [{"messages": chat("Q", "B")}]]
    first, second, third = (load(source)[0].fingerprint for source in sources)
    assert first == second != third


def saved_run(folder, *records):
    rendered = "<|im_start|>user Q<|im_end|>\n<|im_start|>assistant "
    usual = {"draw": 0, "row": 0, "sample": 0, "prompt": rendered, "response": "A", "reward": 1.0, "correct": True}
    (folder / "trajectories").mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / "trajectories/step_000001.jsonl").write_text("".join(json.dumps(usual | each) + "\n" for each in records))
    return str(folder)


def test_a_runs_responses_are_chosen_by_reward(tmp_path, caplog):
    records = [{}, {"response": "B", "reward": 0.5, "correct": False}, {"reward": 0.4, "correct": False}]
    records += [{"reward": None}, {"finish_reason": "length"}, {"sequences": ["A", "A"]}]
    run = saved_run(tmp_path, *records)
    assert marked(run) == [ONE_TURN]
    for reason in ("2 that are not correct", "1 with no reward", "1 that were cut off", "1 with several turns"):
        assert reason in caplog.text
    assert marked(run, min_reward=0.5) == [ONE_TURN, ONE_TURN.replace("A$", "B$")]
    with pytest.raises(UserError, match=r"sft\.min_reward is for the responses that a run has saved"):
        marked([{"messages": chat("Q", "A")}], min_reward=0.5)


def test_saved_ids_are_taken_for_the_same_tokenizer_and_messages_for_another(tmp_path):
    tokenizer = make_tokenizer(CHATML)
    sequence = MarkedTokens(np.array(tokenizer.encode("QaTb")), np.array([False, True, False, True]))
    record = {"prompt_messages": chat("Q"), "messages": chat("", "A", "R", "B")[1:]}
    run = saved_run(tmp_path, record | token_fields([sequence], tokenizer))
    assert marked(run) == ["Q[a]T[b]"]
    other = make_tokenizer(CHATML)
    other.add_tokens(["<new>"])
    assert marked(run, tokenizer=other, prompt_template="wrapped {prompt}") == [LAST_TURN.replace(" A$", " [A$]")]


def test_a_prompt_that_another_template_rendered_is_refused(tmp_path):
    with pytest.raises(UserError, match="from another chat template"):
        marked(saved_run(tmp_path, {"prompt": "[INST] Q [/INST]"}))

"""Lists of dicts and `datasets.Dataset`s as sources."""

import json
import logging
from functools import partial

import datasets
import numpy as np
import pytest

from jaxrl.config import DataConfig
from jaxrl.data.problems import load_problems
from jaxrl.errors import UserError

ROWS = [{"question": "One, two?", "answer": 51.0, "id": 7}, {"question": "三?", "answer": 0.123456789012, "id": 8}]
LOOP = {"question": "a", "answer": 1}
LOOP["left"] = LOOP["right"] = LOOP


@pytest.fixture
def load(byte_tokenizer):
    return partial(load_problems, split="train", config=DataConfig(chat=False), tokenizer=byte_tokenizer())


@pytest.mark.parametrize(
    "source",
    [
        ROWS,
        tuple(ROWS),
        datasets.Dataset.from_list(ROWS),
        datasets.Dataset.from_list(ROWS).with_format("numpy"),
        datasets.Dataset.from_list(ROWS).with_format("pandas"),
        datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]),
    ],
)
def test_rows_give_the_problems_of_the_same_file(load, source, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    problems = load(source)
    assert problems.fingerprint == load(str(tmp_path / "rows.json")).fingerprint
    assert [(problem.index, problem.row) for problem in problems] == list(enumerate(ROWS))


def test_a_data_sets_transform_applies(load):
    source = datasets.Dataset.from_list(ROWS).with_transform(lambda batch: batch | {"answer": batch["id"]})
    assert [problem.answer for problem in load(source)] == ["7", "8"]


@pytest.mark.parametrize(
    ("value", "label"),
    [(np.float64(51), "51"), (np.float32(0.1), "0.1"), (np.int64(7), "7"), (np.array([7]), "7"), (("7",), "7")],
)
def test_numpy_values_and_tuples_are_read_as_plain_ones_and_stay_in_the_row(load, byte_tokenizer, value, label):
    [problem] = load([{"messages": np.array([{"role": "user", "content": "a"}]), "answer": value}])
    assert (byte_tokenizer().decode(problem.tokens), problem.answer) == ("a", label)
    assert type(problem.row["answer"]) is type(value)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a", "a row must be a dict; got 'a'"),
        ({"question": "a"}, "no column `answer`"),
        ({"question": "a", "answer": 1, 2: 3}, "a column's name must be text; got 2"),
        ({"question": "a", "answer": [1, 2]}, "the label in `answer` must be text"),
        ({"question": "a", "answer": object()}, "a prompt or label holds a value of type object"),
        ({"question": "a", "answer": 1, "check": lambda: 1}, "rows are kept on disk, and this one cannot be pickled"),
        ({"question": "\ud83d", "answer": 1}, "the text has half of a Unicode character"),
        ({"question": b"caf\xe9", "answer": 1}, r"a cell's bytes are not UTF-8 text, near 'caf\\xe9'"),
        (LOOP, "nested deeper than the limit"),
    ],
)
def test_a_bad_row_is_named_with_its_setting_and_number(load, row, message):
    with pytest.raises(UserError, match=rf"^data\.train, row 2: {message}"):
        load([*ROWS, row])


def test_reports_name_the_setting(load, caplog):
    with caplog.at_level(logging.INFO, "jaxrl"):
        load([*ROWS, {}, {"question": "a", "answer": None}, ROWS[0]], split="test", setting="eval.sets.hard")
    assert caplog.messages == [
        "eval.sets.hard: 3 problems (prompt `question`, label `answer`), longest prompt 9 tokens.",
        "eval.sets.hard: dropped 1 with an empty label (row 3).",
        "eval.sets.hard: kept 1 duplicates of an earlier prompt (rows 0 and 3).",
    ]
    with pytest.raises(UserError, match=r"data\.eval has no rows"):
        load([{}], split="test")

import gzip
import io
import json
import logging
import socket
from functools import partial
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config import DataConfig
from jaxrl.data import json_files
from jaxrl.data.problems import load_problems
from jaxrl.data.sources import is_hub_name
from jaxrl.errors import UserError

CLEAN = [("One, two?", "025"), ('Say "三"\nnow', "1,000"), ("NA", "51")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
CSV = 'question,answer\n"One, two?",025\n"Say ""三""\nnow","1,000"\nNA,51\n'


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def load(tmp_path, byte_tokenizer, monkeypatch):
    """Loads a source, after writing it if `content` is given. Prompts are raw unless `chat` is set."""
    monkeypatch.chdir(tmp_path)

    def run(name, content=None, *, split="train", tokenizer=None, needs_answer=True, **settings):
        if content is not None:
            content = jsonl(content) if isinstance(content, list) else content
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig(**{"chat": False, **settings})
        return load_problems(name, split, config, tokenizer or byte_tokenizer(), needs_answer=needs_answer)

    return run


@pytest.fixture
def pairs(byte_tokenizer):
    return lambda problems: [(byte_tokenizer().decode(problem.tokens), problem.answer) for problem in problems]


SAME_AS_CLEAN = {
    "clean.jsonl": jsonl(ROWS),
    "windows.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "case.JSONL": jsonl(ROWS).replace("question", "Question").replace("answer", "ANSWER"),
    "number.jsonl": jsonl(ROWS).replace('"51"', "51.0"),
    "blank.jsonl": jsonl([{}, *ROWS, {"question": None, "answer": ""}]),
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "odd[1].jsonl": jsonl(ROWS),
    "array.json": "\ufeff\n" + json.dumps(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "joined.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "commas.jsonl": jsonl(ROWS).replace("}\n", "},\n"),
    "roles.jsonl": jsonl({"messages": [{"role": "User", "content": q}], "answer": a} for q, a in CLEAN),
    "clean.csv": CSV,
    "spaced.csv": "Set 1, by, A. Name\n" + CSV.replace("answer", "Final Answer"),
    "gaps.csv": CSV + "a,NaN\nb,#DIV/0!\nc,NA\n",
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "Question set, 2024\n\n" + CSV.replace("question,answer", " Question , Answer") + ",\n\n",
    "semicolon.csv": 'sep=;\nquestion;answer\nOne, two?;025\n"Say ""三""\nnow";1,000\nNA;51\n',
    "tabs.tsv": 'question\tanswer\t\nOne, two?\t025\t\n\t\t\n"Say ""三""\nnow"\t1,000\nNA\t51',
    "joined.csv": CSV.replace("NA,", "\ufeffquestion,answer \nNA,"),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_files_as_people_save_them(load, pairs, name):
    problems = load(name, SAME_AS_CLEAN[name])
    assert pairs(problems) == CLEAN
    assert [problem.index for problem in problems] == [0, 1, 2]
    assert problems.fingerprint == load("reference.jsonl", ROWS).fingerprint


REFUSED = {
    "broken.jsonl": (jsonl(ROWS) + '\n{"question": \n', "line 5: not valid JSON"),
    "broken.json": ('[\n{"question": "a", "answer": 1},\n{oops}]', "line 3, row 1: not valid JSON.*oops"),
    "cut.json": (json.dumps(ROWS)[:-1], "row 3: not valid JSON.*the end of the file"),
    "digits.jsonl": ('{"answer": %s}' % ("9" * 5000), "line 1: a number has too many digits"),
    "strings.jsonl": ('"a"\n', "line 1: a row must be a JSON object"),
    "columns.jsonl": ([{"text": "a", "answer": 1}], "line 1: no column `prompt`.*are: text, answer.*data.prompt_key"),
    "unlabelled.csv": ("question,topic\na,b\n", "line 2: no column.*data.answer_key"),
    "later.jsonl": ([*ROWS, {"question": "a"}], "line 4: no column `answer`"),
    "ragged.csv": (CSV + "a,b,7\n", "line 6: 3 cells under 2"),
    "quote.csv": (CSV + '"a,7\nb,8\n', "line 6: not valid CSV"),
    "twice.csv": ("question,answer,answer\na,1,2\n", "line 1: two columns are named `answer`"),
    "comma.csv": ("question;answer\na;0,125\n", "line 2: `0,125`.*decimal or a list"),
    "points.csv": ("question;answer\na;1.234,5\n", "line 2: `1.234,5`"),
    "cases.csv": ("question,Answer,ANSWER\na,1,2\n", "line 1: two columns are named `answer`"),
    "latin.csv": ("question,answer\né,1\n".encode("latin-1"), r"not UTF-8.*near.*\\xe9,1"),
    "half.jsonl": ('{"question": "\\ud83d", "answer": 1}', "line 1: .*half of a Unicode character"),
    "deep.jsonl": ('{"a":' * 101 + "1" + "}" * 101, "line 1: nested deeper than the limit of 100"),
    "deeper.jsonl": ("[" * 100_000, "line 1, row 0: nested deeper"),
    "labels.jsonl": ([{"question": "a", "answer": [1, 2]}], "line 1: the label in `answer` must be text"),
    "shape.jsonl": ([{"prompt": ["a"], "answer": 1}], "line 1: a prompt must be text"),
    "solved.jsonl": (
        [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "1"}], "answer": 1}],
        "line 1: .*cannot end with the assistant",
    ),
    "empty.jsonl": ("", "has no rows"),
    "header.csv": ("question,answer\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS).encode())[:-12], "ended before"),
    "text.parquet": ("not parquet", "Parquet"),
    "sheet.xlsx": ("PK", "must end in .jsonl"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_named_with_its_row_and_cause(load, name, capfd):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(name, content)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.csv"])
def test_a_row_past_the_size_limit_is_refused(load, name):
    with pytest.raises(UserError, match="line 1: longer than the limit of 64,000,000"):
        load(name, b'{"question": "' + b"a" * 64_000_000 + b'"}')


@pytest.mark.parametrize("indent", [None, 1])
def test_json_reads_the_same_wherever_a_chunk_ends(monkeypatch, indent):
    rows = [{"a": [-float("inf"), 1.5e-7, None, True], "b": 'é😀 "], \\' * 4, "c": {"d": 10**30}}, {}, {"e": ""}]
    text = json.dumps(rows, indent=indent)
    for size in range(1, len(text) + 1):
        monkeypatch.setattr(json_files, "_CHUNK_CHARS", size)
        places, read = zip(*json_files.json_rows(io.StringIO(text), "a"), strict=True)
        assert list(read) == json.loads(text)
        assert places[2] == f"a, line {len(text.splitlines()) - 3 if indent else 1}, row 2"


def test_a_json_array_is_not_read_whole_even_to_refuse_it(monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_CHARS", 100)
    file = io.StringIO('[{"a": 1}, {oops}' + ', {"a": 1}' * 1000 + "]")
    rows = json_files.json_rows(file, "a")
    assert next(rows)[1] == {"a": 1}
    with pytest.raises(UserError, match="row 1: not valid JSON"):
        next(rows)
    assert file.tell() == 100


def test_a_full_temporary_folder_is_named(load, monkeypatch):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    monkeypatch.setattr("tempfile.TemporaryFile", partial(open, "/dev/full", "wb"))
    with pytest.raises(UserError, match=r"a\.jsonl.*No space left.*TMPDIR"):
        load("a.jsonl", ROWS)


@pytest.mark.parametrize(
    ("typed", "label"),
    [
        ("0", "0"),
        ("100.0", "100"),
        ("1e-7", "0.0000001"),
        ("123456789012345678901234", "123456789012345678901234"),
        ('"2024-01-01"', "2024-01-01"),
        ('"1.50"', "1.50"),
        ('"Na"', "Na"),
        ('["7"]', "7"),
        (r'"3 + 4 = 7\n#### 1,007\n"', "1,007"),
    ],
)
def test_labels_keep_their_meaning(load, typed, label):
    assert load("a.jsonl", f'{{"question": "a", "answer": {typed}}}')[0].answer == label


def test_a_pattern_reads_its_files_in_order(load, pairs, tmp_path):
    (tmp_path / "part-2.jsonl").write_text(jsonl(ROWS[1:]))
    (tmp_path / "part-1.jsonl").write_text(jsonl(ROWS[:1]))
    assert pairs(load("part-*.jsonl")) == CLEAN


def test_a_dropped_row_of_a_pattern_is_named_with_its_file(load, tmp_path, caplog):
    (tmp_path / "part-1.csv").write_text(CSV)
    (tmp_path / "part-2.csv").write_text("question,answer\n\na,\n")
    load("part-*.csv")
    assert "part-2.csv line 3)" in caplog.text


def test_a_url_is_read_through_its_file_system(load, pairs):
    with fsspec.open("memory://bucket/rows.jsonl", "wb") as file:
        file.write(jsonl(ROWS).encode())
    assert pairs(load("memory://bucket/rows.jsonl")) == CLEAN


@pytest.mark.parametrize("name", ["verl.parquet", "verl[1].parquet"])
def test_verl_parquet_keeps_the_whole_row_and_prints_nothing(load, pairs, tmp_path, capfd, name):
    rows = [
        {"prompt": [{"role": "user", "content": question}], "reward_model": {"ground_truth": answer}, "id": 7}
        for question, answer in CLEAN
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    problems = load(name)
    assert pairs(problems) == CLEAN
    assert [problem.row for problem in problems] == rows
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("column", ["question", "answer"])
def test_bytes_in_parquet_are_read_as_utf8_or_refused(load, pairs, tmp_path, column):
    good = {"question": "é".encode(), "answer": b"025"}
    pq.write_table(pa.Table.from_pylist([good]), tmp_path / "good.parquet")
    assert pairs(load("good.parquet")) == [("é", "025")]
    pq.write_table(pa.Table.from_pylist([good, good | {column: b"caf\xe9"}]), tmp_path / "bad.parquet")
    with pytest.raises(UserError, match=r"bad.parquet, row 1: .*not UTF-8 text, near 'caf\\xe9'"):
        load("bad.parquet")


def test_a_data_set_takes_a_subset_and_a_split(load, tmp_path):
    card = "---\nconfigs:\n"
    for subset in ("easy", "hard"):
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        (tmp_path / "set" / subset).mkdir(parents=True)
        for split in ("train", "test"):
            table = pa.Table.from_pylist([{"question": "a", "answer": f"{subset} {split}"}])
            pq.write_table(table, tmp_path / "set" / subset / f"{split}.parquet")
    (tmp_path / "set" / "README.md").write_text(card + "---\n")
    assert load("set:easy")[0].answer == "easy train"
    assert load("set:hard", split="test")[0].answer == "hard test"
    assert load("hf:set:hard@train", split="test")[0].answer == "hard train"
    with pytest.raises(UserError, match=r"set:easy@dev.*train"):
        load("set:easy@dev")


def test_a_folder_from_save_to_disk(load, pairs, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert pairs(load("saved")) == CLEAN
    with pytest.raises(UserError, match="no split 'test', only train"):
        load("saved", split="test")


@pytest.mark.parametrize("name", ["data/trian.jsonl", "data/train", "arithmetc", "*.csv"])
def test_a_mistyped_path_never_reaches_the_network(load, monkeypatch, name):
    Path("data").mkdir()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("looked up a host"))
    with pytest.raises(UserError, match="No file matches"):
        load(name)


@pytest.mark.parametrize(
    ("name", "hub"), [("openai/gsm8k", True), ("a-b/Set-1.5", True), ("missing/train.jsonl", False), ("a/b/c", False)]
)
def test_owner_and_name_mean_the_hub(name, hub):
    assert is_hub_name(name) == hub


def test_keys_choose_columns_and_leave_the_built_in_task_alone(load, pairs):
    keys = {"prompt_key": "text", "answer_key": "meta.gold"}
    row = {"question": "no", "answer": "no", "Text": "yes", "meta": {"Gold": 3}}
    assert pairs(load("a.jsonl", [row], **keys)) == [("yes", "3")]
    assert len(load("arithmetic", split="test", **keys)) == 200


def test_a_reward_of_the_users_own_needs_no_label(load, pairs):
    assert pairs(load("a.csv", "Prompts\nprompt\nTell a joke\n", needs_answer=False)) == [("Tell a joke", "")]
    rows = [{"prompt": "a", "answer": {"tests": [1]}}, {"prompt": "b"}]
    assert pairs(load("a.jsonl", rows, needs_answer=False)) == [("a", '{"tests": [1]}'), ("b", "")]


def test_a_reward_of_the_users_own_gets_the_same_label_from_csv_as_from_json(load):
    problems = load("a.csv", "prompt,answer\na,51.0\nb,025\nc,1.000\nd,NA\n", needs_answer=False)
    assert [problem.answer for problem in problems] == ["51", "025", "1.000", "NA"]


def test_evaluation_prompts_in_the_training_set_are_warned_of(load, caplog):
    training = load("train.jsonl", ROWS).prompts
    load("apart.csv", "question,answer\nOne two?,025\n").prompts.warn_if_trained_on(training, "data.eval")
    load("arithmetic", split="test").prompts.warn_if_trained_on(load("arithmetic").prompts, "data.eval")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    leaky = load("test.csv", 'question,answer\nNew,1\n"one,  two? ",2\nNA,51\n')
    leaky.prompts.warn_if_trained_on(training, "eval.sets.hard")
    assert caplog.messages[-1] == (
        "2 of the 3 evaluation prompts in test.csv (rows 1, 2) are also in the training set, train.jsonl, "
        "so their accuracy is not held out. Remove them from data.train, or change eval.sets.hard."
    )


def test_dropped_and_repeated_rows_are_reported_by_row(load, caplog):
    typed = [("abc", 1), ("abcde", 2), ("abc", 1), ("b", None), ("abcd", 3), ("abc", 4), ("", 5), ("x" * 9999, 6)]
    with caplog.at_level(logging.INFO, "jaxrl"):
        problems = load("a.jsonl", [{"question": q, "answer": a} for q, a in typed], max_prompt_tokens=4)
    assert [problem.index for problem in problems] == [0, 2, 4, 5]
    assert (problems.dropped, problems.longest_prompt) == (2, 4)
    assert sorted(message.removeprefix("a.jsonl: ") for message in caplog.messages) == [
        "4 problems (prompt `question`, label `answer`), longest prompt 4 tokens.",
        "conflicting labels for 1 of the prompts (rows 0 and 5).",
        "dropped 1 with an empty label (line 4).",
        "dropped 1 with an empty prompt (line 7).",
        "dropped 2 with a prompt longer than data.max_prompt_tokens=4 (line 8, line 2).",
        "kept 2 duplicates of an earlier prompt (rows 0 and 2, 0 and 5).",
    ]
    with pytest.raises(UserError, match=r"no problem is left.*data\.max_prompt_tokens=1"):
        load("b.jsonl", ROWS, max_prompt_tokens=1)


def test_problems_are_a_sequence(load):
    problems = load("a.jsonl", ROWS)
    assert problems[-1].index == problems[np.int64(2)].index == 2
    assert [problem.index for problem in problems[1:9]] == [1, 2]
    assert problems[0].tokens.dtype == np.int32
    with pytest.raises(IndexError):
        problems[3]


def test_the_fingerprint_follows_prompts_labels_and_order(load):
    changed = [ROWS, ROWS[::-1], ROWS[:2], [*ROWS[:2], {"question": "NA", "answer": "52"}]]
    prints = [load("a.jsonl", rows).fingerprint for rows in changed] + [load("a.jsonl", ROWS, prefill="!").fingerprint]
    assert len(set(prints)) == 5


def test_templates_wrap_the_last_user_message(load, pairs):
    turns = [("system", "Own."), ("user", "a"), ("assistant", "b"), ("user", r"\frac{1}{prompt}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    rows = [{"prompt": prompt, "answer": 1} for prompt in ("q", messages, json.dumps(messages))]
    settings = {"system_prompt": "Be brief.", "prompt_template": r"{prompt} Use \boxed{}.", "prefill": "<think>"}
    problems = load("a.jsonl", rows, chat=True, **settings)
    assert [text for text, _ in pairs(problems)] == [
        r"[system]Be brief.[user]q Use \boxed{}.[go]<think>",
        *[r"[system]Own.[user]a[assistant]b[user]\frac{1}{prompt} Use \boxed{}.[go]<think>"] * 2,
    ]
    assert problems[1].row == rows[1]
    assert pairs(load("a.jsonl", **settings))[0][0] == "Be brief.\n\nq Use \\boxed{}.<think>"


def test_a_template_file_and_its_arguments(load, pairs, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{% if enable_thinking is false %} fast{% endif %}")
    settings = {"chat": True, "chat_template": "t.jinja"}
    assert pairs(load("a.jsonl", ROWS[2:], **settings)) == [("NA", "51")]
    assert pairs(load("a.jsonl", **settings, template_args={"enable_thinking": False})) == [("NA fast", "51")]


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (None, {"chat": True}, "no chat template"),
        ("{{ raise_exception('no system role') }}", {"chat": True}, "line 1: .*no system role"),
        (None, {"chat": True, "chat_template": "gone.jinja"}, "data.chat_template.*gone.jinja"),
        (None, {"prompt_template": "{question}"}, "must contain {prompt}"),
    ],
)
def test_bad_template_settings(load, byte_tokenizer, template, settings, message):
    with pytest.raises(UserError, match=message):
        load("a.jsonl", ROWS, tokenizer=byte_tokenizer(template), **settings)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("written", ["", "<s>"])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>", None])
def test_one_bos_and_no_eos(load, pairs, byte_tokenizer, chat, written, adds):
    tokenizer = byte_tokenizer(written + "{{ messages[0].content }}", adds)
    problems = load("a.jsonl", ROWS[2:], tokenizer=tokenizer, chat=chat, prompt_template=written + "{prompt}")
    assert pairs(problems) == [("<s>NA" if adds or written else "NA", "51")]


@pytest.mark.parametrize(
    ("name", "count", "second_label", "reports"),
    [
        ("gsm8k/train.jsonl", 7473, "10", []),
        ("gsm8k/test.jsonl", 1319, "3", []),
        ("gsm8k/example_model_solutions.jsonl", 1319, "3", []),
        ("math500/test.jsonl", 500, "p - q", []),
        ("aime/aime24.json", 30, "025", []),
        ("aime/aime24_verl.parquet", 30, "025", []),
        ("deepscaler/dsr_sub_verl.parquet", 1208, "124", ["dropped 1 with an empty label"]),
        ("dapo/dapo_math_17k_verl.parquet", 17917, "113", ["kept 627 duplicates", "conflicting labels for 11 "]),
    ],
)
def test_public_files_need_no_settings(load, shared_data, caplog, name, count, second_label, reports):
    problems = load(str(shared_data.resolve() / name), chat=True, max_prompt_tokens=10_000)  # A token is a byte here.
    assert (len(problems), problems[1].answer) == (count, second_label)
    assert all(report in caplog.text for report in reports)

"""A run keeps the prompts that it began with: on a later day, and under a later version."""

import json
import os
from contextlib import ExitStack
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from jaxrl.config import Config
from jaxrl.data.problems import load_problems
from jaxrl.errors import UserError
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.harnesses import start_harnesses
from jaxrl.trainer.tasks import data_fingerprint, load_data, load_held_out_sets, prompting_of
from tests.rollout import chatting

DATED = "{% for m in messages %}{{ strftime_now('%d %b %Y') }}: {{ m.content }}<|im_end|>{% endfor %}"
BEGUN = datetime.now().replace(microsecond=0) - timedelta(days=40)
DATE = BEGUN.strftime("%d %b %Y")


@pytest.fixture(scope="module")
def tokenizer():
    return chatting.make_tokenizer(DATED)


@pytest.fixture
def start(tmp_path, tokenizer):
    """Loads the data as a run does, and writes `config.json`. Returns the fingerprint and the text of each path."""

    def run(rows, vocab=1000, held_out="Held out.", only_held_out=False):
        config = Config()
        config.data.train = rows
        config.data.eval = [{"question": held_out, "answer": 1}]
        folder = RunFolder(str(tmp_path))
        base = SimpleNamespace(
            config=config, tokenizer=tokenizer, model=SimpleNamespace(arch=SimpleNamespace(vocab=vocab))
        )
        with ExitStack() as cleanup:
            if only_held_out:  # as `jaxrl eval` does
                (task,) = load_held_out_sets(start_harnesses(config, cleanup)[1], prompting_of(base, folder)).values()
                return tokenizer.decode(task.problems[0].tokens)
            tasks, held_out = load_data(*start_harnesses(config, cleanup), base, folder)
        folder.describe({"settings": {}, "data_fingerprint": data_fingerprint(tasks)}, None)
        messages = [{"role": "user", "content": "Again."}]
        tokens = [
            each
            for task in (*tasks.values(), *held_out.values())
            for each in (
                task.problems[0].tokens,
                task.chat.prompt_tokens(messages),
                task.chat.reply_tokens(messages, None),
            )
        ]
        return data_fingerprint(tasks), [tokenizer.decode(each) for each in tokens]

    return run


def begin_as_released(folder, text):
    """Leaves what the first release left of a run with one prompt, and returns the data's fingerprint."""
    config = Config().data
    config.chat = False
    rows = [{"question": f"{DATE}: {text}<|im_end|>", "answer": 1}]
    fingerprint = load_problems(rows, "train", config, chatting.make_tokenizer()).fingerprint
    (folder / "config.json").write_text(json.dumps({"jaxrl_format": 1, "data_fingerprint": fingerprint}))
    (folder / "trajectories").mkdir()
    (folder / "trajectories/step_000001.jsonl").write_text(json.dumps({"prompt": rows[0]["question"]}) + "\n")
    return fingerprint


def test_every_path_prints_the_day_of_the_first_start(start, tmp_path):
    rows = [{"question": "Why?", "answer": 1}]
    folder = RunFolder(str(tmp_path))
    folder.started = BEGUN
    folder.describe({"settings": {}}, None)
    first, texts = start(rows)
    assert len(texts) == 6 and all(DATE in text for text in texts)
    assert start(rows) == (first, texts)


@pytest.mark.parametrize("has_responses", [True, False])
@pytest.mark.parametrize("question", ["Why?", '[{"from": "human", "value": "Why?"}]', "<|im_start|>user\nWhy?"])
def test_a_run_of_the_first_release_finds_its_day_and_its_prompts(start, tmp_path, question, has_responses):
    fingerprint = begin_as_released(tmp_path, question)
    if not has_responses:
        (tmp_path / "trajectories/step_000001.jsonl").unlink()
        os.utime(tmp_path / "config.json", (BEGUN.timestamp(),) * 2)
    for _ in range(2):  # The second start has the day from config.json.
        found, texts = start([{"question": question, "answer": 1}])
        assert found == fingerprint and all(DATE in text for text in texts)


@pytest.mark.parametrize("held_out", ['[{"from": "human", "value": "How?"}]', "<|im_start|>user\nHow?"])
def test_its_held_out_prompts_stay_too_whatever_its_training_rows(start, tmp_path, held_out):
    begin_as_released(tmp_path, "Why?")
    rows = [{"question": "Why?", "answer": 1}]
    for _ in range(2):
        assert start(rows, held_out=held_out, only_held_out=True) == f"{DATE}: {held_out}<|im_end|>"
        assert f"{DATE}: {held_out}<|im_end|>" in start(rows, held_out=held_out)[1]
    assert f"{DATE}: New.<|im_end|>" in start(rows, held_out=[{"from": "human", "value": "New."}])[1]


def test_other_data_is_not_taken_for_the_runs_own(start, tmp_path):
    fingerprint = begin_as_released(tmp_path, "Why?")
    assert start([{"question": "How?", "answer": 1}])[0] != fingerprint
    with pytest.raises(UserError, match="already holds"):
        start([{"question": "<|im_start|>user\nHow?", "answer": 1}])


def test_the_models_vocabulary_bounds_the_prompts(start, tokenizer):
    with pytest.raises(UserError, match="row 0: the token '<think>'"):
        start([{"question": "<think>", "answer": 1}], vocab=tokenizer.convert_tokens_to_ids("<think>"))

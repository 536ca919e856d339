"""Callables and rows in memory, as the values of settings."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest

from jaxrl.checks import check_config, config_warnings
from jaxrl.config import Config, EvalSet, settings
from jaxrl.config.values import describe_setting
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.runs.resume import flatten
from tests.tiny_runs import ROOT

ROWS = [{"question": "What is 27 - 4?", "answer": 23}, {"question": "What is 2 x 3?", "answer": 6}]


@dataclass
class Judge:
    """Like many callable objects it is a dataclass, and so has fields and no hash."""

    key: str = "secret"

    def __call__(self, *arguments):
        return 1.0


def scaled(response, scale):
    return scale


@pytest.mark.parametrize("function", [lambda *_: 1, partial(scaled, scale=2), Judge(), Judge().__call__])
@pytest.mark.parametrize("rows", [ROWS, tuple(ROWS), datasets.Dataset.from_list(ROWS)])
def test_callables_and_rows_are_valid_settings(function, rows):
    config = Config()
    config.reward.name = config.eval.reward = config.rollout.episode = config.algorithm.objective = function
    config.data.train = config.data.eval = rows
    config.eval.sets = {"a": rows, "b": {"source": rows, "max_problems": 1}}
    config.algorithm.advantage = "none"  # These three are allowed only with functions of one's own.
    config.algorithm.objective_args = {"scale": 1}
    config.rollout.max_sequences, config.algorithm.overlong_buffer = 2, 32
    check_config(config)
    assert not list(config_warnings(config))
    assert [key for key, _, _ in settings(config)] == [key for key, _, _ in settings(Config())]
    assert all(EvalSet.of(entry).source is rows for entry in config.eval.sets.values())
    stored = json.dumps(flatten(config))
    assert not any(text in stored for text in ("0x", "What is", "secret"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("reward.name", 3, "reward.name must be a name or a callable; got 3"),
        ("data.train", [], "data.train is empty"),
        ("data.train", ["a.jsonl"], r"data.train must be a name, a list of dicts, .*; got \['a.jsonl'\]"),
        ("data.train", iter(ROWS), "got list_iterator"),
        ("data.train", datasets.DatasetDict(), "got DatasetDict. Choose a split"),
        ("data.eval", datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "got IterableDataset"),
        ("eval.sets", {"a": []}, "eval.sets.a needs a `source`"),
        ("eval.sets", {"a": ["a.jsonl"]}, "eval.sets.a must be a source, or an object"),
        ("eval.sets", {"a": {"source": 3}}, "eval.sets.a.source must be a name, a list"),
        ("model.path", ROWS, "model.path must be of type str"),
    ],
)
def test_other_values_are_refused(key, value, message):
    config = Config()
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)
    with pytest.raises(UserError, match=message):
        check_config(config)


@pytest.mark.parametrize(
    ("key", "value", "description"),
    [
        ("wandb.tags", ("a", "b"), ["a", "b"]),
        ("data.system_prompt", "long " * 500, "long " * 500),
        ("data.template_args", {"tools": [{"name": "calc"}]}, {"tools": [{"name": "calc"}]}),
        ("reward.args", {1: Path("a"), None: np.float64(0.5)}, {"1": "a", "null": 0.5}),
        ("reward.args", {"words": {"b", "a"}, "client": object()}, {"words": ["a", "b"], "client": "<object>"}),
        ("reward.args", {"table": np.eye(9), "judge": Judge()}, {"table": "<ndarray>", "judge": "<function Judge>"}),
        ("reward.name", "mine.py:reward", "mine.py:reward"),
        ("reward.name", lambda response: 1, "<function <lambda>>"),
        ("reward.name", partial(scaled, scale=2), "<function partial(scaled)>"),
        ("data.train", datasets.Dataset.from_list(ROWS), "<2 rows in memory>"),
        (
            "eval.sets",
            {"a": "a.jsonl", "b": ROWS[:1], "c": {"source": ROWS, "max_problems": 1}},
            {"a": "a.jsonl", "b": "<1 row in memory>", "c": {"source": "<2 rows in memory>", "max_problems": 1}},
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_descriptions(key, value, description):
    assert describe_setting(key, value) == description


def test_a_large_argument_is_described_by_its_size_and_hash():
    first, second = (describe_setting("reward.args", {"ids": [start] * 5000})["ids"] for start in (0, 1))
    assert first != second
    assert first.startswith("<5,000 items") and len(first) < 40


RECIPE = """
from jaxrl.config import Config

def get_config():
    config = Config()
    config.data.train = [{"question": "a", "answer": {"x", "y", "z"}}]
    config.reward.name = lambda response, **_: 1
    config.reward.args = {"words": {"x", "y", "z"}, "client": object()}
    return config
"""


def test_flags_replace_a_recipes_callable_and_rows_with_names(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    flags = ["--config.reward.name=math", "--config.data.train=[ab].jsonl", "--config.data.eval=none"]
    config = load_config(str(tmp_path / "mine.py"), flags)
    assert (config.reward.name, config.data.train, config.data.eval) == ("math", "[ab].jsonl", "none")


def test_descriptions_and_the_data_fingerprint_are_the_same_in_another_process(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(RECIPE)
    program = f"""
from benchmarks.studies.data import ByteTokenizer
from jaxrl.config import DataConfig, settings
from jaxrl.config.values import describe_setting
from jaxrl.data.problems import load_problems
from jaxrl.flags import load_config
config = load_config({str(tmp_path / "mine.py")!r})
print([describe_setting(key, value) for key, _, value in settings(config)])
problems = load_problems(config.data.train, "train", DataConfig(chat=False), ByteTokenizer(), needs_answer=False)
print(problems.fingerprint)
"""
    outputs = set()
    for seed in ("1", "2", "3"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.add(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT))
    assert len(outputs) == 1

"""Tools in whole runs: their schemas reach the prompts, and a run that began without them still resumes."""

import pytest

import jaxrl
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from tests import tiny_runs

TEMPLATE = (
    "<s>{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}="
)


def add(a: int):
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


@pytest.fixture
def config(tiny_folder, task, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    changes = {"data__chat_template": tmp_path / "template.jinja", "data__eval": "", "steps": 1}
    with tiny_runs.on_devices(1):
        yield load_config("grpo", tiny_runs.flags(tiny_folder, task, tmp_path / "run", **changes)[1:])


def start(config, capsys):
    """Returns what the run prints as it starts."""
    with jaxrl.open_run(config):
        return capsys.readouterr().err


def test_a_run_that_began_when_the_tools_column_was_ignored_keeps_its_prompts(config, capsys):
    config.data.train = [{"question": "1+1", "answer": 2}]  # has the fingerprint that the row below used to have
    jaxrl.train(config)
    capsys.readouterr()
    config.data.train[0]["tools"] = [{"name": "sub"}]
    for _ in range(2):
        printed = start(config, capsys)
        assert "<s>1+1=" in printed and "began without the rows' tools" in printed and "Resuming" in printed
    config.data.train[0]["question"] = "1+2"
    with pytest.raises(UserError, match=r"contents of data\.train"):
        start(config, capsys)
    config.run_dir += "-new"
    assert "<s>[sub]1+2=" in start(config, capsys)


def test_the_episode_tools_offers_its_functions(config, capsys):
    config.data.train = [{"question": "1+1", "answer": 2}]
    config.rollout.episode = "tools"
    config.rollout.episode_args = {"tools": [f"{__file__}:add"]}
    assert "<s>[add]1+1=" in start(config, capsys)

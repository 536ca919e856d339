"""The episode `tools`, the same pieces in a user's episode, and tools in the data."""

import asyncio
import json
import sys
import threading
from typing import Literal

import pyarrow
import pyarrow.parquet
import pytest

from jaxrl.config import Config, DataConfig
from jaxrl.data.problems import load_problems
from jaxrl.errors import UserError
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.transcript import episode_messages
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import EpisodeFailed
from tests.rollout import chatting


def add(a: int, b: float = 0, unit: Literal["m", "s"] = "m", note: str | None = None):
    """Adds.

    Args:
        a: One.
        b: Another.
        unit: Theirs.
        note: Anything.
    """
    return {"sum": a + b}


async def act(what: str):
    """Misbehaves.

    Args:
        what: How.
    """
    return {"divide": lambda: 1 / 0, "exit": sys.exit, "object": object}[what]()


def first():
    """Has none."""
    return next(iter([]))


def schema(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def kind_of(**arguments):
    config = Config()
    config.rollout.episode = "tools"
    config.rollout.episode_args = arguments
    kind = episode_kind(config)
    kind.check_settings()
    return kind


@pytest.fixture(scope="module")
def chat():
    return chatting.make_chat()


def load(chat, rows, tools=(), **data):
    config = DataConfig(max_prompt_tokens=4000, **data)
    return load_problems(rows, "train", config, chat.tokenizer, tools=tools, needs_answer=False)


def play(chat, *turns, row=None, max_new_tokens=2000, **arguments):
    """Returns the messages after the prompt."""
    kind = kind_of(**{"tools": [add, act, first], **arguments})
    (problem,) = load(chat, [{"prompt": "Go.", **(row or {})}], kind.tool_schemas())
    sampler = chatting.Saying(chat, *[f"{turn}<|im_end|>" for turn in turns])
    trajectory = asyncio.run(kind.load()(chatting.turns_of(chat, sampler, max_new_tokens), problem))
    return episode_messages(trajectory, "", chat)


def test_a_turns_calls_run_at_once_and_are_answered_in_order(chat):
    meeting = threading.Barrier(2, timeout=20)

    def wait(text: str):
        """Waits for another call.

        Args:
            text: To return.
        """
        meeting.wait()
        return text

    turn = "Three." + call("wait", text="x") + call("add", a=1, b=2) + call("wait", text="y")
    called, *results, last = play(chat, turn, "Done.", tools=[add, wait])
    assert (called["content"], last) == ("Three.", {"role": "assistant", "content": "Done."})
    assert [result["content"] for result in results] == ["x", '{"sum": 3}', "y"]
    ids = [result["tool_call_id"] for result in results]
    assert ids == [each["id"] for each in called["tool_calls"]] and len(set(ids)) == 3


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("sub"), "Error: there is no tool `sub`. The tools are: add, act, first."),
        (call("add"), "Error: `add` needs the argument `a`."),
        (call("add", a=1, c=2), "Error: `add` has no argument `c`."),
        (call("add", a="1"), "Error: the argument `a` of `add` must be of type integer."),
        (call("add", a=1, unit="kg"), "Error: the argument `unit` of `add` must be one of ['m', 's']."),
        (call("add", a=1, note=None), '{"sum": 1}'),
        (call("act", what="divide"), "Error: ZeroDivisionError: division by zero"),
        (call("first"), "Error: RuntimeError: StopIteration"),
        ("<tool_call>{</tool_call>", "Error: the call is not valid JSON"),
    ],
)
def test_errors_are_told_to_the_model(chat, turn, told):
    _, result, last = play(chat, turn, "Done.")
    assert result["content"].startswith(told) and last["content"] == "Done."


@pytest.mark.parametrize(
    ("what", "on_error", "message"),
    [
        ("divide", "drop", r"`act` raised ZeroDivisionError: .* \(test_tools.py, line \d+\)"),
        ("exit", "reply", "`act` raised SystemExit"),
        ("object", "reply", "`act` returned a value of type object"),
    ],
)
def test_a_tool_can_fail_its_episode(chat, what, on_error, message):
    with pytest.raises(EpisodeFailed, match=message):
        play(chat, call("act", what=what), on_error=on_error)


def test_the_limits_on_turns_and_tokens_end_an_episode(chat):
    turn = call("add", a=1)
    assert [message["role"] for message in play(chat, turn, max_turns=2)] == ["assistant", "tool", "assistant"]
    assert len(play(chat, turn, max_new_tokens=50)) == 1  # no room for the result
    assert len(play(chat, call("act", what="exit") + "x" * 200, max_new_tokens=150)) == 1  # cut off, so not run


@pytest.mark.parametrize("cell", [["add"], [schema("add")], json.dumps([schema("add")["function"]])])
def test_a_row_chooses_among_the_functions(chat, cell):
    messages = play(chat, call("add", a=2) + call("first"), "Done.", row={"tools": cell})
    assert [message["content"] for message in messages[1:3]] == [
        '{"sum": 2}',
        "Error: there is no tool `first`. The tools are: add.",
    ]


def test_a_row_cannot_choose_a_tool_that_has_no_function(chat):
    with pytest.raises(UserError, match=r"row 0: the row has the tool `sub`, but .* only add, act, first"):
        play(chat, "", row={"tools": [schema("sub")]})


def untyped(a):
    """Has no types."""


def starred(*a: int):
    """Takes no names."""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a list of functions"),
        ({"tools": [untyped]}, "untyped needs a type .* a is missing a type hint"),
        ({"tools": [starred]}, r"starred .* cannot give `\*a: int` by name"),
        ({"tools": [lambda: 1]}, "no docstring"),
        ({"tools": [add, add]}, "Two tools are named `add`"),
        ({"tools": [3]}, "must be a function or file.py:function; got 3"),
        ({"tools": ["absent.py:f"]}, "there is no file"),
        ({"tools": [add], "max_turns": 0}, "max_turns"),
        ({"tools": [add], "on_error": "raise"}, "on_error"),
        ({"tools": [add], "turns": 2}, "got `turns`"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(UserError, match=message):
        kind_of(**arguments).load()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{{ tools | tojson }}", "", "does not show tools"),
        ("<tool_call>", "<call>", "format that jaxrl cannot read"),
        ("in messages", "in messages if m.role != 'tool'", "second turn with a `tool` message"),
    ],
)
def test_a_template_that_cannot_call_tools_is_refused(old, new, message):
    with pytest.raises(UserError, match=message):
        kind_of(tools=[add]).check_chat(chatting.make_chat(chatting.TEMPLATE.replace(old, new)))


def test_a_users_episode_has_the_same_pieces(chat):
    sampler = chatting.turns_of(
        chat, chatting.Saying(chat, "<think>Hm.</think>" + call("add", a=4) + "<|im_end|>", "a")
    )
    others = [{"role": "system", "content": "Hurry."}, {"role": "assistant", "content": "Yes."}]

    async def episode():
        sequence = await sampler.generate(sampler.prompt_tokens([{"role": "user", "content": "Go."}], [add]))
        sequence = await sampler.reply(sequence, await sampler.run_tools(sequence, [add]) + others)
        return await sampler.extend(sequence, chat.tokenizer.encode("raw"))

    sequence = asyncio.run(episode())
    text = chatting.whole_text(chat, sequence)
    assert '"description": "Adds."' in text
    assert text.endswith(
        '</tool_call><|im_end|><|im_start|>tool {"sum": 4}<|im_end|><|im_start|>system Hurry.<|im_end|>'
        "<|im_start|>assistant Yes.<|im_end|><|im_start|>assistant arawa"
    )
    contents = [message["content"] for message in episode_messages(Trajectory((sequence,)), "", chat)]
    assert contents == ["<think>Hm.</think>", '{"sum": 4}', "Hurry.", "Yes.", "a", "raw", "a"]


def rows_with_calls():
    def row(name, argument):
        calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps({argument: 1})}}]
        called = {"role": "assistant", "content": None, "tool_calls": calls}
        prompt = [{"role": "user", "content": "Go."}, called, {"role": "tool", "tool_call_id": "c", "content": "2"}]
        return {"prompt": prompt, "tools": [schema(name, **{argument: {"type": "number"}})]}

    return [row("add", "a"), row("neg", "x")]


@pytest.mark.parametrize("in_parquet", [False, True])
def test_the_template_gets_a_rows_tools_and_earlier_calls(chat, tmp_path, in_parquet):
    rows = rows_with_calls()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    source = str(tmp_path / "rows.parquet") if in_parquet else rows
    problem = load(chat, source, system_prompt="S", prompt_template="Q: {prompt}")[1]
    assert chat.tokenizer.decode(problem.tokens) == (
        f"<|im_start|>tools {json.dumps(rows[1]['tools'])}<|im_end|><|im_start|>system S<|im_end|>"
        '<|im_start|>user Q: Go.<|im_end|><|im_start|>assistant <tool_call>{"name": "neg", "arguments": {"x": 1}}'
        "</tool_call><|im_end|><|im_start|>tool 2<|im_end|><|im_start|>assistant "
    )
    assert [message["content"] for message in problem.messages] == ["S", "Q: Go.", "", "2"]
    assert chat.prompt_tokens(problem.messages, problem.tools) == problem.tokens.tolist()


def test_tools_that_the_model_does_not_see_earn_a_warning(chat, caplog):
    (problem,) = load(chat, [{"prompt": "Go.", "tools": "hammer"}])
    assert problem.tools == [] and "no list of function schemas" in caplog.text
    load(chat, rows_with_calls())
    assert "do not show them" not in caplog.text
    load(chatting.make_chat("{{ messages[0].content }}"), rows_with_calls())
    assert "do not show them" in caplog.text


def test_parts_of_text_are_joined_and_others_refused(chat):
    parts = [{"type": "text", "text": "G"}, {"type": "text", "text": "o."}]
    in_parts = load(chat, [{"prompt": [{"role": "user", "content": parts}]}])
    assert in_parts.fingerprint == load(chat, [{"prompt": "Go."}]).fingerprint
    with pytest.raises(UserError, match=r"row 0: .* only parts of text"):
        load(chat, [{"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}])

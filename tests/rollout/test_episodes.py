"""Several turns: the calculator, and a user's own episode."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.config import Config, DataConfig, RolloutConfig
from jaxrl.errors import Stopped, UserError
from jaxrl.rollout.episodes.calculator import calculate
from tests.rollout import scripted

EPISODES = """
from dataclasses import replace

import numpy as np

from jaxrl.rollout.types import Trajectory

async def revise(sampler, problem, hint):
    draft = await sampler.generate(problem.tokens, 3)
    return [await sampler.reply(draft, hint), await sampler.generate([1, *draft.response])]

async def shown(sampler, problem):
    return Trajectory((await sampler.generate(problem.tokens),), shown=np.array([4, 5, 0]))

async def fails(sampler, problem):
    return await sampler.generate(problem.tokens) if problem.index else problem.row["tool"]

async def edited(sampler, problem, copies=1, **fields):
    fields = {name: np.array(value) for name, value in fields.items()}
    return [replace(await sampler.generate(problem.tokens), **fields)] * copies

async def own_settings(sampler, problem, **first):
    sequence = await sampler.generate(problem.tokens, 2, **first)
    sequence = await sampler.extend(sequence, [4], 2)
    sequence = await sampler.extend(sequence, [4], 1, temperature=0, stop="x")
    while sampler.tokens_left(sequence):
        sequence = await sampler.extend(sequence, [4, 4, 4], 1)
    return sequence

async def text(sampler, problem):
    return "42"

def plain(sampler, problem):
    pass
"""


@pytest.fixture(scope="module")
def chat(tiny_folder):
    return scripted.chat_of(tiny_folder)


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    file = tmp_path_factory.mktemp("episodes") / "mine.py"
    file.write_text(EPISODES)
    return file


def configure(episode, max_new_tokens=200, **args):
    rollout = RolloutConfig(episode=episode, episode_args=args, max_sequences=2, max_new_tokens=max_new_tokens)
    return Config(rollout=rollout, data=DataConfig(max_prompt_tokens=300))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" 2 + 3*(4 - 1) ", "11"),
        ("0 x 4 - 27 \N{MULTIPLICATION SIGN} 4", "-108"),
        ("0.1 + 0.2", "0.3"),
        ("1/3", "0.333333333333"),
        ("-2^2 + 2**-1", "-3.5"),
        ("-7 // 2 + 7 % 4", "-1"),
        ("2**64 + 1e2", "18446744073709551716"),
        ("1 / (2 - 2)", "error: division by zero"),
        ("0 ** -1", "error: division by zero"),
        ("9**9**9**9", "error: too large"),
        ("2**2000 * 2**2000 * 2**2000", "error: too large"),
        ("10**400 / 3", "error: too large"),
        ("1+" * 100 + "1", "error: too long"),
    ],
)
def test_the_calculator_is_exact_and_refuses_huge_numbers_before_making_them(expression, result):
    assert calculate(expression) == result


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "expression",
    [
        "",
        "abs(1)",
        "e",
        "1 .e",
        "2(3)",
        "()",
        "...",
        "'a'*9",
        "True+1",
        "1<<9",
        "1if 1else 2",
        "2**0.5",
        "1e999",
        "1\0",
    ],
)
def test_the_calculator_does_only_arithmetic(expression):
    assert calculate(expression).startswith("error: only numbers")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("0129.e+-*/%^() \n", max_size=12))
def test_the_calculator_answers_anything_with_a_number_or_an_error(expression):
    answer = calculate(expression)
    assert answer.startswith("error: ") or not np.isnan(float(answer))


def test_each_turn_extends_the_one_before_and_tool_output_has_no_loss(chat):
    turns = ["hm</think><calc>1</calc><calc>6 x 7</calc></s>", "<calc>1/0</calc></s>", "42</s>"]
    results = [f"[user]<result>{text}</result></s>[assistant]" for text in ("42", "error: division by zero")]
    sampler, decode = scripted.saying(chat, *turns), chat.tokenizer.decode
    (attempt,) = scripted.run(configure("calculator", 300), sampler, chat)[0].attempts
    (sequence,) = attempt.trajectory.sequences
    assert attempt.text + "</s>" == turns[0] + results[0] + turns[1] + results[1] + turns[2]
    assert decode(sequence.response[sequence.loss_mask]) == "".join(turns)
    assert sequence.logprobs.tolist() == (-sequence.response * sequence.loss_mask).tolist()
    assert [turn for turn, _ in itertools.groupby(sequence.versions)] == [0, 1, 2]

    contexts = [prompt for _, prompt, _ in sampler.requests] + [[*sequence.prompt, *sequence.response]]
    for turn, (earlier, later) in zip(turns, itertools.pairwise(contexts), strict=True):
        assert later[: len(earlier)] == earlier and decode(later[len(earlier) :]).startswith(turn)
    assert [len(prompt) + room for _, prompt, room in sampler.requests] == [3 + 300] * 3


@pytest.mark.parametrize(
    ("max_new_tokens", "max_calls", "requests", "length", "reason"),
    [(200, 1, 2, 15 + 36 + 15, "stop"), (52, 4, 2, 52, "length"), (51, 4, 1, 15, "length"), (14, 4, 1, 14, "length")],
)
def test_the_budget_and_the_number_of_calls_end_an_episode(chat, max_new_tokens, max_calls, requests, length, reason):
    sampler = scripted.saying(chat, *["<calc>1</calc></s>"] * 5)
    made = scripted.run(configure("calculator", max_new_tokens, max_calls=max_calls), sampler, chat)[0].attempts[0]
    (sequence,) = made.trajectory.sequences
    assert (len(sampler.requests), len(sequence.response), sequence.finish_reason) == (requests, length, reason)


def test_a_template_that_cannot_show_a_second_turn_is_refused(chat):
    with pytest.raises(UserError, match="second turn"):
        scripted.chat_of(chat.tokenizer.name_or_path, "{{ messages[0].content }}").check_second_turn()


def test_a_users_episode_replies_to_a_turn_that_was_cut_off(chat, mine):
    sampler = scripted.saying(chat, "ab<cd", "yes</s>", "no</s>")
    (attempt,) = scripted.run(configure(f"{mine}:revise", hint="a</s>"), sampler, chat)[0].attempts
    first, second = attempt.trajectory.sequences
    assert chat.tokenizer.decode(first.response) == "ab<</s>[user]a</s></s>[assistant]yes</s>"
    assert (first.response == chat.tokenizer.eos_token_id).sum() == 3  # the hint's stays text
    assert (chat.tokenizer.decode(second.prompt), attempt.text) == ("<s>ab<", "no")


def test_a_users_episode_may_choose_what_the_reward_sees(chat, mine):
    assert scripted.run(configure(f"{mine}:shown"), scripted.saying(chat, "a</s>"), chat)[0].attempts[0].text == "12"


def test_an_error_in_a_users_episode_costs_only_its_group(chat, mine):
    failed, fine = scripted.run(configure(f"{mine}:fails"), scripted.saying(chat, "a</s>"), chat, ([1], [1]))
    assert (failed.attempts, failed.failures) == ((), ("KeyError: 'tool' (mine.py, line 16)",))
    assert len(fine.scores) == 1 and not fine.failures


LONG = {"response": [2] * 201, "logprobs": [0.0] * 201, "loss_mask": [True] * 201, "versions": [0] * 201}


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("plain", {}, UserError, "async def"),
        ("absent", {}, UserError, "no function `absent`"),
        ("revise", {}, UserError, "missing a required argument: 'hint'"),
        ("text", {}, Stopped, "must return a sequence"),
        ("edited", {"copies": 0}, Stopped, "must return a sequence"),
        ("edited", {"copies": 3}, Stopped, "Raise rollout.max_sequences"),
        ("edited", {"prompt": []}, Stopped, "empty prompt"),
        ("edited", {"prompt": [1] * 499}, Stopped, "501 tokens"),
        ("edited", {"loss_mask": [True]}, Stopped, "`loss_mask` is not"),
        ("edited", {"loss_mask": [1, 0]}, Stopped, "not of bool"),
        ("edited", {"copies": 2, **LONG}, Stopped, "402 response tokens"),
    ],
)
def test_an_episode_that_cannot_be_trained_on_stops_the_run(chat, mine, name, args, error, message):
    with pytest.raises(error, match=message):
        scripted.run(configure(f"{mine}:{name}", **args), scripted.saying(chat, "a</s>"), chat)


def test_each_turn_has_its_own_settings_and_the_episode_sees_its_budget_spent(chat, mine):
    sampler = scripted.Scripted(lambda *_: 9)
    (group,) = scripted.run(configure(f"{mine}:own_settings", 13, temperature=0.5), sampler, chat)
    (sequence,) = group.attempts[0].trajectory.sequences
    assert [most for _, _, most in sampler.requests] == [2, 2, 1, 1]
    assert sequence.response.tolist() == [9, 9, 4, 9, 9, 4, 9, 4, 4, 4, 9]
    assert sequence.temperatures.tolist() == [0.5, 0.5, 1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert np.flatnonzero(sequence.loss_mask).tolist() == [0, 1, 3, 4, 10], "greedy tokens are not trained on"


@pytest.mark.parametrize("setting", [{"temperature": -1}, {"stop": ["a", ""]}, {"stop": [7]}])
def test_a_bad_setting_of_a_turn_is_named(chat, mine, setting):
    (group,) = scripted.run(configure(f"{mine}:own_settings", **setting), scripted.Scripted(lambda *_: 9), chat)
    assert group.failures[0].startswith(f"ValueError: {next(iter(setting))} ")


def test_a_lambda_that_returns_something_to_await_is_an_episode(chat):
    config, sampler = configure("single_turn"), scripted.saying(chat, "a</s>")
    config.rollout.episode = lambda sampler, problem: sampler.generate(problem.tokens)
    assert scripted.run(config, sampler, chat)[0].texts == ("a",)
    config.rollout.episode = lambda sampler, problem: "a"
    with pytest.raises(UserError, match=r"episode [\w.<>]+<lambda> must be an `async def`"):
        scripted.run(config, sampler, chat)
    config.rollout.episode = partial(config.rollout.episode, hint=1)
    with pytest.raises(UserError, match=r"Cannot call partial\(.*<lambda>\) with .*unexpected keyword argument 'hint'"):
        scripted.run(config, sampler, chat)

"""The `environment` episode, on a sampler whose tokens the test chooses."""

import asyncio
import inspect
import re
import runpy
import sqlite3
import threading

import numpy as np
import pytest

from jaxrl.config import Config, DataConfig, RolloutConfig
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped, UserError
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.turns import Turns
from jaxrl.samplers.types import Sampling
from tests import tiny, tiny_runs
from tests.rollout.scripted import Scripted, chat_of, saying

PATIENCE = 20  # seconds, after which a wait counts as hung


@pytest.fixture(scope="module")
def chat(tiny_folder):
    return chat_of(tiny_folder)


def load(make, *, evaluating=False, rollout=None, **args):
    settings = RolloutConfig(episode="environment", episode_args={"make": make, **args}, **rollout or {})
    return episode_kind(Config(rollout=settings, data=DataConfig(max_prompt_tokens=900))).load(evaluating=evaluating)


def problem(**row):
    return Problem(0, np.array([1, 5], np.int32), "", row)


def start(episode, chat, sampler=None, key=(0, 1, 0, 0), tokens=200, **row):
    sampler = sampler or saying(chat, "a</s>", "b</s>", "c</s>")
    return episode(Turns(sampler, Sampling(tokens), key, chat), problem(**row))


def play(episode, chat, **options):
    return asyncio.run(start(episode, chat, **options))


def groups(episode, chat, draws=1, samples=1, **options):
    runner = GroupRunner(saying(chat, "a</s>"), Unscored(), chat, Sampling(200), samples, episode, **options)
    return runner.run([(draw, problem(draw=draw)) for draw in range(draws)], (0, 1))


class Unscored:
    name = "math"
    needs_answer = needs_group = uses_episode_score = False


class Replay:
    """Returns the given values from `reset` and `step`, or raises them."""

    def __init__(self, *values):
        self.values = iter(values)
        self.actions = []
        self.closed = 0

    def reset(self):
        return next(self.values)

    def step(self, action):
        self.actions.append(action)
        value = next(self.values)
        if isinstance(value, BaseException):
            raise value
        return value

    def close(self):
        self.closed += 1


class AsyncReplay(Replay):
    async def reset(self):
        return super().reset()

    async def step(self, action):
        return super().step(action)

    async def close(self):
        await asyncio.sleep(0)
        super().close()


@pytest.mark.parametrize("kind", [Replay, AsyncReplay])
@pytest.mark.parametrize(
    "values",
    [
        [("Go", {}), ("More", -0.25, False, False, {}), (None, np.float32(1), np.True_, False, {})],
        ["Go", ("More", -0.25, False, {}), ["", 1, True, None]],
    ],
    ids=["gymnasium", "gym"],
)
def test_observations_are_the_conversation_and_rewards_add_up(chat, kind, values):
    environment = kind(*values)
    trajectory = play(load(lambda row: environment), chat)
    (sequence,) = trajectory.sequences
    decode = chat.tokenizer.decode
    assert decode(sequence.prompt) == "<s>[user]Go</s>[assistant]"
    assert decode(sequence.response) == "a</s>[user]More</s>[assistant]b</s>"
    assert decode(sequence.response[sequence.loss_mask]) == "a</s>b</s>"
    assert environment.actions == ["a", "b"] and environment.closed == 1
    score = trajectory.score
    assert (score.reward, score.correct, score.turn_rewards, score.parts) == (0.75, True, (-0.25, 1), {"turns": 2})


def test_an_observation_may_be_messages(chat):
    first = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Go"}]
    environment = Replay(first, ([{"role": "tool", "content": "7"}], 0, False, {}), ("", 0, True, {}))
    (sequence,) = play(load(lambda row: environment), chat).sequences
    text = chat.tokenizer.decode([*sequence.prompt, *sequence.response])
    assert text == "<s>[system]Rules</s>[user]Go</s>[assistant]a</s>[tool]7</s>[assistant]b</s>"


@pytest.mark.parametrize(
    ("before", "last", "correct"),
    [
        (-5, ("", 1, True, False, {}), True),  # a win after costly moves
        (5, ("", 0, True, False, {}), False),  # a loss after shaping
        (0, ("", 1, False, True, {}), False),
        (0, ("", 1, True, {"TimeLimit.truncated": True}), False),
        (0, ("", 1, False, {}), False),  # out of turns
        (0, ("", 0.9, True, {"is_success": False}), False),
        (0, ("", -1, True, {"is_success": np.float32(1)}), True),
    ],
)
def test_what_counts_as_correct(chat, before, last, correct):
    environment = Replay("Go", ("", before, False, {}), last)
    score = play(load(lambda row: environment, max_turns=2), chat).score
    assert score.correct is correct and score.turn_rewards == (before, last[1])


def test_long_turns_and_observations_end_only_the_episode(chat):
    environment = Replay("Go", ("More", 1, False, {}), ("x" * 1000, 2, False, {}))
    talkative = Scripted(lambda *_: chat.tokenizer.encode("a", add_special_tokens=False)[0])
    trajectory = play(load(lambda row: environment, max_turn_tokens=3), chat, sampler=talkative)
    assert environment.actions == ["aaa", "aaa"] and trajectory.score.turn_rewards == (1, 2)
    assert trajectory.truncated and not trajectory.score.correct and environment.closed == 1

    environment = Replay("x y " * 1000)
    (group,) = asyncio.run(groups(load(lambda row: environment), chat))
    assert "data.max_prompt_tokens is 900" in group.failures[0] and environment.closed == 1


def test_a_group_shares_a_seed_in_gymnasium_and_in_the_older_gym(chat):
    gymnasium = pytest.importorskip("gymnasium")

    class Dice(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return str(self.np_random.integers(10**9)), {}

        def step(self, action):
            return "Again", 1, False, False, {}

    class OldDice:
        def seed(self, seed):
            self.random = np.random.default_rng(seed)

        def reset(self, **kwargs):
            assert not kwargs
            return str(self.random.integers(10**9))

        def step(self, action):
            return "", 1, True, {}

    new = load(lambda row: gymnasium.wrappers.TimeLimit(Dice(), 2))
    keys = [(0, 1, 0, 0), (0, 1, 0, 3), (0, 1, 1, 0), (0, 2, 0, 0), (1, 1, 0, 0)]  # seed, step, draw, sample
    prompts = [tuple(play(new, chat, key=key).sequences[0].prompt) for key in keys]
    assert prompts[0] == prompts[1] and len(set(prompts)) == 4
    assert tuple(play(load(lambda row: OldDice()), chat).sequences[0].prompt) == prompts[0]
    assert play(new, chat).score.turn_rewards == (1, 1)


def test_plain_calls_overlap_and_each_environment_keeps_its_thread(chat):
    together = threading.Barrier(4, timeout=PATIENCE)
    threads = []

    class Database:
        def __init__(self, row):
            self.connection = sqlite3.connect(":memory:")  # It refuses any other thread.
            threads.append(threading.current_thread())

        def reset(self):
            return str(self.connection.execute("select 1").fetchone())

        def step(self, action):
            together.wait()
            return "", self.connection.execute("select 2").fetchone()[0], True, {}

        def close(self):
            self.connection.close()

    (group,) = asyncio.run(groups(load(Database), chat, samples=4))
    assert group.rewards == (2, 2, 2, 2)
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_an_evaluation_opens_only_a_steps_worth_of_environments(chat):
    counts = [0]

    class Counted(AsyncReplay):
        async def close(self):
            counts.append(counts[-1] - 1)

    async def make(row):
        counts.append(counts[-1] + 1)
        await asyncio.sleep(0)
        return Counted("Go", ("", 1, True, {}))

    episode = load(make, evaluating=True, rollout={"prompts_per_step": 1, "samples_per_prompt": 3})
    assert len(asyncio.run(groups(episode, chat, draws=10))) == 10
    assert max(counts) == 3 and counts[-1] == 0


@pytest.mark.parametrize("kind", [Replay, AsyncReplay])
@pytest.mark.parametrize("error", [KeyError("door"), SystemExit(0), StopIteration()], ids=lambda e: type(e).__name__)
def test_a_failing_environment_costs_its_group_and_names_its_line(chat, kind, error):
    environments = [kind("Go", error), kind("Go", ("", 1, True, {}))]
    failed, fine = asyncio.run(groups(load(lambda row: environments[row["draw"]]), chat, draws=2))
    assert fine.rewards == (1,) and [each.closed for each in environments] == [1, 1]
    assert type(error).__name__ in failed.failures[0]
    if kind is Replay:
        lines, first = inspect.getsourcelines(Replay.step)
        line = first + [text.strip() for text in lines].index("raise value")
        assert failed.failures[0].endswith(f"(test_environment.py, line {line})")


def test_failures_in_making_and_closing(chat, tmp_path):
    (tmp_path / "game.py").write_text("def make(row):\n    return row['level']\n")

    class Stuck(Replay):
        def close(self):
            raise OSError("stuck")

    for make, message in [
        (f"{tmp_path}/game.py:make", "KeyError: 'level' (game.py, line 2)"),
        (lambda row: Stuck("Go", ("", 1, True, {})), "OSError: stuck"),
        (lambda row: Stuck("Go", KeyError("first")), "KeyError: 'first'"),
        (lambda row: Replay("Go", ("", float("nan"), True, {})), "the environment's `step` returned the reward nan"),
    ]:
        (group,) = asyncio.run(groups(load(make), chat))
        assert group.failures[0].startswith(message)


@pytest.mark.parametrize("kind", [Replay, AsyncReplay])
@pytest.mark.parametrize("during", ["make", "reset"])
def test_an_episode_that_is_cancelled_twice_in_a_blocked_call_still_closes_its_environment(chat, kind, during):
    blocked = threading.Event()
    released = threading.Event()
    environment = kind("Go")

    def block():
        blocked.set()
        released.wait(PATIENCE)
        return environment

    environment.reset = block

    async def cancel():
        task = asyncio.create_task(start(load(lambda row: block() if during == "make" else environment), chat))
        assert await asyncio.to_thread(blocked.wait, PATIENCE)
        for _ in range(2):
            task.cancel()
            for _ in range(5):
                await asyncio.sleep(0)
        assert not environment.closed
        released.set()
        await asyncio.wait([task], timeout=PATIENCE)
        assert task.cancelled()

    asyncio.run(cancel())
    assert environment.closed == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([None], "text from `reset`.*got None"),
        ([(np.zeros(2), {})], "text from `reset`.*got array"),
        ([[{"role": "system", "content": "Rules"}]], "a `user` message"),
        (["Go", (True, {})], r"\(observation, reward, done, info\) from `step`; got \(True, {}\)"),
        (["Go", ("", 1, True, False)], r"info\) from `step`"),
        (["Go", ("", "1", True, {})], "a number from `step` as its reward; got '1'"),
        (["Go", ("", np.ones(2), True, {})], "a number from `step`"),
        (["Go", ("", True, 0.5, {})], "true or false from `step` as `done`; got 0.5"),
        (["Go", ({"board": 1}, 0, False, {})], "text from `step`.*got {'board': 1}"),
    ],
)
def test_a_wrongly_shaped_value_stops_the_run(chat, values, message):
    environment = Replay(*values)
    with pytest.raises(Stopped, match=f"the environment from .*<lambda> must .*{message}"):
        play(load(lambda row: environment), chat)
    assert environment.closed == 1


def test_bad_arguments_are_refused_by_name(chat):
    for make, args, message in [
        (None, {}, "needs `make`"),
        ("Wordle-v0", {}, "must have the form file.py:function"),
        (lambda: None, {}, "Cannot call .*<lambda> with a row"),
        (Replay, {"turns": 3}, "got `turns`"),
        (Replay, {"max_turns": 0}, "`max_turns`.*at least 1"),
        (Replay, {"max_turn_tokens": "8"}, "`max_turn_tokens`.*whole number"),
    ]:
        with pytest.raises(UserError, match=message):
            load(make, **args)
    with pytest.raises(Stopped, match="got None, which has no `reset`"):
        play(load(lambda row: None), chat)


class Bisecting(Scripted):
    """Plays TextArena's GuessTheNumber from what its prompt says."""

    def __init__(self, chat):
        super().__init__(self.next_token)
        self.tokenizer = chat.tokenizer

    def next_token(self, key, prompt, made):
        low, high = 1, 20
        for hint in re.findall(r"The target number is (\w+)", self.tokenizer.decode(prompt)):
            middle = (low + high) // 2
            low, high = (middle + 1, high) if hint == "higher" else (low, middle - 1)
        return [*self.tokenizer.encode(f"[{(low + high) // 2}]", add_special_tokens=False), tiny.EOS][len(made)]


def test_a_good_player_wins_the_examples_real_game_and_a_group_plays_the_same_one(chat):
    pytest.importorskip("textarena")
    episode = load(runpy.run_path(str(tiny_runs.ROOT / "examples/textarena_game.py"))["Game"])
    runner = GroupRunner(Bisecting(chat), Unscored(), chat, Sampling(600), 4, episode)
    played = asyncio.run(runner.run([(draw, problem(game="GuessTheNumber-v0")) for draw in range(4)], (0, 1)))
    assert all(group.rewards == (1,) * 4 and all(group.correct) and len(set(group.texts)) == 1 for group in played)
    assert len({group.texts[0] for group in played}) > 1

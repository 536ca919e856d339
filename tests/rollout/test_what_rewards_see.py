import asyncio
import contextlib
from unittest.mock import Mock

import numpy as np
import pytest

from jaxrl.config import Config, RewardConfig, RolloutConfig
from jaxrl.data.text import decoder_of
from jaxrl.data.types import Problem
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.samplers.types import Sampling
from tests.rollout import chatting


def play(episode, reward, *turns):
    chat = chatting.make_chat()
    config = Config(rollout=RolloutConfig(episode=episode, max_new_tokens=500, max_sequences=2))
    sampler = chatting.Saying(chat, *(f"{turn}<|im_end|>" for turn in turns))
    problem = Problem(0, np.array([5]), "42", {}, [{"role": "user", "content": "the row's"}])
    with contextlib.closing(Scorer(reward)) as scorer:
        runner = GroupRunner(sampler, scorer, chat, Sampling(500), 1, episode_kind(config).load())
        (group,) = asyncio.run(runner.run([(0, problem)], (0, 1)))
    return group


@pytest.mark.parametrize(("last_turn", "reward"), [("No idea.", -1), ("Answer: 42", 1)])
def test_a_tool_that_gives_the_answer_earns_nothing(last_turn, reward):
    async def episode(sampler, problem):
        sequence = await sampler.generate(problem.tokens)
        return await sampler.reply(sequence, [{"role": "tool", "content": "Answer: 42\n"}])

    assert play(episode, RewardConfig("dapo_math"), "Searching.", last_turn).rewards == (reward,)


def test_a_worker_decodes_the_response_that_the_trainer_would_have_made(monkeypatch):
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    chat = chatting.make_chat()
    problem = Problem(0, np.array([5]), "42", {"a": 1}, [{"role": "user", "content": "the row's"}])

    def seen_by(scorer, turn):
        runner = GroupRunner(chatting.Saying(chat, f"{turn}<|im_end|>"), scorer, chat, Sampling(500), 1)
        ((attempt,),) = (group.attempts for group in asyncio.run(runner.run([(0, problem)], (0, 1))))
        assert attempt.text == turn and ("tool_calls" in attempt.messages[0]) == (turn == call)
        return attempt.score.parts

    def reward(response):
        return {"reward": 0, repr(response): 0}

    with contextlib.closing(Scorer(RewardConfig(reward, workers=0))) as scorer:
        wanted = {turn: seen_by(scorer, turn) for turn in ("½ of 84", call)}
    monkeypatch.setattr(type(decoder_of(chat.tokenizer)), "__call__", Mock(side_effect=AssertionError))
    with contextlib.closing(Scorer(RewardConfig(reward, workers=1))) as scorer:
        assert seen_by(scorer, "½ of 84") == wanted["½ of 84"]
        monkeypatch.undo()  # The trainer reads tool calls.
        assert seen_by(scorer, call) == wanted[call]


def test_a_harnesss_own_prompts_are_seen_and_its_turns_keep_their_rewards():
    openai = pytest.importorskip("openai")
    seen = []

    async def episode(sampler, problem):
        async with sampler.chat() as chat, openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:

            async def ask(*texts):
                messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
                await client.chat.completions.create(model="policy", messages=messages)

            await ask("main")
            await ask("side")
            await ask("main", "A", "more")
        return chat.sequences

    def reward(response):
        seen.extend(message["content"] for message in response.messages)
        return {"turn_rewards": np.array([1, 10, 100])}

    (score,) = play(episode, RewardConfig(reward), "A", "B", "C").scores
    assert seen == ["side", "B", "main", "A", "more", "C"]
    assert score.turn_rewards == (10, 1, 100)


def test_turn_rewards_of_the_wrong_length_fail_their_response():
    async def episode(sampler, problem):
        return await sampler.generate(problem.tokens), {"turn_rewards": [1, 2]}

    assert play(episode, RewardConfig("dapo_math"), "A").errors == ["`turn_rewards` has 2 number(s) for 1 turn(s)"]

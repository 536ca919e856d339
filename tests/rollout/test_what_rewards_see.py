import asyncio
import contextlib

import numpy as np
import pytest

from jaxrl.config import Config, RewardConfig, RolloutConfig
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

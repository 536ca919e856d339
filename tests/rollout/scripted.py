"""Episodes on a sampler whose tokens are chosen by the test."""

import asyncio

import numpy as np
from transformers import AutoTokenizer

from jaxrl.config import DataConfig
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.types import Problem
from jaxrl.rewards.types import Score
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.samplers.types import Sampler, Sampling, Sequence
from tests import tiny

# Like a reasoning model's, it drops the thinking of earlier turns.
TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}</s>{% endfor %}[assistant]"


def chat_of(folder, template=TEMPLATE):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    return Chat(tokenizer, PromptRenderer(DataConfig(), tokenizer))


class Scripted(Sampler):
    """`choose` gets the request's key, its prompt and the tokens so far, and gives the next."""

    def __init__(self, choose):
        self.choose, self.requests = choose, []

    async def generate(self, prompt, sampling, key):
        self.requests.append((key, prompt.tolist(), sampling.max_new_tokens))
        made = []
        while len(made) < sampling.max_new_tokens and tiny.EOS not in made:
            made.append(self.choose(key, prompt.tolist(), made))
        ones, reason = np.ones(len(made), np.int32), "stop" if tiny.EOS in made else "length"
        return Sequence(prompt, np.array(made, np.int32), -np.float32(made), ones > 0, ones * key[-1], reason)


def saying(chat, *turns):
    encoded = [chat.tokenizer.encode(turn, add_special_tokens=False) for turn in turns]
    return Scripted(lambda key, _, made: encoded[key[-1]][len(made)])


class SumScorer:
    name = "sum"
    needs_answer = needs_group = uses_episode_score = False

    async def score(self, response):
        return Score(float(sum(response.tokens)), True, {})


def run(config, sampler, chat, prompts=([1, 5, 6],), *, samples=1, scorer=None, evaluating=False):
    episode = episode_kind(config).load(evaluating=evaluating)
    sampling = Sampling(config.rollout.max_new_tokens)
    runner = GroupRunner(sampler, scorer or SumScorer(), chat, sampling, samples, episode)
    problems = [Problem(i, np.array(prompt, np.int32), "42", {}) for i, prompt in enumerate(prompts)]
    return asyncio.run(runner.run(enumerate(problems), (0, 1)))

"""Trains the agent of guessing_agent.py, unchanged:  python examples/openai_agent.py [--config.KEY=VALUE]"""

import sys

import openai
from guessing_agent import play

import jaxrl
from jaxrl.flags import load_config


async def episode(sampler, problem):
    # The address is plain HTTP on loopback, and loading certificates would make each client slow to start.
    async with sampler.chat() as chat, openai.DefaultAsyncHttpxClient(verify=False) as http:
        client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, http_client=http, timeout=None)
        reward = await play(client, problem.row["secret"])
    return chat.sequences, reward


defaults = ["--config.run_dir=runs/agent", "--config.rollout.max_new_tokens=64", "--config.data.max_prompt_tokens=128"]
config = load_config("grpo", [*defaults, *sys.argv[1:]])
# The agent writes its own prompts, so the model never sees `question`.
config.data.train = [{"question": f"Game {secret}", "secret": secret} for secret in range(10)]
config.data.eval = []
config.rollout.episode = episode

lines = jaxrl.train(config)
rewards = [line["reward/mean"] for line in lines if "reward/mean" in line]
print(f"The mean reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}.")

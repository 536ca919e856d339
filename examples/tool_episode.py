"""Trains a model to look facts up with a tool:  python examples/tool_episode.py [--config.KEY=VALUE]

The tool's output is part of the sequence, but not of the loss.
"""

import sys

import jaxrl
from jaxrl.flags import load_config

ROOMS = {name: str(100 + 37 * i) for i, name in enumerate(["Ada", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"])}
INSTRUCTIONS = "To search the directory, write only a person's name. You are then told their room. Reply with the room."


def search_directory(query):
    return "; ".join(f"{name}: room {room}" for name, room in ROOMS.items() if name in query) or "No such name."


async def episode(sampler, problem):
    sequence = await sampler.generate(problem.tokens, max_new_tokens=8)
    return await sampler.reply(sequence, search_directory(sampler.last_turn(sequence)))


def reward(response):
    """The text has all turns, so the room counts only if the model repeats it after the tool."""
    return float(response.text.count(response.answer) > 1)


defaults = ["--config.run_dir=runs/tool", "--config.rollout.max_new_tokens=56", "--config.data.max_prompt_tokens=128"]
config = load_config("grpo", [*defaults, *sys.argv[1:]])
rows = [{"question": f"Which room is {name} in?", "answer": room} for name, room in ROOMS.items()]
config.data.train = rows[:6]
config.data.eval = rows[6:]
config.data.system_prompt = INSTRUCTIONS
config.rollout.episode = episode
config.reward.name = reward

lines = jaxrl.train(config)
print(f"The mean reward went from {lines[1]['reward/mean']:.2f} to {lines[-1]['reward/mean']:.2f}.")

"""Trains on a list of dicts, with a lambda as the reward:  python examples/lambda_reward.py [--config.KEY=VALUE]"""

import sys

import jaxrl
from jaxrl.flags import load_config

config = load_config("grpo", ["--config.run_dir=runs/lambda-reward", *sys.argv[1:]])
rows = [{"question": f"What is {a} - {b}?", "answer": a - b} for a in range(20, 40) for b in range(1, 11)]
config.data.train = [row for i, row in enumerate(rows) if i % 7]
config.data.eval = rows[::7]
config.reward.name = lambda response: float(response.answer in response.text)

lines = jaxrl.train(config)
print(f"Accuracy went from {lines[0]['eval/accuracy']:.0%} to {lines[-1]['eval/accuracy']:.0%}.")

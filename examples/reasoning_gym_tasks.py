"""Trains on a mixture of Reasoning Gym's generators:  python examples/reasoning_gym_tasks.py [--config.KEY=VALUE]

It needs `pip install reasoning-gym`.
"""

import sys
from functools import partial

import reasoning_gym
from reasoning_gym.utils import extract_answer

import jaxrl
from jaxrl.flags import load_config

WEIGHTS = {"chain_sum": 2, "leg_counting": 1}


def make_row(name, seed):
    return reasoning_gym.create_dataset(name, size=1, seed=seed)[0]


def reward(response):
    score_answer = reasoning_gym.get_score_answer_fn(response.task)
    score = score_answer(extract_answer(response.text) or response.text.strip(), response.row)
    return {"reward": score, "correct": score == 1}


defaults = ["--config.run_dir=runs/gym", "--config.rollout.max_new_tokens=64", "--config.data.max_prompt_tokens=512"]
config = load_config("grpo", [*defaults, *sys.argv[1:]])
config.data.system_prompt = "Give your final answer as <answer>...</answer>."
config.reward.name = reward
config.tasks = {
    name: {"weight": weight, "train": partial(make_row, name), "eval": partial(make_row, name)}
    for name, weight in WEIGHTS.items()
}

lines = jaxrl.train(config)
for name in WEIGHTS:
    key = f"task/{name}/eval_accuracy"
    print(f"{name}: held-out accuracy went from {lines[0][key]:.0%} to {lines[-1][key]:.0%}.")

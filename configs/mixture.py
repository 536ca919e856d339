"""DAPO on a mixture of two tasks, each with its own data and reward.

    python -m jaxrl.main --config=configs/mixture.py

trains SmolLM2-135M-Instruct on the built-in arithmetic and on picking a word out of a list. docs/performance.md has
what it reaches.
"""

import random
import re

from jaxrl.config import Config
from jaxrl.flags import load_config
from jaxrl.presets import choose
from jaxrl.rewards.types import Response

WORDS = (
    *("apple", "river", "stone", "cloud", "tiger", "bread", "chair", "green", "music", "ocean", "paper", "horse"),
    *("candle", "garden", "window", "pencil", "forest", "silver", "rabbit", "market", "island", "winter", "bottle"),
    *("train", "lemon", "storm", "clock", "piano", "snake", "cheese", "bridge", "rocket", "mirror", "castle", "honey"),
)


def first_word_row(seed: int) -> dict[str, str]:
    words = random.Random(seed).sample(WORDS, 3)
    return {"question": f"What is the first word in this list: {', '.join(words)}?", "answer": words[0]}


def names_only_that_word(response: Response) -> float:
    """Listing several of the words earns nothing."""
    named = set(re.findall(r"[a-z]+", response.text.lower())) & set(WORDS)
    return float(named == {response.answer})


def get_config(preset: str = "") -> Config:
    return choose("mixture", preset, {"": laptop})


def laptop() -> Config:
    config = load_config("dapo")
    assert isinstance(config, Config)
    config.rollout.prompts_per_step = 5
    config.tasks = {
        "arithmetic": {"weight": 3},
        "first_word": {
            "weight": 2,
            "train": first_word_row,
            "eval": first_word_row,
            "reward": names_only_that_word,
            "max_prompt_tokens": 64,
        },
    }
    return config

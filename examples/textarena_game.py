"""Trains a model on a game from TextArena:  python examples/textarena_game.py [--config.KEY=VALUE]

It needs `pip install textarena`. Each row names a game for one player. This one needs no download.
"""

import random
import sys
import threading
from contextlib import contextmanager

import textarena

import jaxrl
from jaxrl.flags import load_config

# TextArena's games share Python's global random numbers, so they take turns with them.
RANDOM_LOCK = threading.Lock()


class Game:
    """Gives a TextArena game the `reset` and `step` of the older Gym."""

    def __init__(self, row):
        self.game = textarena.make(f"{row['game']}-raw")  # Without the wrappers, which repeat the whole history.

    def reset(self, seed):
        self.random_state = random.Random(seed).getstate()
        with self.own_random_numbers():
            self.game.reset(num_players=1, seed=seed)
        return self.observation()

    def step(self, action):
        with self.own_random_numbers():
            done, info = self.game.step(action)
        if not done:
            return self.observation(), 0, False, info
        rewards, _ = self.game.close()
        return None, rewards[0], True, {"is_success": rewards[0] == 1}  # A near miss earns less than 1.

    def observation(self):
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)

    @contextmanager
    def own_random_numbers(self):
        with RANDOM_LOCK:
            random.setstate(self.random_state)
            yield
            self.random_state = random.getstate()


if __name__ == "__main__":
    defaults = ["--config.run_dir=runs/textarena", "--config.rollout.max_new_tokens=256"]
    config = load_config("grpo", [*defaults, "--config.data.max_prompt_tokens=256", *sys.argv[1:]])
    # The model sees the game's text and not the row's prompt, which only names the row. Each draw gets a new seed.
    rows = [{"prompt": f"Game {i}", "game": "GuessTheNumber-v0"} for i in range(96)]
    config.data.train = rows[:64]
    config.data.eval = rows[64:]
    config.data.system_prompt = "Reply with only your guess, in square brackets."
    config.rollout.episode = "environment"
    config.rollout.episode_args = {"make": Game, "max_turns": 12, "max_turn_tokens": 8}

    lines = jaxrl.train(config)
    print(f"The mean reward went from {lines[1]['reward/mean']:.2f} to {lines[-1]['reward/mean']:.2f}.")

"""Records what an actor's games do over `appo.rollout` decisions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxrl.appo_config import AppoConfig
from jaxrl.control.actor import Actor
from jaxrl.control.game import GameResult, Play, fresh_frames
from jaxrl.control.screen import SIDE

# Takes stacks and memories. Gives log-probabilities, values, new memories, and the version of the weights.
Decide = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray, int]]


class Rollout(NamedTuple):
    """One game's consecutive decisions, or several games' behind leading axes.

    Each frame is stored once, not in every stack that holds it: the observations are `frames[stacks]`.
    The arrays are NumPy's until the learner puts them on its devices.
    """

    frames: UInt8[Array, "*games stored 84 84"]
    stacks: Int[Array, "*games observations depth"]  # one more than there are decisions
    memories: Float[Array, "*games 2 memory"]  # the GRU's, before the first observation and the last
    actions: Int[Array, "*games time"]
    logprobs: Float[Array, "*games time"]
    values: Float[Array, "*games time"]
    rewards: Float[Array, "*games time"]
    ended: Bool[Array, "*games time"]
    versions: Int[Array, "*games time"]  # how many updates the weights had had


class TrainingGame(GameResult):
    """A game that ended in training."""

    env: int  # which of the `env.count` emulators played it


Recording = tuple[Rollout, list[TrainingGame]]  # one slot's rollout, and the games that ended in it


class Recorder:
    """Plays one actor's games without end. `stream` must differ from that of every earlier recorder in the run."""

    def __init__(self, config: AppoConfig, numbers: range, memory_size: int, stream: tuple[int, ...]) -> None:
        self.actor = Actor(config, numbers)
        self._config = config
        self._stream = stream
        self._randoms = [np.random.default_rng([config.seed, *stream, number, 2]) for number in numbers]
        self._memory = np.zeros((len(numbers), memory_size), np.float32)
        self._games_started = [0] * len(numbers)

    def record(self, decide: Decide) -> list[Recording]:
        """Plays one rollout in each slot."""
        actor = self.actor
        slots = len(actor.numbers)
        time = self._config.appo.rollout
        depth = self._config.env.frame_stack
        fresh = fresh_frames(self._config.env)
        self._start_games([slot for slot, started in enumerate(self._games_started) if not started])
        frames = np.empty((slots, depth + time * fresh, SIDE, SIDE), np.uint8)
        stacks = np.empty((slots, time + 1, depth), np.int32)
        actions, versions = np.empty((2, slots, time), np.int32)
        logprobs, values, rewards = np.empty((3, slots, time), np.float32)
        ended = np.empty((slots, time), bool)
        games: list[list[TrainingGame]] = [[] for _ in range(slots)]
        first_memory = self._memory
        frames[:, :depth] = actor.stacks
        stacks[:, 0] = np.arange(depth)

        for t in range(time):
            all_logprobs, values[:, t], memory, versions[:, t] = decide(actor.stacks, self._memory)
            actions[:, t] = sample(all_logprobs, self._randoms)
            logprobs[:, t] = all_logprobs[np.arange(slots), actions[:, t]]
            outcomes = actor.step(dict(enumerate(actions[:, t].tolist())))
            rewards[:, t] = [outcome.reward for outcome in outcomes]
            ended[:, t] = [outcome.ended for outcome in outcomes]
            results = {slot: outcome.result for slot, outcome in enumerate(outcomes) if outcome.result}
            for slot, result in results.items():
                games[slot].append({"env": actor.numbers[slot], **result})
            self._start_games(list(results))
            self._memory = np.where(ended[:, t, None], 0, memory)

            new = depth + t * fresh + np.arange(fresh)  # where this decision's frames go
            frames[:, new] = actor.stacks[:, -fresh:]
            shifted = np.concatenate([stacks[:, t, fresh:], np.tile(new, (slots, 1))], 1)
            stacks[:, t + 1] = np.where(ended[:, t, None], new[-1], shifted)  # a new episode's stack repeats one frame

        memories = np.stack([first_memory, self._memory], 1)
        fields = (frames, stacks, memories, actions, logprobs, values, rewards, ended, versions)
        return [(Rollout(*(field[slot] for field in fields)), games[slot]) for slot in range(slots)]

    def _start_games(self, slots: list[int]) -> None:
        plays = {}
        for slot in slots:
            self._games_started[slot] += 1
            stream = (*self._stream, self.actor.numbers[slot], self._games_started[slot])
            plays[slot] = Play(self._config.latency, self._config.seed, stream)
        self.actor.start(plays)


def sample(
    logprobs: Float[np.ndarray, "games actions"], randoms: list[np.random.Generator]
) -> Int[np.ndarray, " games"]:
    """Draws each game's action from a generator of its own, so that the number of actors changes no draw."""
    noise = np.stack([random.gumbel(size=logprobs.shape[1]) for random in randoms])
    return (logprobs + noise).argmax(1)

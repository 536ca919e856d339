"""One emulator, stepped frame by frame under latency. Imports no JAX, since every actor process loads it."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from jaxtyping import UInt8

from jaxrl.appo_config import EnvConfig, LatencyConfig
from jaxrl.control.latency import ActionQueue
from jaxrl.control.screen import SIDE, Screen
from jaxrl.errors import UserError


@dataclass(frozen=True)
class Play:
    """How one game is to be played."""

    latency: LatencyConfig
    seed: int  # of the no-ops that it starts with
    stream: tuple[int, ...]  # tells its draws from those of other games
    max_frames: int | None = None  # given in evaluation, where only the game's end stops it


class GameResult(TypedDict):
    """The figures of a whole game, which may be several episodes."""

    score: int  # raw
    reward: int  # as trained on
    frames: int
    episodes: int
    truncated: bool
    delay_frames: float  # the mean over its decisions
    idle_share: float  # of frames with no action in force


class Outcome(NamedTuple):
    """What came of one decision."""

    reward: int
    ended: bool  # the episode, so the next observation is a new one's
    result: GameResult | None  # if the whole game is over too


def find_rom(game: str) -> str:
    """Returns ale-py's name for a game, which may be spelt as in `DemonAttack` or `ALE/DemonAttack-v5`."""
    known = {name.replace("_", ""): name for name in roms.get_all_rom_ids()}
    wanted = re.sub(r"^ale/|(noframeskip)?-v\d$|[\s_'.-]", "", game.lower())
    if wanted not in known:
        close = difflib.get_close_matches(wanted, known, n=1)
        hint = f"Did you mean {known[close[0]]}?" if close else f"The games are: {', '.join(known.values())}."
        raise UserError(f"env.game: there is no game {game!r}. {hint}")
    if not ALEInterface.isSupportedROM(str(roms.get_rom_path(known[wanted]))):
        raise UserError(f"env.game: {game} has no single-player mode in ale-py.")
    return known[wanted]


class Game:
    """An emulator. `stack` is its observation, with the newest frame last, and is written in place."""

    def __init__(self, config: EnvConfig, stack: UInt8[np.ndarray, "depth 84 84"] | None = None, seed: int = 0) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self._config = config
        self.ale.setInt("random_seed", seed % 2**31)
        self.ale.setFloat("repeat_action_probability", config.sticky)
        self.ale.loadROM(str(roms.get_rom_path(find_rom(config.game))))
        self.actions = self.ale.getMinimalActionSet()
        self.stack = np.zeros((config.frame_stack, SIDE, SIDE), np.uint8) if stack is None else stack
        self.on_frame: Callable[[], object] | None = None
        self._screen = Screen(self.ale)

    def start(self, play: Play) -> None:
        """Begins a new game, with a random number of no-ops and then FIRE."""
        config = self._config
        self._play = play
        self._queue = ActionQueue(play.latency, config.env_fps, config.stride, play.stream, noop=Action.NOOP)
        self.ale.reset_game()
        noops = np.random.default_rng([play.seed, *play.stream, 1]).integers(config.noops + 1)
        for _ in range(noops):
            self.ale.act(Action.NOOP)
        if Action.FIRE in self.actions:
            self.ale.act(Action.FIRE)
        self._score = 0
        self._reward = 0
        self._frames = 0
        self._decisions = 0
        self._episodes = 0
        self._delay_frames = 0
        self._idle_frames = 0
        self._episode_start = 0  # the frame
        self._lives = self.ale.lives()
        self._fill_stack()

    def step(self, action: int) -> Outcome:
        """Issues an action and runs one decision's frames. In training, the end of an episode cuts those short."""
        config = self._config
        evaluating = self._play.max_frames is not None
        self._delay_frames += self._queue.issue(self.actions[action])
        self._decisions += 1
        fresh = fresh_frames(config)
        self.stack[:-fresh] = self.stack[fresh:]
        reward = 0
        ended = False
        for place in range(-config.stride, 0):  # of the frame in the stack, from its end
            points = self.ale.act(self._queue.advance())
            self._frames += 1
            self._score += points
            reward += max(-1, min(points, 1)) if config.clip_rewards else points
            if self.on_frame:
                self.on_frame()
            last_frame = self._play.max_frames or self._episode_start + config.max_frames
            game_over = self.ale.game_over() or self._frames >= last_frame
            lives_before = self._lives
            self._lives = self.ale.lives()
            if game_over or (config.life_ends_episode and self._lives < lives_before):
                ended = True
                self._end_episode()
                if game_over or not evaluating:
                    self._fill_stack()
                    break
            if place >= -fresh:
                self._screen.draw(self.stack[place])
        self._reward += reward
        return Outcome(reward, ended, self._result() if game_over else None)

    def _end_episode(self) -> None:
        self._idle_frames += self._queue.idle_frames
        self._queue.reset()
        self._episodes += 1
        self._episode_start = self._frames

    def _result(self) -> GameResult:
        return {
            "score": self._score,
            "reward": self._reward,
            "frames": self._frames,
            "episodes": self._episodes,
            "truncated": not self.ale.game_over(),
            "delay_frames": self._delay_frames / self._decisions,
            "idle_share": self._idle_frames / self._frames,
        }

    def _fill_stack(self) -> None:
        self._screen.draw(self.stack[0])
        self.stack[1:] = self.stack[0]


def fresh_frames(config: EnvConfig) -> int:
    """Returns how many frames a decision adds to the stack."""
    return min(config.stride, config.frame_stack) if config.stack_by == "frame" else 1

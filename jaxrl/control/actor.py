"""A process that runs several emulators. Observations come back through shared memory."""

import ctypes
import multiprocessing
import os
import signal
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal

import cv2
import numpy as np
from jaxtyping import UInt8

from jaxrl.appo_config import AppoConfig, EnvConfig
from jaxrl.control.game import Game, Outcome, Play
from jaxrl.control.screen import SIDE

_START_SECONDS = 120  # besides the time-out, for imports and loading the games
_FEWEST_GAMES = 8  # for each actor, unless their number is set


class ActorLost(Exception):
    """An actor's process died, or gave no answer in time."""


def count_cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def divide_games(games: int, actors: int) -> list[range]:
    """Returns the numbers of each actor's games. With `actors` at 0, there is up to one actor for each core."""
    automatic = max(1, min(count_cores(), games // _FEWEST_GAMES))
    count = min(actors or automatic, games)
    return [range(games * i // count, games * (i + 1) // count) for i in range(count)]


class Actor:
    """The trainer's handle on one process, which has a slot for each of the games in `numbers`.

    `stacks` holds the slots' observations, and changes during `start` and `step` only.
    """

    def __init__(self, config: AppoConfig, numbers: range) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy JAX's threads' locks
        shared = context.RawArray("B", len(numbers) * config.env.frame_stack * SIDE * SIDE)
        self.stacks = _as_stacks(shared, config.env.frame_stack)
        self.numbers = numbers
        self._pipe, other_end = context.Pipe()
        seeds = [config.seed * 100_003 + number for number in numbers]
        self.process = context.Process(target=_serve, args=(other_end, shared, config.env, seeds), daemon=True)
        self.process.start()
        weakref.finalize(self, self.process.kill)  # at exit, multiprocessing would send SIGTERM and wait for ever
        other_end.close()
        self._timeout = config.actors.timeout
        self._extra_seconds = _START_SECONDS + len(numbers)  # for the first answer

    def start(self, plays: Mapping[int, Play]) -> None:
        """Begins a new game in each of these slots."""
        if plays:
            self._ask("start", plays)

    def step(self, actions: Mapping[int, int]) -> list[Outcome]:
        """Plays one decision in each of these slots."""
        return self._ask("step", actions)

    def close(self) -> None:
        self.process.kill()
        self.process.join()

    def _ask(self, request: Literal["start", "step"], by_slot: Mapping[int, Play | int]) -> list[Outcome]:
        seconds = self._timeout + self._extra_seconds
        self._extra_seconds = 0
        name = f"The actor of games {self.numbers[0]} to {self.numbers[-1]} (process {self.process.pid})"
        try:
            self._pipe.send((request, by_slot))
            # In short waits, so that time spent suspended, as after Ctrl-Z, counts as only one of them.
            if not any(self._pipe.poll(seconds / 10) for _ in range(10)):
                raise ActorLost(f"{name} stalled: it gave no answer in actors.timeout={self._timeout:g} seconds.")
            return self._pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            raise ActorLost(f"{name} died, with exit code {self.process.exitcode}.") from None


def _as_stacks(shared: ctypes.Array, depth: int) -> UInt8[np.ndarray, "games depth 84 84"]:
    return np.frombuffer(memoryview(shared), np.uint8).reshape(-1, depth, SIDE, SIDE)


def _serve(pipe: Connection, shared: ctypes.Array, config: EnvConfig, seeds: Sequence[int]) -> None:
    """The actor's process: answers requests until the trainer has gone."""
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach the whole group, and are the trainer's to act on
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(0)
    stacks = _as_stacks(shared, config.frame_stack)
    games = [Game(config, stack, seed) for stack, seed in zip(stacks, seeds, strict=True)]
    with suppress(EOFError, ConnectionError):
        while True:
            request, by_slot = pipe.recv()
            if request == "start":
                for slot, play in by_slot.items():
                    games[slot].start(play)
                pipe.send([])
            else:
                pipe.send([games[slot].step(action) for slot, action in by_slot.items()])

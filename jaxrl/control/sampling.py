"""Keeps the actors playing, and hands their rollouts to the learner."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxrl.appo_config import AppoConfig
from jaxrl.control.actor import ActorLost, divide_games
from jaxrl.control.rollouts import Decide, Recorder, Recording, Rollout, TrainingGame
from jaxrl.errors import Stopped

log = logging.getLogger("jaxrl")


class Sampler:
    """Runs a thread for each actor, and replaces actors that are lost.

    In synchronous mode the threads run only inside `take`, and are read in order.
    """

    def __init__(self, config: AppoConfig, decide: Decide, memory_size: int, first_step: int) -> None:
        self._config = config
        self._decide = decide
        self._memory_size = memory_size
        self._first_step = first_step
        self._wanted = config.appo.decisions // config.appo.rollout  # rollouts in an iteration
        self._ready: deque[Recording] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self.restarts = 0
        shares = divide_games(config.env.count, config.actors.count)
        self.recorders = [self._new_recorder(numbers) for numbers in shares]
        self._threads = ThreadPoolExecutor(len(self.recorders), "actors")
        self._loops: list[Future[None]] = []

    def take(self, check_stop: Callable[[], None]) -> tuple[Rollout, list[TrainingGame]]:
        """Returns an iteration's rollouts, as [mini-batches, rollouts, ...], and the games that ended in them."""
        actors = range(len(self.recorders))
        if not self._config.actors.asynchronous:
            while len(self._ready) < self._wanted:
                self._ready.extend(itertools.chain(*self._threads.map(self._record, actors)))
        elif not self._loops:
            self._loops = [self._threads.submit(self._keep_recording, actor) for actor in actors]
        with self._changed:
            while True:
                for loop in self._loops:
                    if loop.done():
                        loop.result()  # only an error ends one
                if self._changed.wait_for(lambda: len(self._ready) >= self._wanted, 0.1):
                    break
                check_stop()
            rollouts, games = zip(*(self._ready.popleft() for _ in range(self._wanted)), strict=True)
            self._changed.notify_all()
        mini_batches = self._config.appo.mini_batches
        shape = (mini_batches, self._wanted // mini_batches)
        batch = jax.tree.map(lambda *arrays: np.stack(arrays).reshape(*shape, *arrays[0].shape), *rollouts)
        return batch, list(itertools.chain(*games))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for recorder in self.recorders:
                recorder.actor.close()
        self._threads.shutdown()

    def _keep_recording(self, actor: int) -> None:
        # Running further ahead than this would only add policy lag.
        enough = max(self._wanted, self._config.env.count)
        while not self._closed:
            rollouts = self._record(actor)
            with self._changed:
                self._ready.extend(rollouts)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or len(self._ready) < enough)

    def _record(self, actor: int) -> list[Recording]:
        """Records a rollout of each of an actor's games. If the actor is lost, a new one starts over."""
        while True:
            recorder = self.recorders[actor]
            try:
                return recorder.record(self._decide)
            except ActorLost as lost:
                with self._changed:
                    if self._closed:
                        return []
                    recorder.actor.close()
                    most = self._config.actors.restarts
                    if self.restarts >= most:
                        raise Stopped(f"Error: {lost} actors.restarts={most} allows no more replacements.") from None
                    log.warning("%s A new one starts new games.", lost)
                    self.restarts += 1
                    self.recorders[actor] = self._new_recorder(recorder.actor.numbers)

    def _new_recorder(self, numbers: range) -> Recorder:
        return Recorder(self._config, numbers, self._memory_size, (self._first_step, self.restarts))

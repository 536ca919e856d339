"""Which action is in force on each frame, when actions arrive late."""

import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from jaxrl.appo_config import LatencyConfig

Action = TypeVar("Action")


class ActionQueue(Generic[Action]):
    """Delays actions. Call `issue` at each decision, and `advance` for each frame, the decision's own included.

    `stride` is the frames in a decision. `stream` tells this queue's delays from those of others with the same seed.
    """

    def __init__(
        self, config: LatencyConfig, fps: int | float, stride: int, stream: Sequence[int] = (), *, noop: Action
    ) -> None:
        self._config = config
        self._frames_per_ms = fps / 1000
        self._noop = noop
        self._random = np.random.default_rng([config.seed, *stream])
        self._hold_frames = {"hold_one_stride": stride, "hold": math.inf, "one_frame_then_noop": 1}[config.hold]
        self._in_order = config.ordering == "issue_order_fifo"
        self.reset()

    def __len__(self) -> int:
        return len(self._waiting)

    def reset(self) -> None:
        """Empties the queue for a new episode."""
        self._waiting: list[tuple[int, Action]] = []  # with the frame on which each is ready, in order of issue
        self._frame = 0
        self._action = self._noop
        self._expiry = 0.0  # the frame on which `_action` lapses
        self._episode_delay: int | None = None
        self.idle_frames = 0  # on which no action was in force

    def issue(self, action: Action) -> int:
        """Queues an action, and returns its delay in frames."""
        delay = self._draw_delay() if self._episode_delay is None else self._episode_delay
        if self._config.per_episode:
            self._episode_delay = delay
        self._waiting.append((self._frame + delay, action))
        return delay

    def advance(self) -> Action:
        """Returns the action in force on this frame, and moves to the next frame."""
        frame = self._frame
        self._frame += 1
        candidates = self._waiting[:1] if self._in_order else self._waiting
        if ready := [action for ready_at, action in candidates if ready_at <= frame]:
            self._action = ready[-1]
            self._expiry = frame + self._hold_frames
            if self._in_order:
                del self._waiting[0]
            else:
                self._waiting = [(ready_at, action) for ready_at, action in self._waiting if ready_at > frame]
        if frame < self._expiry:
            return self._action
        self.idle_frames += 1
        return self._noop

    def _draw_delay(self) -> int:
        config = self._config
        if config.kind == "uniform":
            ms = config.min_ms + (config.max_ms - config.min_ms) * self._random.random()
        elif config.kind == "normal":
            ms = min(max(self._random.normal(config.mean_ms, config.std_ms), config.min_ms), config.max_ms)
        else:
            ms = config.mean_ms
        return math.ceil(ms * self._frames_per_ms - 1e-10)  # the margin keeps 50 ms at 3 frames, whatever the rounding

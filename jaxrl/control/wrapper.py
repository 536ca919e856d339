"""The latency model for any Gymnasium environment."""

import copy
from typing import Any

import gymnasium

from jaxrl.appo_config import AppoConfig, EnvConfig, LatencyConfig
from jaxrl.checks import check_config
from jaxrl.control.latency import ActionQueue
from jaxrl.errors import UserError


class LatencyWrapper(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Delays the actions given to `env`, which must advance one frame in each step.

    A step of the wrapper is a decision, of `env_fps / obs_fps` frames. It returns the last frame's observation and the
    sum of the rewards. The delays follow `latency.seed` and the seed given to `reset`, so seed each copy.
    `info["latency"]` holds the diagnostics.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        latency: LatencyConfig | None = None,
        *,
        env_fps: int | float = 60,
        obs_fps: int | float = 15,
        noop: object = 0,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, latency=latency, env_fps=env_fps, obs_fps=obs_fps, noop=noop
        )
        super().__init__(env)
        if env.spec and env.spec.kwargs.get("frameskip", 1) != 1:
            raise UserError(f"{env.spec.id} skips frames, which would multiply every delay. Make it with frameskip=1.")
        if not env.action_space.contains(noop):
            raise UserError(f"noop={noop!r} is not in {env.action_space}. Give the action that does nothing.")
        config = AppoConfig(env=EnvConfig(env_fps=env_fps, obs_fps=obs_fps), latency=latency or LatencyConfig())
        check_config(config)
        self._config = config
        self._noop = noop
        self._queue = self._new_queue()

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._queue = self._new_queue(seed)
        self._queue.reset()
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        delay = self._queue.issue(copy.deepcopy(action))
        applied = []
        total = 0.0
        for _ in range(self._config.env.stride):
            applied.append(self._queue.advance())
            observation, reward, terminated, truncated, info = self.env.step(applied[-1])
            total += float(reward)
            if terminated or truncated:
                break
        latency = {"delay_frames": delay, "applied_actions": applied, "queue_length": len(self._queue)}
        return observation, total, terminated, truncated, {**info, "latency": latency}

    def _new_queue(self, *stream: int) -> ActionQueue[object]:
        env = self._config.env
        return ActionQueue(self._config.latency, env.env_fps, env.stride, stream, noop=self._noop)
